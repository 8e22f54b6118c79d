"""One parameter's traced step, as a value that can be compared, and as a rule for the engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ravine._compiler import functions
from ravine._compiler.expr import Expr, Space, as_float, lift, space_of
from ravine._compiler.roles import Role
from ravine._compiler.trace import GRAD, WEIGHT, Options, Trace


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    kind: Any
    value: Any  # an input's name, a number's index, a constant, or the spaces of a sum


class Graph(NamedTuple):
    nodes: tuple[Node, ...]  # each after its arguments
    weight: int
    stores: tuple[tuple[str, int], ...]
    states: tuple[tuple[str, Space], ...]


def named_input(name: str) -> Expr:
    return Expr("input", value=name, space=Space.ELEMENTS)


def is_input(node: Expr, name: str) -> bool:
    return node.op == "input" and bool(node.value == name)


def graph_of(
    weight: Expr, stores: Mapping[str, Expr], spaces: Mapping[str, Space]
) -> tuple[Graph, tuple[float, ...]]:
    """With this step's numbers, after a first that is unused, so that there is always one."""
    nodes: list[Node] = []
    places: dict[int, int] = {}
    numbers = [0.0]

    def place(node: Expr) -> int:
        if id(node) not in places:
            args, value = tuple(map(place, node.args)), node.value
            if node.op == "number":
                numbers.append(value)
                value = len(numbers) - 1
            nodes.append(Node(node.op, args, node.kind, "nan" if value != value else value))
            places[id(node)] = len(nodes) - 1
        return places[id(node)]

    result, stored = place(weight), tuple((name, place(value)) for name, value in stores.items())
    return Graph(tuple(nodes), result, stored, tuple(spaces.items())), tuple(numbers)


def key_of(name: str) -> str:
    """In the store, where `step` and some other names have a meaning."""
    return f"{name}'"


def _total(value: Expr, over: Space, keep: Space) -> Expr:
    """A value may be the same along some of the axes, as state is in the first step."""
    if value.space & over & ~keep & ~Space.TENSOR == Space.HOST:
        return value * functions.size(over & ~keep)
    if keep is Space.MATRICES and value.space is Space.ELEMENTS:
        return functions.total(functions.total(value, Space.ROWS), keep)
    total = functions.total(value, keep & value.space)
    return total * functions.size(missing) if (missing := over & ~keep & ~value.space) else total


def replay(x: Trace, options: Options) -> Expr:
    graph: Graph = options.graph
    roles: dict[str, Role] = dict(options.roles)
    inputs = {WEIGHT: x.weight, GRAD: x.grad}
    for name, space in graph.states:
        key, role = key_of(name), roles.get(name, Role.EXACT)
        inputs[key] = x.state(key, role) if space is Space.ELEMENTS else x.statistic(key, space)
    numbers, values = options.numbers, list[Expr]()
    for op, places, kind, value in graph.nodes:
        args = tuple(values[place] for place in places)
        if op == "total":
            values.append(_total(args[0], *value))
        elif op in ("input", "number"):
            values.append(inputs[value] if op == "input" else numbers[value])
        else:
            values.append(Expr(op, args, kind, space_of(args), float(value) if op == "const" else value))
    for name, place in graph.stores:
        x.store(key_of(name), lift(as_float(values[place])))
    return values[graph.weight]
