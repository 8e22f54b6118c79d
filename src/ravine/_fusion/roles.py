"""Tells from the way in which a state is updated how far it may be rounded."""

import math
from collections.abc import Sequence

from ravine._compiler.expr import Space
from ravine._compiler.roles import Role
from ravine._compiler.trace import GRAD, WEIGHT
from ravine._fusion.graphs import Graph, key_of

_SLOW = 0.995
_ARITHMETIC = {"add": float.__add__, "sub": float.__sub__, "mul": float.__mul__, "div": float.__truediv__}


class _Facts:
    def __init__(self, graph: Graph, numbers: Sequence[float]) -> None:
        self.nodes = graph.nodes
        self.numbers: list[float | None] = []  # of the nodes that are one for the whole tensor
        self.inputs: list[frozenset[str]] = []
        for op, args, _, value in self.nodes:
            known = [self.numbers[arg] for arg in args]
            if op in _ARITHMETIC and None not in known and (op != "div" or known[1]):
                self.numbers.append(_ARITHMETIC[op](*known))  # type: ignore[arg-type]
            elif op == "number":
                self.numbers.append(numbers[value])
            else:
                self.numbers.append(float(value) if op == "const" else None)
            named = frozenset([value] if op == "input" else ())
            self.inputs.append(named.union(*(self.inputs[arg] for arg in args)))

    def factor(self, place: int, name: str) -> float:
        """By which the input enters. NaN if it does so in any other way than as a multiple."""
        op, args, *_ = self.nodes[place]
        if name not in self.inputs[place] or op == "input":
            return float(name in self.inputs[place])
        if op in ("add", "sub"):
            return _ARITHMETIC[op](self.factor(args[0], name), self.factor(args[1], name))
        for term, other in (args, args[::-1]) if op == "mul" else [args] if op == "div" else ():
            if (scale := self.numbers[other]) is not None and (scale or op == "mul"):
                return _ARITHMETIC[op](self.factor(term, name), scale)
        return math.nan

    def _unscaled(self, place: int) -> tuple[int, bool]:
        """Without its factors that are numbers, and whether those leave its sign alone."""
        op, args, *_ = self.nodes[place]
        for term, other in (args, args[::-1]) if op == "mul" else ():
            if (scale := self.numbers[other]) is not None:
                inner, keeps_sign = self._unscaled(term)
                return inner, keeps_sign == (scale >= 0)
        return place, True

    def is_never_negative(self, place: int, squares: set[str]) -> bool:
        op, args, _, value = self.nodes[place]
        if (known := self.numbers[place]) is not None:
            return known >= 0
        if op == "mul" and self._unscaled(args[0]) == self._unscaled(args[1]):
            return True
        if op in ("add", "mul", "div", "total", "where"):
            return all(self.is_never_negative(arg, squares) for arg in args[op == "where" :])
        is_square = op == "pow" and self.numbers[args[1]] in (2, 4)
        return is_square or op in ("abs", "sqrt", "exp") or (op == "input" and value in squares)


def roles_of(graph: Graph, numbers: Sequence[float]) -> dict[str, Role]:
    """For the states that are plainly exponential averages. Any other is left out, and so is
    never rounded."""
    facts, spaces, roles = _Facts(graph, numbers), dict(graph.states), {}
    for name, place in graph.stores:
        decay = facts.factor(place, key := key_of(name))
        # An average of the weights matters by its distance from them.
        is_of_weights = WEIGHT in facts.inputs[place] and (
            GRAD not in facts.inputs[place] or abs(facts.factor(place, WEIGHT)) > (1 - decay) / 2
        )
        if spaces[name] is Space.ELEMENTS and 0 < decay < 1 and not is_of_weights:
            is_squares = facts.is_never_negative(place, {key})
            roles[name] = Role.SQUARES if is_squares else Role.SLOW_AVERAGE if decay > _SLOW else Role.AVERAGE
    squares = {key_of(name) for name, role in roles.items() if role is Role.SQUARES}
    exact: set[str] = set()
    for name, place in graph.stores:  # A running maximum would keep every upward rounding.
        if graph.nodes[place].op == "where" and key_of(name) in facts.inputs[place]:
            exact |= squares & facts.inputs[place]
    # The root of a difference, such as a variance, needs both sides exact.
    for place in (node.args[0] for node in graph.nodes if node.op == "sqrt"):
        may_cancel = graph.nodes[place].op in ("add", "sub") and not facts.is_never_negative(place, squares)
        if may_cancel and any(facts.factor(place, key) > 0 for key in squares):
            exact |= facts.inputs[place]
    return {name: role for name, role in roles.items() if key_of(name) not in exact}


def still_hold(roles: dict[str, Role], graph: Graph, numbers: Sequence[float]) -> dict[str, Role]:
    """Without the squares that this path may make negative."""
    facts = _Facts(graph, numbers)
    squares = {name: place for name, place in graph.stores if roles.get(name) is Role.SQUARES}
    signed = {name for name, place in squares.items() if not facts.is_never_negative(place, {key_of(name)})}
    return {name: role for name, role in roles.items() if name not in signed}
