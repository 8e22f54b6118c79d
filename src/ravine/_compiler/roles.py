"""The table that picks a storage format from what a state is for and what the user asked for."""

import enum
import math
from collections.abc import Hashable, Sequence
from typing import Protocol

from ravine._compiler.codes import Linear, LinearOrPowers, Logarithmic, Powers
from ravine._compiler.expr import Expr, Stored
from ravine._compiler.floats import Compensated, Float, is_16_bit
from ravine._compiler.functions import from_bits, to_bits
from ravine._compiler.noise import Noise

STATE_FORMATS = ("auto", "fp32", "bf16", "8bit", "4bit")
WEIGHT_ROUNDINGS = ("stochastic", "nearest", "compensated")
BLOCKS = (32, 16)
# Smaller matrices keep float state. The second holds for shards and in distributed checkpoints.
SMALLEST_CODED_TENSOR, SMALLEST_CODED_BY_ROWS = 2048, 4096


class Format(Hashable, Protocol):
    def arrays(self, name: str) -> tuple[Stored, ...]: ...

    def decode(self, name: str) -> Expr: ...

    def encode(self, x: Expr, noise: Noise) -> tuple[Expr, ...]:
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


class Use(enum.Enum):
    """What a rule does with a state. That decides which of its rounding errors reach the weights."""

    PLAIN = enum.auto()
    OVER_ROOT = enum.auto()  # It is divided by the root of the rule's quantized second moment.
    DIVIDED = enum.auto()  # in any other way, so a small value must not be rounded up to a large one
    # A second moment's errors build up: it goes into another, or divides an average that keeps 8 bits.
    COMPOUNDED = enum.auto()
    IN_MATRIX = enum.auto()  # Orthogonalising it lifts the errors' directions with the small true ones.


def _quantized(role: Role, use: Use, wants_4_bits: bool, block: int) -> Format:
    match role, use, wants_4_bits:
        case Role.SQUARES, Use.PLAIN, True:
            return Powers(block)
        case Role.SQUARES | Role.ACCUMULATOR, _, _:
            return Logarithmic(False, block, is_sum=role is Role.ACCUMULATOR)
        case Role.SLOW_AVERAGE, Use.OVER_ROOT, _:
            return Linear("int8", block)
        case (Role.SLOW_AVERAGE, _, _) | (Role.AVERAGE, Use.IN_MATRIX, _):
            return Linear("uint8", block)
        case Role.AVERAGE, Use.OVER_ROOT, True:
            return Linear("int4", block)
        case Role.AVERAGE, Use.PLAIN, True:
            return LinearOrPowers("uint4", block)
        case Role.AVERAGE, _, _:
            return Logarithmic(True, block)
    return Float("bfloat16")


def codes_for(role: Role, block: int) -> set[Format]:
    """Every code that a state may be found in. They differ in their arrays' dtypes or shapes."""
    role = Role.SQUARES if role is Role.PEAK else role  # An option may have changed its role.
    formats = {_quantized(role, use, wants_4_bits, block) for use in Use for wants_4_bits in (False, True)}
    return {each for each in formats if not isinstance(each, Float)}


def is_relative(stored_as: Format) -> bool:
    """Whether it holds the state over the root of the second moment. That puts a block on the scale of its
    updates, so no rounding error is larger than a share of the block's largest step."""
    return isinstance(stored_as, Linear) and stored_as.dtype.startswith("int")


def root_of(squares: Expr) -> Expr:
    """Halving the bits gives the root within 6%, and never 0. It is linear between neighbouring codes,
    so a value that is divided by it comes back unbiased, however the second moment is rounded."""
    return from_bits((to_bits(squares) >> 1) + (127 << 22))


def stored_root(stored_as: Format, name: str) -> Expr:
    """`root_of` a stored second moment."""
    if isinstance(stored_as, Powers):  # without the product with a factor of 1
        return root_of(from_bits(stored_as.power(name)[0]))
    return root_of(stored_as.decode(name))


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


def state_format(role: Role, requested: str, weight_dtype: str, block: int, use: Use = Use.PLAIN) -> Format:
    if role is Role.EXACT:
        return Float(precision(weight_dtype))
    if role is Role.WEIGHTS:
        narrow = weight_dtype == "bfloat16" and requested != "fp32"
        return Float(weight_dtype if narrow else precision(weight_dtype))
    if block and requested in ("8bit", "4bit"):
        return _quantized(role, use, requested == "4bit", block)
    automatic = weight_dtype if weight_dtype == "bfloat16" else precision(weight_dtype)
    return Float({"fp32": "float32", "bf16": "bfloat16"}.get(requested, automatic))


def weight_format(dtype: str, rounding: str) -> Format:
    if rounding == "compensated" and is_16_bit(dtype):
        return Compensated(dtype)
    return Float(dtype, stochastic=rounding != "nearest")
