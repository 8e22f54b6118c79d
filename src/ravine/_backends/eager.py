"""Runs a kernel as torch operations, a chunk at a time: any device, any strides, fp64 too."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends.interface import Array, Launch, Scalars
from ravine._expressions.kernel import Access, Grid, Instruction, Kernel, Operand

# A CPU chunk stays in cache from one operation to the next; elsewhere launches cost more than memory.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22


def _shift_zeros_in(x: Tensor, amount: Tensor) -> Tensor:
    return (x >> amount).bitwise_and_((1 << 32 - int(amount)) - 1)


def _sqrt(x: Tensor) -> Tensor:
    """torch's CPU root may be off in the last bit, which would tell this back end from the others."""
    return torch.from_numpy(np.sqrt(x.numpy())) if x.is_cpu and type(x) is Tensor else x.sqrt()


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "mod": torch.remainder,
    "abs": torch.abs,
    "sqrt": _sqrt,
    "sign": torch.sign,
    "max": torch.maximum,
    "min": torch.minimum,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "where": torch.where,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": _shift_zeros_in,
    "to_bits": lambda x: x.float().view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "to_int": lambda x: x.int(),
    "to_float": lambda x: x.float(),
    "block_max": lambda x: x.amax(-1, keepdim=True),
}
_SUMMED_DIMS = {Access.TENSOR: (0, 1, 2, 3), Access.ROW: (2, 3), Access.COLUMN: (1,)}


class _Chunk(NamedTuple):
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


def _chunks(grid: Grid, block: int, limit: int) -> Iterator[_Chunk]:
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
                yield _Chunk(grid, matrix, row, column, outer + inner)


def _read(tensor: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
    """Entries from `start` on in row-major order: a view, or a copy if the strides are odd."""
    count = math.prod(shape)
    if not tensor.is_contiguous():
        length = tensor[0].numel()
        tensor, start = tensor[start // length : -(-(start + count) // length)].contiguous(), start % length
    return tensor.view(-1)[start : start + count].view(shape)


def _write(tensor: Tensor, start: int, shape: tuple[int, ...], value: Tensor) -> None:
    if tensor.is_contiguous():
        _read(tensor, start, shape).copy_(value)
        return
    length = tensor[0].numel()
    rows = tensor[start // length : -(-(start + math.prod(shape)) // length)]
    patched = rows.contiguous()
    _write(patched, start % length, shape, value)
    rows.copy_(patched)


class _EagerLaunch:
    def __init__(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> None:
        self._kernel, self._grids, self._device = kernel, grids, device
        self._dtypes = {"float": getattr(torch, kernel.precision), "int": torch.int32}
        # Constants and scalars are 0-dim CPU tensors, which every device takes without a copy.
        self._constants = {
            number: torch.tensor(step.value, dtype=self._dtypes[step.kind], device="cpu")
            for number, step in enumerate(kernel.instructions)
            if step.op == "const"
        }
        last_use = {arg: number for number, step in enumerate(kernel.instructions) for arg in step.args}
        self._steps = [
            (number, step, {arg for arg in step.args if last_use[arg] == number})
            for number, step in enumerate(kernel.instructions)
            if step.op not in ("const", "scalar")
        ]
        self._scalars = [(n, step) for n, step in enumerate(kernel.instructions) if step.op == "scalar"]

    def __call__(self, arrays: Sequence[Array], scalars: Scalars) -> None:
        limit = _CPU_CHUNK if self._device.type == "cpu" else _DEVICE_CHUNK
        columns = {
            number: torch.from_numpy(
                scalars[step.value].astype(np.int64 if step.kind == "int" else np.float64)
            ).to(self._dtypes[step.kind])
            for number, step in self._scalars
        }
        block = self._kernel.block
        for member, grid in self._grids.items():
            known = self._constants | {number: column[member] for number, column in columns.items()}
            tensors = [array.tensor(member) for array in arrays]
            for chunk in _chunks(grid, block, limit):
                values = dict(known)
                for number, step, spent in self._steps:
                    args = [values[arg] for arg in step.args]
                    if step.op in _OPERATIONS:
                        values[number] = _OPERATIONS[step.op](*args)
                    elif step.op == "position":
                        values[number] = chunk.positions(self._device)
                    elif step.op == "load":
                        values[number] = self._load(step, tensors[step.value], chunk)
                    else:
                        self._put(step, tensors[step.value], chunk, *args)
                    for arg in spent:
                        del values[arg]

    def _load(self, step: Instruction, tensor: Tensor, chunk: _Chunk) -> Tensor:
        operand = self._kernel.operands[step.value]
        value = _read(tensor, *chunk.window(operand))
        if operand.dtype == "uint4":
            value = torch.stack([value & 15, value >> 4], -1).flatten(-2)
        return value.to(self._dtypes[step.kind])

    def _put(self, step: Instruction, tensor: Tensor, chunk: _Chunk, value: Tensor) -> None:
        operand = self._kernel.operands[step.value]
        if step.op == "sum":
            summed = value.expand(chunk.shape).sum(_SUMMED_DIMS[operand.access], keepdim=True)
            _read(tensor, *chunk.window(operand)).add_(summed)
            return
        if operand.dtype == "uint4":
            value = value[..., ::2] | value[..., 1::2] << 4
        _write(tensor, *chunk.window(operand), value)


class EagerBackend:
    name = "eager"

    def bind(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> Launch:
        return _EagerLaunch(kernel, grids, device)


EAGER = EagerBackend()
