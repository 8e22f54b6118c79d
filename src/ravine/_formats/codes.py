"""Block codes: 8 or 4 bits a value and one bf16 scale a block, rounded stochastically.

Zeroed arrays decode to zero, and zero stays zero. A block that holds Inf or NaN gets an infinite
scale, so none of its values comes back finite.
"""

from dataclasses import dataclass

from ravine._expressions.expr import Expr, Stored, load, where
from ravine._expressions.functions import at_least, at_most, block_max, from_bits, to_bits, to_float, to_int
from ravine._formats.floats import INFINITY, MAGNITUDE, SIGN

_OCTAVE = 1 << 23
_TWO = 128 * _OCTAVE


def _arrays(name: str, dtype: str, block: int) -> tuple[Stored, ...]:
    return Stored(f"{name}_codes", dtype), Stored(f"{name}_scales", "bfloat16", span=block)


@dataclass(frozen=True)
class Logarithmic:
    """A tiny float, times the power of two at or below the block's largest magnitude.

    The top code stands for twice that power and code 0 for zero. Since the scale is a power of two,
    the representable values stay put while it changes, and rounding has no bias.
    """

    bits: int
    mantissa: int
    signed: bool
    block: int

    @property
    def _shift(self) -> int:
        return 23 - self.mantissa

    @property
    def _top(self) -> int:
        return (1 << self.bits - self.signed) - 1

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return _arrays(name, "int8" if self.signed else f"uint{self.bits}", self.block)

    def decode(self, name: str) -> Expr:
        code, scale = map(load, self.arrays(name))
        fields = code << self._shift
        magnitude = fields
        if self.signed:
            magnitude = fields & (self._top << self._shift)
            fields = fields & (SIGN | self._top << self._shift)
        unit = from_bits(fields + (_TWO - (self._top << self._shift)))
        return where(magnitude.equals(0), 0, unit) * scale

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        size = abs(x)
        scale = at_least(block_max(to_bits(size)) & INFINITY, _OCTAVE)
        # 2/scale, unlike 1/scale, is a normal number for every scale.
        doubled = to_bits(size * from_bits(INFINITY - scale))
        rounded = (doubled + (noise >> 32 - self._shift)) >> self._shift
        code = rounded - ((_TWO + _OCTAVE >> self._shift) - self._top)
        if self.signed:
            # Below the range a numerator rounds down and a divisor up: either way the step shrinks.
            code = at_least(code, 0) | ((to_bits(x) >> 24) & 0x80)
        else:
            code = at_least(code, at_most(doubled, 1))
        return code & self._top if self.bits == 4 else code, from_bits(scale)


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
