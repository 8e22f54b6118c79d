"""Moves one vector of an operand between memory and 32-bit lanes."""

from ravine._backends.llvm.builder import Builder, Value, constant
from ravine._expressions.kernel import Access, Kernel, Operand

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "uint8": 8, "uint4": 4}
_NATIVE_FLOATS = {"float32": "float", "float16": "half"}
_PREFETCH_BYTES = 512


def is_vector(operand: Operand) -> bool:
    """Whether the operand's pointer moves along the row."""
    return operand.access in (Access.EACH, Access.COLUMN)


class Memory:
    """Where it pays, a vector holds its even elements first and then its odd ones.

    Two narrow neighbours are then read as one word and parted by shifts, which is faster than the
    shuffles that widening them in order takes. Native floats would need those shuffles instead.
    """

    def __init__(self, builder: Builder, kernel: Kernel, lanes: int) -> None:
        self._build, self._operands, self._lanes = builder, kernel.operands, lanes
        dtypes = {operand.dtype for operand in kernel.operands if is_vector(operand) and operand.span == 1}
        self._is_paired = "uint4" in dtypes or not dtypes & _NATIVE_FLOATS.keys()
        # The element that each lane holds.
        self.order = [*range(0, lanes, 2), *range(1, lanes, 2)] if self._is_paired else list(range(lanes))

    def _address(self, index: int) -> tuple[Value, int]:
        """Where the operand's entries for this vector are, and how many there are."""
        operand, start = self._operands[index], Value(f"%a{index}", "ptr")
        if not is_vector(operand):
            return start, 1
        lanes = self._lanes // operand.span
        distance = self._build.binary("mul", Value("%vector", "i64"), lanes * BITS[operand.dtype] // 8)
        return self._build.offset(start, distance), lanes

    def load(self, index: int) -> Value:
        build, dtype = self._build, self._operands[index].dtype
        address, lanes = self._address(index)
        if self._operands[index].access is Access.EACH and lanes > 1:
            for line in range(0, lanes * BITS[dtype] // 8, 64):
                build.prefetch(build.offset(address, constant(_PREFETCH_BYTES + line, "i64")))
        if dtype in _NATIVE_FLOATS:
            x = build.cast("fpext", build.load(address, _NATIVE_FLOATS[dtype], lanes), "float")
            return build.shuffle(x, self.order) if self._is_paired and lanes > 1 else x

        bits, (extend, shift) = BITS[dtype], ("sext", "ashr") if dtype == "int8" else ("zext", "lshr")
        if self._is_paired and lanes > 1:
            words = build.cast(extend, build.load(address, f"i{2 * bits}", lanes // 2), "i32")
            even = build.binary(shift, build.binary("shl", words, 32 - bits), 32 - bits)
            halves = [self._from_stored(half, dtype) for half in (even, build.binary(shift, words, bits))]
            return build.shuffle(halves[0], range(lanes), halves[1])
        return self._from_stored(build.cast(extend, build.load(address, f"i{bits}", lanes), "i32"), dtype)

    def _from_stored(self, x: Value, dtype: str) -> Value:
        return (
            self._build.cast("bitcast", self._build.binary("shl", x, 16), "float")
            if dtype == "bfloat16"
            else x
        )

    def _to_stored(self, x: Value, dtype: str) -> Value:
        return (
            self._build.binary("lshr", self._build.cast("bitcast", x, "i32"), 16)
            if dtype == "bfloat16"
            else x
        )

    def store(self, index: int, x: Value) -> None:
        build, dtype = self._build, self._operands[index].dtype
        address, lanes = self._address(index)
        x, bits, is_paired = build.widen(x, lanes), BITS[dtype], self._is_paired and lanes > 1
        if dtype in _NATIVE_FLOATS:
            x = build.shuffle(x, map(self.order.index, range(lanes))) if is_paired else x
            build.store(address, build.cast("fptrunc", x, _NATIVE_FLOATS[dtype]))
        elif is_paired:
            halves = (range(lanes // 2), range(lanes // 2, lanes))
            even, odd = (self._to_stored(build.shuffle(x, half), dtype) for half in halves)
            words = build.binary(
                "or", build.binary("and", even, (1 << bits) - 1), build.binary("shl", odd, bits)
            )
            build.store(address, build.cast("trunc", words, f"i{2 * bits}"))
        else:
            build.store(address, build.cast("trunc", self._to_stored(x, dtype), f"i{bits}"))
