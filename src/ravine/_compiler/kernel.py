"""A kernel: the straight-line program that a back end runs at every position of a grid."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from ravine._compiler.expr import Kind, is_4_bit

BLOCK_OPERATIONS = ("block_max", "block_count")


class Level(enum.IntEnum):
    """How often a value changes along a row."""

    ROW = 0
    BLOCK = 1
    ELEMENT = 2


class Access(enum.Enum):
    """Which entry of an array belongs to the position (matrix, row, column)."""

    EACH = enum.auto()
    ROW = enum.auto()  # one entry for each row of each matrix
    COLUMN = enum.auto()  # one entry for each column of each matrix
    TENSOR = enum.auto()  # a single entry


class Operand(NamedTuple):
    dtype: str
    access: Access
    span: int = 1  # the block size, for an array that holds one scale a block
    planes: int = 1  # entries for each position

    @property
    def per_entry(self) -> int:
        """The positions that share an element of the tensor."""
        return 2 if is_4_bit(self.dtype) else self.span

    @property
    def is_full_size(self) -> bool:
        return self.access is Access.EACH and self.span == 1

    def entries(self, grid: "Grid") -> int:
        return {
            Access.EACH: -(-grid.size // self.per_entry) * self.planes,
            Access.ROW: grid.matrices * grid.rows,
            Access.COLUMN: grid.matrices * grid.columns,
            Access.TENSOR: 1,
        }[self.access]


class Instruction(NamedTuple):
    """`args` are earlier instructions' numbers.

    `value` is the number for "const", a scalar's index for "scalar", and an operand's index for
    "load", "store" and "sum". Stores and sums come last. A store to 16 bits gets a value that is
    already rounded, and a short that is stored has the code's bits and no others, unless its block's scale
    is NaN. A store has an argument for each plane. A sum's operand is zero beforehand.
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    value: Any = None
    plane: int = 0  # of a load

    def renumbered(self, numbers: Sequence[int] | dict[int, int]) -> "Instruction":
        return self._replace(args=tuple(numbers[arg] for arg in self.args))


class Kernel(NamedTuple):
    operands: tuple[Operand, ...]
    scalars: tuple[Kind, ...]
    instructions: tuple[Instruction, ...]
    precision: str = "float32"
    gradient: int | None = None  # the operand that is often a view at an odd address, and only read
    weight: int | None = None  # It and the gradient may be stored transposed.

    @property
    def block(self) -> int:
        """The block size of quantized state, or 1. Only a grid of one row may end in part of a block."""
        starts = (step.value for step in self.instructions if step.op == "block_start")
        return max(1, *starts, *(operand.span for operand in self.operands))

    @property
    def has_rows(self) -> bool:
        return any(operand.access in (Access.ROW, Access.COLUMN) for operand in self.operands)

    @property
    def is_low_precision(self) -> bool:
        """Whether 16 bits or fewer limit its results, so that fp32's last bits are of no account."""
        return any(operand.dtype not in ("float32", "float64") for operand in self.operands)

    def level_of(self, step: Instruction, earlier: Sequence[Level]) -> Level:
        if step.op in ("load", "store"):
            operand = self.operands[step.value]
            if step.op == "load" and operand.access in (Access.ROW, Access.TENSOR):
                return Level.ROW
            return Level.BLOCK if operand.span > 1 else Level.ELEMENT
        if step.op in ("block_start", *BLOCK_OPERATIONS):
            return Level.BLOCK
        if step.op in ("position", "index_in_block", "sum"):
            return Level.ELEMENT
        return max((earlier[arg] for arg in step.args), default=Level.ROW)

    def targets(self, op: str) -> list[int]:
        """The operands that "load", "store" or "sum" instructions name."""
        return [instruction.value for instruction in self.instructions if instruction.op == op]


class Grid(NamedTuple):
    """One tensor's positions. The "position" there is `first + row * row_stride + column`,
    with rows counted through all matrices.

    With `channels` and `taps`, the weight and gradient are stored transposed, as in `channels_last`: what is
    (n, channels, taps) in the grid's order lies in memory as (n, taps, channels).
    """

    matrices: int
    rows: int
    columns: int
    first: int = 0
    row_stride: int = 0
    channels: int = 1
    taps: int = 1

    @property
    def size(self) -> int:
        return self.matrices * self.rows * self.columns
