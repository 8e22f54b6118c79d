"""Cuts a grid into chunks, and finds their entries in tensors of any strides."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ravine._expressions.kernel import Access, Grid, Operand


class Chunk(NamedTuple):
    """Positions that follow one another in row-major order, as (matrices, rows, blocks, block)."""

    grid: Grid
    matrix: int
    row: int
    column: int
    shape: tuple[int, int, int, int]

    def window(self, operand: Operand) -> tuple[int, tuple[int, ...]]:
        """Where the chunk's entries start in the flattened operand, and their shape."""
        matrices, rows, blocks, block = self.shape
        row = self.matrix * self.grid.rows + self.row
        if operand.access is Access.EACH:
            span = 2 if operand.dtype == "uint4" else operand.span
            return (row * self.grid.columns + self.column) // span, (matrices, rows, blocks, block // span)
        if operand.access is Access.ROW:
            return row, (matrices, rows, 1, 1)
        if operand.access is Access.COLUMN:
            return self.matrix * self.grid.columns + self.column, (matrices, 1, blocks, block)
        return 0, (1, 1, 1, 1)

    def positions(self, device: torch.device) -> Tensor:
        matrices, rows, blocks, block = self.shape
        stride = self.grid.row_stride
        first = self.grid.first + (self.matrix * self.grid.rows + self.row) * stride + self.column
        starts = (torch.arange(matrices * rows, device=device) * stride + first).int()
        columns = torch.arange(blocks * block, dtype=torch.int32, device=device)
        return (starts[:, None] + columns).view(self.shape)


def chunks(grid: Grid, block: int, limit: int) -> Iterator[Chunk]:
    if not grid.size:
        return
    width = min(grid.columns, limit)
    height = min(grid.rows, limit // width)
    depth = limit // (width * height) if height == grid.rows else 1
    for matrix in range(0, grid.matrices, depth):
        for row in range(0, grid.rows, height):
            for column in range(0, grid.columns, width):
                columns = min(width, grid.columns - column)
                inner = (columns // block, block) if block > 1 else (1, columns)
                outer = (min(depth, grid.matrices - matrix), min(height, grid.rows - row))
                yield Chunk(grid, matrix, row, column, outer + inner)


def read(tensor: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """Entries from `start` on in row-major order: a view, or a copy if the strides are odd."""
    count = math.prod(shape)
    if not tensor.is_contiguous():
        length = tensor[0].numel()
        tensor, start = tensor[start // length : -(-(start + count) // length)].contiguous(), start % length
    return tensor.view(-1)[start : start + count].view(shape)


def write(tensor: Tensor, start: int, shape: tuple[int, ...], value: Tensor) -> None:
    if tensor.is_contiguous():
        read(tensor, start, shape).copy_(value)
        return
    length = tensor[0].numel()
    rows = tensor[start // length : -(-(start + math.prod(shape)) // length)]
    patched = rows.contiguous()
    write(patched, start % length, shape, value)
    rows.copy_(patched)
