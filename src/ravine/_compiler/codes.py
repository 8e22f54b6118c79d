"""Block codes: 8 or 4 bits a value and one bf16 scale a block, rounded stochastically.

Zeroed arrays decode to zero, zero stays zero, and encoding decoded values gives them back. A block that holds
Inf gets a scale that is not finite, so none of its values comes back finite. The noise may carry a NaN's bits
into the sign, and so lose it, but by then the step has made its weight NaN.

Once the noise is added, only a float's upper 16 bits matter, so most of the work is done on shorts.
"""

from dataclasses import dataclass

from ravine._compiler.expr import BITS, Expr, Stored, lift, load, where
from ravine._compiler.floats import INFINITY, MAGNITUDE, round_stochastically
from ravine._compiler.functions import (
    as_high_half,
    at_least,
    at_most,
    block_count,
    block_max,
    from_bits,
    high_half,
    to_bits,
    to_float,
)
from ravine._compiler.noise import Noise

_OCTAVE = 1 << 23
_ONE = 127 * _OCTAVE
_POWER_OF_4 = 0x7F000000


def _arrays(name: str, dtype: str, block: int) -> tuple[Stored, ...]:
    return Stored(f"{name}_codes", dtype), Stored(f"{name}_scales", "bfloat16", span=block)


def _largest(x: Expr) -> Expr:
    """The bits of each block's largest magnitude. NaN counts as Inf."""
    return at_most(block_max(to_bits(x) & MAGNITUDE), INFINITY)


def _scale(bits: Expr) -> Expr:
    """NaN in place of Inf: an infinite divisor would freeze the block's weights without a sign."""
    return from_bits(where(bits < INFINITY, bits, 0x7FC00000))


@dataclass(frozen=True)
class Logarithmic:
    """An 8-bit float with 3 bits of mantissa, whose top exponent stands for the block's scale.

    The scale is a power of two, so the representable values stay put while it changes, and rounding
    has no bias. Exponent 0 holds only zero: subnormal arithmetic is slow on many processors.
    """

    signed: bool
    block: int
    is_sum: bool = False

    @property
    def _top_exponent(self) -> int:
        return 15 if self.signed else 31

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, "int8" if self.signed else "uint8", self.block)

    def decode(self, name: str) -> Expr:
        codes, scales = self.arrays(name)
        fields = load(codes, "short") << 4
        fields = fields & 0x87F0 if self.signed else fields
        return from_bits(as_high_half(fields)) * 2.0 ** (127 - self._top_exponent) * load(scales)

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        # The noise covers 16 of the 20 bits that go. A sum of millions of terms would miss the other four.
        bits = to_bits(x) + 8 if self.is_sum else to_bits(x)
        rounded = high_half((bits >> 4) + (noise.element >> 16))
        size, span = rounded & 0x7FF, self._top_exponent << 3
        scale = at_least(block_max(size) & 0x7F8, span + 8)
        code = size - (scale - span)
        # Below the range a numerator rounds down and a divisor up: either way the step shrinks.
        if self.signed:
            code = where(code < 8, 0, code) | ((rounded >> 4) & 0x80)
        else:
            code = where(size == 0, 0, at_least(code, 8))
        return code, _scale(as_high_half(scale << 4))


@dataclass(frozen=True)
class Powers:
    """4 bits for a divisor: 0, or one of 15 powers of 2 up to the scale. A block that needs a wider range, as
    beside an outlier channel, takes powers of 4, and says so by the sign of its scale."""

    block: int

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, "uint4", self.block)

    def power(self, name: str) -> tuple[Expr, Expr]:
        """The value's bits, and a factor that is 1 unless the scale is 0, NaN or edited."""
        codes, scales = self.arrays(name)
        code, scale = load(codes, "short"), load(scales)
        step = where(scale < 0, lift(2 * _OCTAVE, "int"), _OCTAVE)
        top = at_least(to_bits(scale) & INFINITY, 15 * step + _OCTAVE)
        half = where(code == 0, 0, code * high_half(step) + high_half(top - 15 * step))
        return as_high_half(half), abs(scale) / from_bits(top)

    def decode(self, name: str) -> Expr:
        bits, factor = self.power(name)
        return from_bits(bits) * factor

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        octave, field = _OCTAVE >> 16, INFINITY >> 16
        exponent = high_half(to_bits(x) + (noise.element >> 9)) & field
        top = at_least(block_max(exponent), 16 * octave)
        smallest = (0 - block_max((0 - exponent) & field)) & field  # of those that are not 0
        is_wide = (smallest > 0) & (smallest < top - 14 * octave) & (top < 252 * octave)
        step = where(is_wide, lift(2 * octave, "short"), octave)
        top = where(is_wide, at_least(top + octave & _POWER_OF_4 >> 16, 32 * octave), top)
        # Halfway between two powers of 4, a value goes up one time in three, which leaves no bias.
        goes_up = is_wide & (noise.block >> 16 < 65536 // 3)
        above = exponent - (top - 15 * step - where(goes_up, lift(octave, "short"), 0))
        code = where(exponent == 0, 0, at_least(above, step) * (3 - (step >> 7)) >> 8)
        return code, _scale(as_high_half(top)) * where(is_wide, -1, 1)


@dataclass(frozen=True)
class Linear:
    """Evenly spaced values up to the block's largest magnitude. An unsigned dtype has zero in its middle."""

    dtype: str
    block: int

    @property
    def _top(self) -> int:
        return (1 << BITS[self.dtype] - 1) - 1

    @property
    def _zero(self) -> int:
        return (self._top + 1) * self.dtype.startswith("u")

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, self.dtype, self.block)

    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        return to_float(code - self._zero if self._zero else code) * (scale * (1 / self._top))

    def _factor(self, x: Expr) -> tuple[Expr, Expr]:
        """What takes each block's largest magnitude to the top code, and that magnitude."""
        largest = _scale(at_least(_largest(x), 27 * _OCTAVE))
        return self._top / largest, largest

    def _code(self, codes: Expr, noise: Noise) -> Expr:
        # Around 192 an fp32's bits are a number with 16 bits after the point, and around 384 with 15.
        shift = int(self._top > 63)
        fixed = to_bits(codes + from_bits((noise.element >> 16 + shift) | (0x43400000 + shift * _OCTAVE)))
        zero = 0x8780 if shift else 0x4340
        code = at_most(high_half(fixed << 1 if shift else fixed), zero + self._top) + (self._zero - zero)
        return code if self._zero else code & 2 * self._top + 1

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        """The scale is rounded by itself, so a block that only decays keeps its codes."""
        factor, largest = self._factor(x)
        return self._code(x * factor, noise), round_stochastically(largest, "bfloat16", noise.block)


def _power_of_4_above(bits: Expr) -> Expr:
    return at_least((bits + (2 * _OCTAVE - 1)) & _POWER_OF_4, 32 * _OCTAVE)


class LinearOrPowers(Linear):
    """4 bits for a momentum that no second moment brings to one scale. In a block with an outlier channel,
    the other values would all round to zero. It takes powers of 4, and says so by the sign of its scale."""

    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        size = from_bits(at_least(code - 8, 8 - code) << 24) * 2.0**113 * abs(scale)
        return where(scale < 0, where(code < 8, -size, size), super().decode(name))

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        bits, largest = to_bits(x) & MAGNITUDE, _largest(x)
        has_outlier = block_count((bits > 0) & (bits < largest - 4 * _OCTAVE)) > self.block * 5 // 8
        has_outlier &= largest < 252 * _OCTAVE
        scale = _power_of_4_above(largest)
        moved = abs(x) * from_bits(269 * _OCTAVE - scale)  # so that number 1 is 8.0, exponent 130
        gap = where(moved < 8, 8, 3 * from_bits(to_bits(moved) & _POWER_OF_4))
        raised = moved + (from_bits((noise.element >> 9) | (_ONE + 64)) - 1) * gap
        # A value far below the first code would, once in a while, become a step far above its own.
        number = where((raised < 8) | (moved < 8 / 64), 0, (to_bits(raised) >> 24) - 64)
        codes = x * self._factor(x)[0]
        linear = self._code(where(abs(codes) >= 1 / 64, codes, 0), noise)
        return (
            where(has_outlier, high_half(where(x < 0, 8 - number, 8 + number) << 16), linear),
            where(has_outlier, -from_bits(scale), super().encode(x, noise)[1]),
        )
