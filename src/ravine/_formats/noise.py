"""Rounding noise: a hash of parameter, step, array and element.

It draws on no generator, so replicas, shards, back ends and resumed runs all round alike.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ravine._expressions.expr import Expr, host, position

_GOLDEN = 0x9E3779B9


def _scramble(x: Any) -> Any:
    """For 32-bit words, as an array or as an expression."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def parameter_keys(indices: ArrayLike) -> NDArray[np.uint32]:
    return np.asarray(_scramble(np.atleast_1d(indices).astype(np.uint32) + np.uint32(_GOLDEN)), np.uint32)


# The key is well mixed and new on every step, which makes each element's noise uniform and
# independent over time. It is the same for a whole tensor, so only the last round is paid for each element.
_KEY = _scramble(host("parameter_key", kind="int") + host("clock", kind="int") * _GOLDEN)
_COUNTER = position() * _GOLDEN + _KEY
_MIXED: Expr = _COUNTER ^ (_COUNTER >> 15)


def noise(slot: int) -> Expr:
    """32 random bits an element, of which the high ones are the best. Each array has its own slot."""
    return _MIXED * (int(parameter_keys(slot)[0]) | 1)
