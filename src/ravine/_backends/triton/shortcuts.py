"""Rewrites a kernel of low precision so that a GPU needs fewer instructions for it."""

import functools
from typing import Any

from ravine._backends.rewriting import Code, contracted, rewritten, without_shorts
from ravine._compiler.expr import lift
from ravine._compiler.kernel import Instruction, Kernel, Level

_ROOT_OF_SMALLEST_NORMAL = 2.0**-63


def _tree(code: Code, number: int, depth: int = 4) -> Any:
    """For `match`: a constant's value, or else an instruction's operation, number and arguments."""
    op, _, args, value, _ = code.steps[number]
    return value if op == "const" else (op, number, *(_tree(code, arg, depth - 1) for arg in args if depth))


def _bare_codes(code: Code, step: Instruction, _: int) -> int:
    """Codes are packed by adding them up, so a stored integer must have only its byte, as a short has."""
    if step[:2] == ("store", "int"):
        step = step._replace(args=tuple(code.with_constant("and", x, 255) for x in step.args))
    return code.add(*step)


def _quick_roots(code: Code, step: Instruction, _: int) -> int:
    """One instruction takes a root or a reciprocal, but flushes denormals. In `sqrt(x) + eps`, an eps of at
    least the root of any denormal makes up for that, and leaves a sum whose reciprocal is a normal number."""
    match _tree(code, number := code.add(*step)):
        case "add", _, ("sqrt", root, _), _ if code.levels[step.args[1]] is Level.ROW < code.levels[root]:
            eps, floor = step.args[1], code.add("const", "float", (), _ROOT_OF_SMALLEST_NORMAL)
            is_tiny = code.add("lt", "bool", (code.add("abs", "float", (eps,)), floor))
            quick = code.add("quick_root", "float", code.steps[root].args)
            return code.add("add", "float", (quick, code.add("where", "float", (is_tiny, floor, eps))))
        case "div", _, _, (
            ("add", divisor, ("quick_root", *_), _)
            | ("from_bits", divisor, ("add", _, ("shr", _, _, 1), 0x1FC00000))  # a relative code's root
        ):
            return code.add("mul", "float", (step.args[0], code.add("reciprocal", "float", (divisor,))))
    return number


def _fewer_bit_operations(code: Code, step: Instruction, _: int) -> int:
    match _tree(code, number := code.add(*step)):
        # A NaN is kept from carrying into the sign before the noise is added, and not afterwards.
        case "where", _, ("eq", _, ("fma", x, *_), _) as test, ("add", _, bits, ("shr", noise, _, 16)), -1:
            if test[2] == test[3] and bits == _tree(code, code.add("to_bits", "int", (x,)), 2):
                return code.add("add", "int", (code.add("roundable_bits", "int", (x,)), noise))
        # Doubling drops the sign without a mask.
        case "lt", _, ("add", _, ("and", _, (_, x, *_), 0x7FFF0000), int(term)), int(limit):
            if 0 < term < limit and not (term | limit) & 0xFFFF:
                term, limit = (code.add("const", "int", (), lift(2 * n, "int").value) for n in (term, limit))
                doubled = code.add("add", "int", (code.with_constant("shl", x, 1), term))
                return code.add("below", "bool", (doubled, limit))
        # Zero wraps to the lowest integer, so the mask can wait until the block has one value.
        case "block_max", _, ("and", _, ("sub", _, 0, ("and", x, _, 0x7F800000)), 0x7F800000):
            flipped = code.add("sub", "int", (code.add("const", "int", (), -(2**31)), x))
            return code.with_constant("and", code.add("block_max", "int", (flipped,)), 0x7F800000)
    return number


@functools.cache
def lowered(kernel: Kernel) -> Kernel:
    if not kernel.is_low_precision:
        return without_shorts(kernel)
    kernel = contracted(rewritten(rewritten(kernel, _bare_codes), _quick_roots))
    return rewritten(without_shorts(kernel), _fewer_bit_operations)
