"""Moves one vector of an operand between memory and lanes of 16 or 32 bits."""

from collections.abc import Sequence

from ravine._backends.llvm.builder import Builder, Value, constant
from ravine._backends.llvm.shuffles import deinterleaved, interleaved
from ravine._compiler.expr import BITS, Kind, is_4_bit
from ravine._compiler.kernel import Access, Kernel, Operand

_NATIVE_FLOATS = {"float32": "float", "float16": "half"}
_PREFETCH_BYTES = 2048


def is_vector(operand: Operand) -> bool:
    """Whether the operand's pointer moves along the row."""
    return operand.access in (Access.EACH, Access.COLUMN)


class Memory:
    """Shorts lie in the order of memory. Where it pays, a vector of 32-bit lanes holds its even elements
    first and then its odd ones.

    Two narrow neighbours are then one word, which shifts take apart faster than the shuffles that widening
    them in order takes. Native floats and planes would need those shuffles instead.
    """

    def __init__(self, builder: Builder, kernel: Kernel, lanes: int, has_avx512: bool) -> None:
        self._has_avx512 = has_avx512
        self._build, self._operands, self._lanes = builder, kernel.operands, lanes
        wide = [operand for operand in kernel.operands if is_vector(operand) and operand.span == 1]
        needs_shuffles = any(operand.dtype in _NATIVE_FLOATS or operand.planes > 1 for operand in wide)
        self._is_paired = any(is_4_bit(operand.dtype) for operand in wide) or not needs_shuffles
        # The element that each 32-bit lane holds.
        self.order = [*range(0, lanes, 2), *range(1, lanes, 2)] if self._is_paired else list(range(lanes))

    def as_high_half(self, x: Value, has_elements: bool = True) -> Value:
        build = self._build
        if not (self._is_paired and has_elements):
            return build.binary("shl", build.cast("zext", x, "i32"), 16)
        words = build.regrouped(x, "i32", x.lanes // 2)
        return build.joined(build.binary("shl", words, 16), build.binary("and", words, -65536))

    def high_half(self, x: Value, has_elements: bool = True) -> Value:
        build = self._build
        if not (self._is_paired and has_elements):
            return build.cast("trunc", build.binary("lshr", x, 16), "i16")
        even, odd = build.halves(x)
        if not self._has_avx512:  # Without the fence, LLVM turns this shift and blend into three shuffles.
            shifted = build.cast("bitcast", build.binary("lshr", even, 16), "float")
            even = build.call("arithmetic.fence", [shifted], even.lanes)
        even, odd = (build.regrouped(half, "i16", x.lanes) for half in (even, odd))
        picks = (lane + (x.lanes if lane % 2 else self._has_avx512) for lane in range(x.lanes))
        return build.shuffle(even, picks, odd)

    def _addresses(self, index: int, vector: Value) -> list[Value]:
        """Of the operand's entries for this vector: one run for each plane."""
        operand, start = self._operands[index], Value(f"%a{index}", "ptr")
        if not is_vector(operand):
            return [start]
        size = self._lanes * BITS[operand.dtype] // 8
        first = self._build.offset(start, vector, size * operand.planes)
        return [self._build.offset(first, run * size) for run in range(operand.planes)]

    def load(self, index: int, vector: Value, kind: Kind = "float") -> list[Value]:
        """Each plane."""
        build, operand, addresses = self._build, self._operands[index], self._addresses(index, vector)
        if operand.access is Access.EACH:
            size = self._lanes * operand.planes * BITS[operand.dtype] // 8
            for line in range(0, size, 64):
                build.prefetch(build.offset(addresses[0], _PREFETCH_BYTES + line))
        lanes = self._lanes if is_vector(operand) else 1
        return deinterleaved(build, [self._read(at, operand.dtype, kind, lanes) for at in addresses])

    def _read(self, address: Value, dtype: str, kind: Kind, lanes: int) -> Value:
        build, bits, is_paired = self._build, BITS[dtype], self._is_paired and lanes > 1
        if dtype in _NATIVE_FLOATS:
            x = build.cast("fpext", build.load(address, _NATIVE_FLOATS[dtype], lanes), "float")
            return build.shuffle(x, self.order) if is_paired else x
        if dtype == "bfloat16":
            x = build.load(address, "i16", lanes)
            return x if kind == "short" else build.cast("bitcast", self.as_high_half(x, lanes > 1), "float")
        extend, shift = ("zext", "lshr") if dtype.startswith("u") else ("sext", "ashr")
        if bits == 8 and (kind == "short" or not is_paired):
            return build.cast(extend, build.load(address, "i8", lanes), "i16" if kind == "short" else "i32")
        words = build.cast(extend, build.load(address, f"i{2 * bits}", lanes // 2), "i32")
        if kind == "short":
            assert dtype == "uint4"
            spread = build.binary("or", words, build.binary("shl", words, 12))
            return build.regrouped(build.binary("and", spread, 0xF000F), "i16", lanes)
        even = build.binary(shift, build.binary("shl", words, 32 - bits), 32 - bits)
        return build.joined(even, build.binary(shift, words, bits))

    def store(self, index: int, vector: Value, planes: Sequence[Value]) -> None:
        operand = self._operands[index]
        planes = [self._build.widen(plane, self._lanes if is_vector(operand) else 1) for plane in planes]
        for address, x in zip(self._addresses(index, vector), interleaved(self._build, planes), strict=True):
            self._build.store(address, self._narrowed(x, operand.dtype))

    def _narrowed(self, x: Value, dtype: str) -> Value:
        build, has_elements = self._build, x.lanes > 1
        if dtype in _NATIVE_FLOATS:
            x = build.shuffle(x, map(self.order.index, range(x.lanes))) if has_elements else x
            return build.cast("fptrunc", x, _NATIVE_FLOATS[dtype])
        if dtype == "bfloat16":
            return self.high_half(build.cast("bitcast", x, "i32"), has_elements)
        if x.element != "i16":
            x = self.high_half(build.binary("shl", x, 16), has_elements)
        elif is_4_bit(dtype):
            words = build.regrouped(x, "i32", x.lanes // 2)
            x = build.binary("or", words, build.binary("lshr", words, 12))
        elif not self._has_avx512:  # A code is in range, and the only packing instruction saturates.
            for limit, bound in (("smax", 0), ("smin", 255)):
                x = build.call(limit, [x, constant(bound, "i16", x.lanes)], x.lanes)
        return build.cast("trunc", x, "i8")
