"""Cuts large tensors into chunks and packs small ones together, so that each operation has enough to do.

A chunk's values have the shape (tensors, matrices, rows, blocks, block), or 1 in place of some of those.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine import _torch
from ravine._backends.devices import Uploads
from ravine._backends.interface import Array
from ravine._compiler.kernel import Access, Grid, Kernel, Operand

_SHORTEST_PADDED = 64  # a multiple of every block size


class Limits(NamedTuple):
    chunk: int  # positions
    packed: int  # the largest tensor that is worth copying into a pack


def _entries(shape: tuple[int, ...], operand: Operand) -> tuple[int, ...]:
    tensors, matrices, rows, blocks, block = shape
    if operand.access is Access.EACH:
        return tensors, matrices, rows, blocks, -(-block // operand.per_entry) * operand.planes
    if operand.access is Access.ROW:
        return tensors, matrices, rows, 1, 1
    if operand.access is Access.COLUMN:
        return tensors, matrices, 1, blocks, block
    return tensors, 1, 1, 1, 1


def _in_blocks(columns: int, block: int) -> tuple[int, int]:
    return (columns // block, block) if 1 < block <= columns else (1, columns)


def _positions(first: int, stride: int, shape: tuple[int, ...], device: torch.device, every: int) -> Tensor:
    _, matrices, rows, blocks, block = shape
    starts = (torch.arange(matrices * rows, device=device) * stride + first).int()
    columns = torch.arange(0, blocks * block, every, dtype=torch.int32, device=device)
    return (starts[:, None] + columns).view(1, matrices, rows, blocks, -1)


def _entries_from(tensor: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    if type(tensor) not in (Tensor, torch.nn.Parameter):  # Few subclasses know `as_strided`.
        return tensor.view(-1)[start : start + math.prod(shape)].view(shape)
    _, matrices, rows, blocks, block = shape
    strides = matrices * rows * blocks * block, rows * blocks * block, blocks * block, block, 1
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start)


class _Part(NamedTuple):
    """Positions of one tensor that follow one another in row-major order."""

    members: tuple[int]
    shape: tuple[int, ...]
    grid: Grid
    matrix: int
    row: int  # counted through all matrices
    column: int
    device: torch.device

    def _window(self, array: Array, operand: Operand) -> tuple[Tensor, int, tuple[int, ...]]:
        """The rows of dimension 0 that hold the entries, where in them those start, and their shape."""
        (tensor,), shape, start = array.select(self.members), _entries(self.shape, operand), 0
        if operand.access is Access.EACH:
            start = (self.row * self.grid.columns + self.column) // operand.per_entry * operand.planes
        elif operand.access is Access.ROW:
            start = self.row
        elif operand.access is Access.COLUMN:
            start = self.matrix * self.grid.columns + self.column
        if tensor.is_contiguous():
            return tensor, start, shape
        length = tensor[0].numel()
        return tensor[start // length : -(-(start + math.prod(shape)) // length)], start % length, shape

    def read(self, array: Array, operand: Operand) -> Tensor:
        """The operand's entries: a view of them, or a copy."""
        rows, start, shape = self._window(array, operand)
        return _entries_from(rows.contiguous(), start, shape)

    def reads_views(self, array: Array) -> bool:
        return array.select(self.members)[0].is_contiguous()

    def write(self, array: Array, operand: Operand, value: Tensor) -> None:
        rows, start, shape = self._window(array, operand)
        patched = rows.contiguous()
        _entries_from(patched, start, shape).copy_(value)
        if patched is not rows:
            rows.copy_(patched)

    def positions(self, every: int = 1) -> Tensor:
        """Of each element, or with `every` a block's size, of its first."""
        first = self.grid.first + self.row * self.grid.row_stride + self.column
        return _positions(first, self.grid.row_stride, self.shape, self.device, every)

    def without_padding(self, terms: Tensor) -> Tensor:
        return terms


class _Pack(NamedTuple):
    """Whole tensors, copied into the rows of one temporary. They may be shorter than those rows."""

    members: Sequence[int]
    shape: tuple[int, ...]
    grids: Sequence[Grid]
    upload: Uploads

    def _padding(self) -> list[int]:
        size = math.prod(self.shape[1:])
        return [size - grid.size for grid in self.grids]

    def _pieces(self, tensors: list[Tensor], operand: Operand) -> list[Tensor]:
        """The tensors, each followed by its padding if any of them needs some."""
        if operand.access is not Access.EACH or not any(padding := self._padding()):
            return tensors
        zeros = torch.zeros(max(padding) * operand.planes, dtype=tensors[0].dtype, device=self.upload.device)
        pads = {length: zeros[: length // operand.per_entry * operand.planes] for length in set(padding)}
        return [piece for pair in zip(tensors, map(pads.__getitem__, padding), strict=True) for piece in pair]

    def read(self, array: Array, operand: Operand) -> Tensor:
        joined: Tensor = _torch.flatten(pieces := self._pieces(array.select(self.members), operand))
        # Of a single piece torch gives a view.
        return (joined.clone() if len(pieces) == 1 else joined).view(_entries(self.shape, operand))

    def reads_views(self, array: Array) -> bool:
        return False

    def write(self, array: Array, operand: Operand, value: Tensor) -> None:
        tensors = array.select(self.members)
        pieces = self._pieces(tensors, operand)
        joined = value.to(tensors[0].dtype).expand(_entries(self.shape, operand)).reshape(-1)
        parts = _torch.unflatten(joined, pieces)
        _torch.foreach_copy(tensors, parts[:: len(pieces) // len(tensors)])

    def _for_each(self, name: str, numbers: list[int]) -> Tensor:
        return self.upload((name, self.members[0]), np.array(numbers).astype(np.int32)).view(-1, 1, 1, 1, 1)

    def positions(self, every: int = 1) -> Tensor:
        within = _positions(0, self.grids[0].row_stride, self.shape, self.upload.device, every)
        if any(firsts := [grid.first for grid in self.grids]):
            return within + self._for_each("first", firsts)
        return within.expand(*self.shape[:-1], -1)

    def without_padding(self, terms: Tensor) -> Tensor:
        """Zero where a position belongs to no tensor."""
        if not any(self._padding()):
            return terms
        sizes = self._for_each("size", [grid.size for grid in self.grids])
        return terms.masked_fill(_positions(0, 0, self.shape, self.upload.device, every=1) >= sizes, 0)


Chunk = _Part | _Pack


def _parts(member: int, grid: Grid, block: int, limit: int, device: torch.device) -> Iterator[_Part]:
    width = min(grid.columns, limit)
    height = min(grid.rows, limit // width)
    depth = limit // (width * height) if height == grid.rows else 1
    edges = sorted({*range(0, grid.columns, width), grid.columns // block * block, grid.columns})
    for matrix in range(0, grid.matrices, depth):
        for row in range(0, grid.rows, height):
            for column, end in itertools.pairwise(edges):
                outer = 1, min(depth, grid.matrices - matrix), min(height, grid.rows - row)
                shape = outer + _in_blocks(end - column, block)
                yield _Part((member,), shape, grid, matrix, matrix * grid.rows + row, column, device)


def _padded(length: int) -> int:
    """The next power of two, or three quarters of it. Packs of other tensors then leave its sums alone."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST_PADDED)
    return power * 3 // 4 if power > _SHORTEST_PADDED and length <= power * 3 // 4 else power


class Cutter:
    def __init__(self, kernel: Kernel, grids: Sequence[Grid], limits: Limits, upload: Uploads) -> None:
        self._block, self._grids, self._limits, self._upload = kernel.block, grids, limits, upload
        is_flat = {operand.access for operand in kernel.operands} - {Access.TENSOR} == {Access.EACH}
        # Small tensors that have the same slot can share a pack.
        self._slots = [
            Grid(1, 1, _padded(grid.size))
            if is_flat and grid.size == grid.columns
            else grid._replace(first=0, channels=1, taps=1)
            for grid in grids
        ]

    def chunks(self, members: Iterable[int]) -> Iterator[Chunk]:
        packs: dict[Grid, list[int]] = defaultdict(list)
        for member in members:
            grid = self._grids[member]
            if grid.size > self._limits.packed:
                yield from _parts(member, grid, self._block, self._limits.chunk, self._upload.device)
            elif grid.size:
                packs[self._slots[member]].append(member)
        for slot, alike in packs.items():
            count = max(self._limits.chunk // slot.size, 1)
            for start in range(0, len(alike), count):
                packed = alike[start : start + count]
                shape = (len(packed), slot.matrices, slot.rows, *_in_blocks(slot.columns, self._block))
                yield _Pack(packed, shape, [self._grids[member] for member in packed], self._upload)
