"""Floating-point storage, and the three ways to round to 16 bits."""

from dataclasses import dataclass

from ravine._compiler.expr import Expr, Space, Stored, load, where
from ravine._compiler.functions import at_least, at_most, from_bits, to_bits
from ravine._compiler.noise import Noise

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}
_SMALLEST_NORMAL_FP16 = 2.0**-14


def is_16_bit(dtype: str) -> bool:
    return dtype in _DROPPED_BITS


def _to_fixed(x: Expr, dtype: str) -> Expr:
    """An integer whose low `_DROPPED_BITS` are the fraction of a 16-bit spacing by which x exceeds
    its neighbour towards zero."""
    if dtype == "bfloat16":
        return to_bits(x)
    # fp16's subnormals are evenly spaced, so they are moved into one binade of their own.
    size = at_most(abs(x), 2.0**16)
    shifted = where(size < _SMALLEST_NORMAL_FP16, size + _SMALLEST_NORMAL_FP16, size * 2)
    return to_bits(shifted) | (to_bits(x) & SIGN)


def _from_fixed(fixed: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return from_bits(fixed)
    shifted = from_bits(fixed & MAGNITUDE)
    size = where(shifted < 2 * _SMALLEST_NORMAL_FP16, shifted - _SMALLEST_NORMAL_FP16, shifted * 0.5)
    return from_bits(to_bits(size) | (fixed & SIGN))


def _truncated(fixed: Expr, x: Expr, dtype: str) -> Expr:
    # Adding to a NaN's bits can carry into the sign and leave a zero. All bits set is a NaN too.
    return _from_fixed(where(x == x, fixed, -1) & -(1 << _DROPPED_BITS[dtype]), dtype)


def round_to_nearest(x: Expr, dtype: str) -> Expr:
    fixed, dropped = _to_fixed(x, dtype), _DROPPED_BITS[dtype]
    return _truncated(fixed + ((1 << dropped - 1) - 1) + ((fixed >> dropped) & 1), x, dtype)


def round_stochastically(x: Expr, dtype: str, noise: Expr) -> Expr:
    return _truncated(_to_fixed(x, dtype) + (noise >> 32 - _DROPPED_BITS[dtype]), x, dtype)


@dataclass(frozen=True)
class Float:
    dtype: str
    stochastic: bool = True
    space: Space = Space.ELEMENTS

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return (Stored(name, self.dtype, self.space),)

    def decode(self, name: str) -> Expr:
        return load(self.arrays(name)[0])

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        if not is_16_bit(self.dtype):
            return (x,)
        if self.stochastic:
            return (round_stochastically(x, self.dtype, noise.element),)
        return (round_to_nearest(x, self.dtype),)


@dataclass(frozen=True)
class Compensated:
    """The nearest 16-bit float, and a signed byte that counts 256ths of its spacing away from zero."""

    dtype: str

    def arrays(self, name: str) -> tuple[Stored, ...]:
        return Stored(name, self.dtype), Stored(f"{name}_residual", "int8")

    def decode(self, name: str) -> Expr:
        coarse, residual = map(load, self.arrays(name))
        fixed = _to_fixed(coarse, self.dtype)
        # A weight that its owner has set to zero must not borrow from the sign.
        zero = 0 if self.dtype == "bfloat16" else 113 << 23
        size = at_least((fixed & MAGNITUDE) + (residual << _DROPPED_BITS[self.dtype] - 8), zero)
        fine = _from_fixed(size | (fixed & SIGN), self.dtype)
        return where(abs(coarse) < float("inf"), fine, coarse)

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
        lost = _DROPPED_BITS[self.dtype] - 8
        fine = (_to_fixed(x, self.dtype) + (noise.element >> 32 - lost)) >> lost
        return _truncated((fine + 128) << lost, x, self.dtype), ((fine + 128) & 255) - 128
