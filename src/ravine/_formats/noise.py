"""Rounding noise: a hash of parameter, step, array and element.

It draws on no generator, so replicas, shards, back ends and resumed runs all round alike.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ravine._expressions.expr import Expr, host, position

_GOLDEN = 0x9E3779B9


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return (x ^ (x >> 16)).astype(np.uint32, copy=False)


def parameter_keys(indices: ArrayLike) -> NDArray[np.uint32]:
    return _scramble(np.atleast_1d(indices).astype(np.uint32) + np.uint32(_GOLDEN))


def step_keys(parameters: NDArray[np.uint32], steps: ArrayLike) -> NDArray[np.uint32]:
    return _scramble(parameters + np.atleast_1d(steps).astype(np.uint32) * np.uint32(_GOLDEN))


# The key is well mixed and new on every step, which makes each element's noise uniform and
# independent over time. The kernel's one round only has to tell neighbours apart.
_COUNTER = position() * _GOLDEN + host("noise_key", kind="int")
_MIXED = _COUNTER ^ (_COUNTER >> 15)


def noise(slot: int) -> Expr:
    """32 random bits an element, of which the high ones are the best. Each array has its own slot."""
    return _MIXED * (int(parameter_keys(slot)[0]) | 1)
