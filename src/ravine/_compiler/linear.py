"""Writes the graphs of one stage out as a kernel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ravine._compiler.elementary import EXPANSIONS
from ravine._compiler.expr import Expr, Space, Stored, load, reached, where
from ravine._compiler.kernel import Access, Instruction, Kernel, Operand
from ravine._compiler.trace import GRAD, WEIGHT


class Output(NamedTuple):
    op: str  # "store" or "sum"
    target: Stored
    value: Expr


def _access(array: Space, stage: Space) -> Access:
    if array is Space.TENSOR:
        return Access.TENSOR
    if array is stage:
        return Access.EACH
    if stage is Space.ELEMENTS:
        return {Space.ROWS: Access.ROW, Space.COLUMNS: Access.COLUMN}[array]
    return Access.ROW  # A stage over rows or columns lays each matrix's out as one row of its grid.


def _is_for_the_host(node: Expr) -> bool:
    """Integers wrap in a kernel as they do not on the host, so of those it gets only the leaves."""
    has_integers = (part.kind in ("int", "short") for part in reached([node]))
    return node.space is Space.HOST and (node.op == "host" or not any(has_integers))


def linearise(
    outputs: Sequence[Output], space: Space, precision: str, given: Mapping[Expr, Stored]
) -> tuple[Kernel, tuple[Stored, ...], tuple[Expr, ...]]:
    """The kernel, its arrays and its scalars. `given` has the values that earlier stages left in arrays."""
    instructions: dict[Instruction, int] = {}
    numbers: dict[Expr, int] = {}
    arrays: dict[Stored, int] = {}
    scalars: list[Expr] = []

    def instruction(node: Expr) -> Instruction:
        if node.op == "const":
            return Instruction("const", node.kind, (), node.value)
        if _is_for_the_host(node):
            if node.kind == "bool":
                return Instruction("lt", "bool", (emit(Expr("const", value=0.0)), emit(where(node, 1, 0))))
            scalars.append(node)
            return Instruction("scalar", node.kind, (), len(scalars) - 1)
        if node in given:
            node = load(given[node])
        if node.op == "load":
            return Instruction("load", node.kind, (), arrays.setdefault(node.value, len(arrays)))
        if node.op == "plane":
            return instruction(node.args[0])._replace(plane=node.value)
        value = node.value if node.op == "block_start" else None
        return Instruction(node.op, node.kind, tuple(map(emit, node.args)), value)

    def emit(node: Expr) -> int:
        if node not in numbers:
            if node.op in EXPANSIONS and node not in given and not _is_for_the_host(node):
                numbers[node] = emit(EXPANSIONS[node.op](*node.args))
            else:
                step = instruction(node)
                numbers[node] = instructions.setdefault(step, len(instructions))
        return numbers[node]

    values = [tuple(map(emit, value.args if value.op == "planes" else [value])) for *_, value in outputs]
    writes = [
        Instruction(output.op, output.value.kind, value, arrays.setdefault(output.target, len(arrays)))
        for output, value in zip(outputs, values, strict=True)
    ]
    operands = tuple(Operand(a.dtype, _access(a.space, space), a.span, a.planes) for a in arrays)
    by_name = {array.name: index for array, index in arrays.items()}
    kinds = tuple(node.kind for node in scalars)
    code = *instructions, *writes
    kernel = Kernel(operands, kinds, code, precision, by_name.get(GRAD), by_name.get(WEIGHT))
    return kernel, tuple(arrays), tuple(scalars)
