"""Block codes: 8 or 4 bits a value and one bf16 scale a block, rounded stochastically.

Zeroed arrays decode to zero, and zero stays zero. A block that holds Inf or NaN gets a scale that
is not finite, so none of its values comes back finite.
"""

from dataclasses import dataclass

from ravine._expressions.expr import Expr, Stored, load, where
from ravine._expressions.functions import (
    at_least,
    at_most,
    block_count,
    block_max,
    from_bits,
    to_bits,
    to_float,
    to_int,
)
from ravine._formats.floats import INFINITY, MAGNITUDE, SIGN

_OCTAVE = 1 << 23


def _arrays(name: str, dtype: str, block: int) -> tuple[Stored, ...]:
    return Stored(f"{name}_codes", dtype), Stored(f"{name}_scales", "bfloat16", span=block)


@dataclass(frozen=True)
class Logarithmic:
    """A tiny float (sign, exponent, mantissa) whose top exponent stands for the block's scale.

    The scale is a power of two, so the representable values stay put while it changes, and rounding
    has no bias. Exponent 0 holds only zero: subnormal arithmetic is slow on many processors.
    """

    bits: int
    mantissa: int
    signed: bool
    block: int

    @property
    def _shift(self) -> int:
        return 23 - self.mantissa

    @property
    def _top_exponent(self) -> int:
        return (1 << self.bits - self.signed - self.mantissa) - 1

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, "int8" if self.signed else f"uint{self.bits}", self.block)

    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        fields = code << self._shift
        if self.signed:
            fields = fields & (SIGN | (self._top_exponent + 1) * _OCTAVE - 1)
        return from_bits(fields) * 2.0 ** (127 - self._top_exponent) * scale

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        size = abs(x)
        largest = at_least(at_most(block_max(to_bits(size)), INFINITY), (self._top_exponent + 1) * _OCTAVE)
        scale = (largest + ((1 << self._shift) - 1)) & INFINITY  # that of the largest, rounded up
        # Moves the scale to an fp32 exponent whose low bits are the top exponent's. The code is then
        # a field of the bit pattern, and nothing has to be subtracted.
        base = 128 * _OCTAVE
        moved = to_bits(size * from_bits(base + (127 + self._top_exponent) * _OCTAVE - scale))
        lowest = base + _OCTAVE
        # Below the range a numerator rounds down and a divisor up: either way the step shrinks.
        if self.signed:
            rounded = where(moved < lowest, 0, moved + (noise >> 32 - self._shift))
            code = (rounded >> self._shift) | ((to_bits(x) >> 24) & 0x80)
        else:
            rounded = where(moved.equals(0), 0, at_least(moved + (noise >> 32 - self._shift), lowest))
            code = rounded >> self._shift
        # NaN in place of Inf: an infinite divisor would freeze the block's weights without a sign.
        return code & ((1 << self.bits) - 1), from_bits(scale) + from_bits(scale) * 0


@dataclass(frozen=True)
class Linear:
    """Evenly spaced values up to the block's largest magnitude, around a middle code for zero."""

    bits: int
    block: int

    @property
    def _middle(self) -> int:
        return 1 << self.bits - 1

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, f"uint{self.bits}", self.block)

    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        return to_float(code - self._middle) * (scale * (1 / (self._middle - 1)))

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        largest = at_least(at_most(block_max(to_bits(x) & MAGNITUDE), INFINITY), 27 * _OCTAVE)
        scale = from_bits((largest + 0xFFFF) & 0xFFFF0000)
        # In 65536ths of a code, stopping short of the top so that rounding errors cannot pass it.
        fixed = x * (((self._middle - 1 << 16) - 2) / scale)
        # A value far below the first code would, once in a while, become a step far above its own.
        fixed = where(abs(fixed) >= 65536 / 64, fixed, 0)
        return (to_int(fixed) + (self._middle << 16) + (noise >> 16)) >> 16, scale


# A 4-bit code spans too few octaves for a block with an outlier channel: the other values would all round to
# zero or to the lowest code, and their weights would hardly move. Such a block takes powers of four instead,
# and says so by the sign of its scale.
_POWER_OF_4 = 0x7F000000


def _power_of_4_above(bits: Expr) -> Expr:
    return at_least((bits + (2 * _OCTAVE - 1)) & _POWER_OF_4, 32 * _OCTAVE)


def _in_powers_of_4(size: Expr, scale: Expr, top: int, noise: Expr) -> Expr:
    """Rounds to 0 or a power of four, without bias, and gives its number: `top` for the scale's."""
    moved = size * from_bits((255 + 2 * top) * _OCTAVE - scale)  # so that number 1 is 8.0, exponent 130
    gap = where(moved < 8, 8, 3 * from_bits(to_bits(moved) & _POWER_OF_4))
    raised = moved + to_float(noise >> 16) * 2.0**-16 * gap
    return where((raised < 8) | (moved < 8 / 64), 0, (to_bits(raised) >> 24) - 64)


def _from_powers_of_4(number: Expr, scale: Expr, top: int) -> Expr:
    return from_bits(number << 24) * 2.0 ** (127 - 2 * top) * abs(scale)


class Linear4(Linear):
    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        size = _from_powers_of_4(at_least(code - 8, 8 - code), scale, 7)
        return where(scale < 0, where(code < 8, -size, size), super().decode(name))

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        bits = to_bits(x) & MAGNITUDE
        largest = at_most(block_max(bits), INFINITY)
        has_outlier = block_count((bits > 0) & (bits < largest - 4 * _OCTAVE)) > self.block * 5 // 8
        scale = _power_of_4_above(largest)
        number = _in_powers_of_4(from_bits(bits), scale, 7, noise)
        wide = where(x < 0, 8 - number, 8 + number), -from_bits(scale)
        has_outlier &= largest < 252 * _OCTAVE
        return tuple(where(has_outlier, *pair) for pair in zip(wide, super().encode(x, noise), strict=True))


class Logarithmic4(Logarithmic):
    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        return where(scale < 0, _from_powers_of_4(code, scale, 15), super().decode(name))

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        bits = to_bits(abs(x))
        largest = at_most(block_max(bits), INFINITY)
        has_outlier = block_count((bits > 0) & (bits < largest - 12 * _OCTAVE)) > self.block // 4
        scale = _power_of_4_above(largest)
        number = where(bits == 0, 0, at_least(_in_powers_of_4(abs(x), scale, 15, noise), 1))
        has_outlier &= largest < 252 * _OCTAVE
        wide = number, -from_bits(scale)
        return tuple(where(has_outlier, *pair) for pair in zip(wide, super().encode(x, noise), strict=True))
