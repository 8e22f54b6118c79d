"""Cuts grids into tiles, the units of work of the compiled back ends.

The cut depends on the shapes alone, and each tile writes its own partial sums, so that results do
not depend on which thread ran what.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ravine._backends.interface import Integers
from ravine._compiler.kernel import Access, Grid

# Column sums take one partial row a tile: 1/128 of the weights' size.
_ROWS_PER_PARTIAL = 128
# A shorter row takes as long as one of this length.
SHORTEST_ROW = 16


class Tile(enum.IntEnum):
    """The columns of the tile table. A tile lies within one matrix."""

    TENSOR = 0
    MATRIX = 1
    FIRST_ROW = 2  # counted through all matrices
    ROWS = 3
    FIRST_COLUMN = 4
    COLUMNS = 5
    BAND = 6  # which row of its tensor's partial column sums the tile adds to
    NUMBER = 7  # which of its tensor's partial sums the tile adds to
    ROW_SUMS = 8  # where the tile's rows start among its tensor's partial row sums


class Tiling(NamedTuple):
    tiles: Integers
    bands: Integers  # tiles down each matrix of each tensor
    strips: Integers  # tiles across


def cut(
    grids: Sequence[Grid], size: int, widest: int | None, sums: set[Access], whole_columns: bool = False
) -> Tiling:
    """Tiles of about `size` positions. `widest` is a multiple of every block size, or None for whole rows."""
    matrices, rows, columns = np.array([grid[:3] for grid in grids], np.int64).reshape(-1, 3).T
    width = np.maximum(columns if widest is None else np.minimum(columns, widest), 1)
    least_rows = _ROWS_PER_PARTIAL if Access.COLUMN in sums else 1
    height = np.maximum(size // np.maximum(width, SHORTEST_ROW), least_rows)
    if whole_columns:
        height = np.maximum(rows, 1)
    across, down = -(-columns // width), -(-rows // height)
    counts = matrices * down * across

    tensor = np.repeat(np.arange(len(grids)), counts)
    number = np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor]
    band, strip = np.divmod(number, across[tensor])
    matrix, row = np.divmod(band, down[tensor])
    row, column = row * height[tensor], strip * width[tensor]
    fields = {
        Tile.TENSOR: tensor,
        Tile.MATRIX: matrix,
        Tile.FIRST_ROW: matrix * rows[tensor] + row,
        Tile.ROWS: np.minimum(height[tensor], rows[tensor] - row),
        Tile.FIRST_COLUMN: column,
        Tile.COLUMNS: np.minimum(width[tensor], columns[tensor] - column),
        Tile.BAND: band,
        Tile.NUMBER: number,
        Tile.ROW_SUMS: (strip * matrices[tensor] + matrix) * rows[tensor] + row,
    }
    return Tiling(np.stack([fields[field] for field in Tile], axis=1), down, across)
