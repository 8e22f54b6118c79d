"""Rounding noise: a hash of the parameter's shape, the step, and each element's index and gradient.

It draws on no generator and on no parameter's place in a list, so replicas, shards, back ends and resumed
runs all round alike. The gradient tells equally shaped parameters apart, and runs that start counting again.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ravine._compiler.expr import Expr, host, position
from ravine._compiler.functions import as_high_half, block_start, high_half, index_in_block

_GOLDEN = 0x9E3779B9


class Noise(NamedTuple):
    """Integers that are uniform and independent over time. The high bits are the best."""

    element: Expr
    block: Expr

    def unrelated(self) -> "Noise":
        """For one of two values whose product is to stay unbiased. It fills all 32 bits."""
        return Noise((self.element >> 16) * _GOLDEN, self.block << 16)


def shape_key(shape: Sequence[int]) -> int:
    return zlib.crc32(str(tuple(shape)).encode()) >> 1


def _scramble(x: Expr) -> Expr:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


_KEY = _scramble(host("parameter_key", kind="int") + host("clock", kind="int") * _GOLDEN)


def noise(bits: Expr, block: int) -> Noise:
    """`bits` are the gradient's. One noise serves for an element's weight and all its states."""
    if not block:  # The key is well mixed and new on every step, so one more round is enough.
        counter = (position() * _GOLDEN + _KEY) ^ bits
        return Noise((counter ^ (counter >> 15)) * 0x846CA68B, _KEY)
    # A random slope and offset for each block make its elements independent in pairs.
    word = _scramble(block_start(block) * _GOLDEN + _KEY)
    line = index_in_block() * high_half(word << 16) + high_half(word) + high_half(bits) * (_GOLDEN >> 16)
    return Noise(as_high_half(line), word * _GOLDEN)
