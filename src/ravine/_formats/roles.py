"""The table that picks a storage format from what a state is for and what the user asked for."""

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from ravine._expressions.expr import Expr, Stored
from ravine._formats.codes import Linear, Linear4, Logarithmic, Logarithmic4
from ravine._formats.floats import Compensated, Float, is_16_bit

STATE_FORMATS = ("auto", "fp32", "bf16", "8bit", "4bit")
WEIGHT_ROUNDINGS = ("stochastic", "nearest", "compensated")
BLOCKS = (32, 16)
# Smaller matrices keep float state. The second holds for shards and in distributed checkpoints.
SMALLEST_CODED_TENSOR, SMALLEST_CODED_BY_ROWS = 2048, 4096


class Format(Protocol):
    def arrays(self, name: str) -> tuple[Stored, ...]: ...

    def decode(self, name: str) -> Expr: ...

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        """The value of each of `arrays`."""


class Role(enum.Enum):
    AVERAGE = enum.auto()  # signed, over tens or hundreds of steps
    SLOW_AVERAGE = enum.auto()  # signed, over thousands: each increment is far below the value
    SQUARES = enum.auto()  # an average that is never negative and ends up as a divisor
    ACCUMULATOR = enum.auto()  # a divisor that never forgets its rounding errors
    PEAK = enum.auto()  # feeds a running maximum, which would keep every upward rounding
    WEIGHTS = enum.auto()  # starts as a copy of the weights, and matters by its distance from them
    GRADIENT = enum.auto()  # the last one, which matters by its difference from the next
    EXACT = enum.auto()  # anything else: it is never rounded


NEVER_NEGATIVE = (Role.SQUARES, Role.ACCUMULATOR, Role.PEAK)

_Code = Callable[[int], Format]
_SIGNED_8: _Code = partial(Logarithmic, 8, 3, True)
_UNSIGNED_8: _Code = partial(Logarithmic, 8, 3, False)
_LINEAR_8: _Code = partial(Linear, 8)


def _bf16(block: int) -> Format:
    return Float("bfloat16")


_CODES: dict[Role, dict[str, _Code]] = {
    Role.AVERAGE: {"8bit": _SIGNED_8, "4bit": partial(Linear4, 4)},
    Role.SLOW_AVERAGE: {"8bit": _LINEAR_8, "4bit": _LINEAR_8},
    Role.SQUARES: {"8bit": _UNSIGNED_8, "4bit": partial(Logarithmic4, 4, 0, False)},
    Role.ACCUMULATOR: {"8bit": _UNSIGNED_8, "4bit": _UNSIGNED_8},
    Role.PEAK: {"8bit": _bf16, "4bit": _bf16},
    Role.GRADIENT: {"8bit": _bf16, "4bit": _bf16},
}


def block_size(shape: Sequence[int], within_last_dimension: bool = False) -> int:
    """The block for a tensor of this global shape, or 0 if every block size would cross a row of dimension 0.

    Blocks within rows shard like the weights.
    """
    if len(shape) < 2:
        return 0
    width = shape[-1] if within_last_dimension else math.prod(shape[1:])
    return next((block for block in BLOCKS if width % block == 0), 0)


def precision(weight_dtype: str) -> str:
    """The dtype of the arithmetic, and of statistics that are smaller than the weight."""
    return "float64" if weight_dtype == "float64" else "float32"


def state_format(role: Role, requested: str, weight_dtype: str, block: int) -> Format:
    if role is Role.EXACT:
        return Float(precision(weight_dtype))
    if role is Role.WEIGHTS:
        narrow = weight_dtype == "bfloat16" and requested != "fp32"
        return Float(weight_dtype if narrow else precision(weight_dtype))
    if block and requested in _CODES[role]:
        return _CODES[role][requested](block)
    automatic = weight_dtype if weight_dtype == "bfloat16" else precision(weight_dtype)
    return Float({"fp32": "float32", "bf16": "bfloat16"}.get(requested, automatic))


def weight_format(dtype: str, rounding: str) -> Format:
    if rounding == "compensated" and is_16_bit(dtype):
        return Compensated(dtype)
    return Float(dtype, stochastic=rounding != "nearest")
