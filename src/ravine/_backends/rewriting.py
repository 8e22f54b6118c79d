"""Turns a kernel into an equivalent one that suits a back end better."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ravine._compiler.expr import Kind
from ravine._compiler.kernel import Instruction, Kernel, Level

_HIGH_HALF = -(1 << 16)


class Code:
    """The new instructions."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._numbers: dict[Instruction, int] = {}
        self.steps: list[Instruction] = []
        self.levels: list[Level] = []

    def add(self, op: str, kind: Kind, args: tuple[int, ...] = (), value: Any = None, plane: int = 0) -> int:
        if (step := Instruction(op, kind, args, value, plane)) not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            self.levels.append(self._kernel.level_of(step, self.levels))
        return self._numbers[step]

    def with_constant(self, op: str, x: int, constant: int) -> int:
        return self.add(op, "int", (x, self.add("const", "int", (), constant)))


def rewritten(kernel: Kernel, rule: Callable[[Code, Instruction, int], int]) -> Kernel:
    """`rule` gets each instruction with its new arguments, and its old number. It gives the new number."""
    code, numbers = Code(kernel), list[int]()
    for number, step in enumerate(kernel.instructions):
        numbers.append(rule(code, step.renumbered(numbers), number))
    writes = [number for number, step in enumerate(code.steps) if step.op in ("store", "sum")]
    needed = {arg for number in writes for arg in code.steps[number].args}
    for number in reversed(range(len(code.steps))):
        needed.update(code.steps[number].args if number in needed else ())
    places = {old: new for new, old in enumerate(sorted(needed) + writes)}
    return kernel._replace(instructions=tuple(code.steps[old].renumbered(places) for old in places))


@functools.cache
def without_shorts(kernel: Kernel) -> Kernel:
    """Each short becomes the upper half of an integer, where it wraps and compares as it did."""

    def rule(code: Code, step: Instruction, _: int) -> int:
        op, kind, args, value, plane = step
        if op == "as_high_half":
            return args[0]
        if kind != "short":
            return code.add(*step)
        is_float = op in ("load", "store") and "float" in kernel.operands[value].dtype
        match op:
            case "high_half":
                return code.with_constant("and", args[0], _HIGH_HALF)
            case "const":
                return code.add(op, "int", (), value << 16)
            case "load" if is_float:
                return code.add("to_bits", "int", (code.add(op, "float", (), value, plane),))
            case "load" | "index_in_block":
                return code.with_constant("shl", code.add(op, "int", (), value, plane), 16)
            case "store":
                return code.add(op, "int", (code.with_constant("shr", args[0], 16),), value)
            case "mul":
                return code.add(op, "int", (args[0], code.with_constant("shr", args[1], 16)))
            case "shl" | "shr":
                shifted = code.with_constant(op, args[0], code.steps[args[1]].value >> 16)
                return code.with_constant("and", shifted, _HIGH_HALF) if op == "shr" else shifted
        return code.add(op, "int", args)

    return rewritten(kernel, rule)


def _with_scales_folded(kernel: Kernel) -> Kernel:
    """Multiplies a block's scale by a decay rate once, rather than each element by both."""

    def rule(code: Code, step: Instruction, _: int) -> int:
        for product, factor in (step.args, step.args[::-1]) if step[:2] == ("mul", "float") else ():
            if code.steps[product].op == "mul" and code.levels[factor] is not Level.BLOCK:
                scale, x = sorted(code.steps[product].args, key=code.levels.__getitem__)
                if (code.levels[scale], code.levels[x]) == (Level.BLOCK, Level.ELEMENT):
                    inner, outer = (scale, x) if code.levels[factor] is Level.ROW else (x, scale)
                    return code.add("mul", "float", (code.add("mul", "float", (inner, factor)), outer))
        return code.add(*step)

    return rewritten(kernel, rule)


@functools.cache
def contracted(kernel: Kernel) -> Kernel:
    """With fused multiply-adds, if its results are rounded anyway. Left to a compiler, they could differ
    between two kernels for the same rule."""
    if not kernel.is_low_precision:
        return kernel
    kernel = _with_scales_folded(kernel)
    uses = Counter(arg for step in kernel.instructions for arg in step.args)

    def rule(code: Code, step: Instruction, number: int) -> int:
        for side in (0, 1) if step.kind == "float" and step.op in ("add", "sub") else ():
            product, other = code.steps[step.args[side]], step.args[1 - side]
            is_hoisted = code.levels[step.args[side]] < code.levels[other]
            if product.op == "mul" and uses[kernel.instructions[number].args[side]] == 1 and not is_hoisted:
                args = [*product.args, other]
                if step.op == "sub":
                    args[0 if side else 2] = code.add("neg", "float", (args[0 if side else 2],))
                return code.add("fma", "float", tuple(args))
        return code.add(*step)

    return rewritten(kernel, rule)
