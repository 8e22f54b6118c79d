"""A kernel: the straight-line program that a back end runs at every position of a grid."""

import enum
from typing import Any, NamedTuple

from ravine._expressions.expr import Kind

BLOCK_OPERATIONS = ("block_max", "block_count")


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

    def entries(self, grid: "Grid") -> int:
        return {
            Access.EACH: -(-grid.size // (2 if self.dtype == "uint4" else self.span)),
            Access.ROW: grid.matrices * grid.rows,
            Access.COLUMN: grid.matrices * grid.columns,
            Access.TENSOR: 1,
        }[self.access]


class Instruction(NamedTuple):
    """`args` are earlier instructions' numbers.

    `value` is the number for "const", a scalar's index for "scalar", and an operand's index for
    "load", "store" and "sum". Stores and sums come last. A store to 16 bits gets a value that is
    already rounded. A sum's operand is zero beforehand.
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    value: Any = None


class Kernel(NamedTuple):
    operands: tuple[Operand, ...]
    scalars: tuple[Kind, ...]
    instructions: tuple[Instruction, ...]
    precision: str = "float32"
    gradient: int | None = None  # the operand that is often a view at an odd address, and only read

    @property
    def block(self) -> int:
        """The block size of quantized state, or 1. Only a grid of one row may end in part of a block."""
        return max(operand.span for operand in self.operands)

    def targets(self, op: str) -> list[int]:
        """The operands that "load", "store" or "sum" instructions name."""
        return [instruction.value for instruction in self.instructions if instruction.op == op]


class Grid(NamedTuple):
    """One tensor's positions. The "position" there is `first + row * row_stride + column`,
    with rows counted through all matrices."""

    matrices: int
    rows: int
    columns: int
    first: int = 0
    row_stride: int = 0

    @property
    def size(self) -> int:
        return self.matrices * self.rows * self.columns
