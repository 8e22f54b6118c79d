"""What the compiled back ends share: one launch for all tensors, driven by tables of pointers."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ravine._backends.interface import Array, Integers, Launch, Scalars, Slab
from ravine._backends.tiles import Tiling, cut
from ravine._expressions.kernel import Access, Grid, Instruction, Kernel, Operand


class Field(enum.IntEnum):
    """The columns of the tensor table. One pointer for each operand follows them."""

    COLUMNS = 0
    FIRST_POSITION = 1
    ROW_STRIDE = 2


# Takes the tensor table, and a row of scalars for each tensor as their 32-bit patterns.
Run = Callable[[Integers, NDArray[np.int32]], None]


class TableBackend(abc.ABC):
    name: str
    tile_size: int
    # Whether a tile writes each of its partial sums once, for rows too. If not, it adds to zeros,
    # and for a row straight to the result.
    writes_partials: ClassVar[bool] = False

    @abc.abstractmethod
    def prepare(self, kernel: Kernel, tiles: Integers, device: torch.device) -> Run:
        """Compiles the kernel for a table of at least one tile.

        A sum goes to entry Tile.NUMBER of its operand (Access.TENSOR), to row Tile.BAND (COLUMN),
        or to the entries from Tile.ROW_SUMS on (ROW).
        """

    def widest_tile(self, kernel: Kernel) -> int | None:
        """In columns, or None for whole rows."""
        return None if Access.ROW in _sums(kernel).values() else self.tile_size

    def bind(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> Launch:
        return _TableLaunch(self, kernel, grids, device)


def _sums(kernel: Kernel) -> dict[int, Access]:
    return {index: kernel.operands[index].access for index in kernel.targets("sum")}


def _tensor_table(kernel: Kernel, grids: Sequence[Grid]) -> Integers:
    table = np.zeros((len(grids), len(Field) + len(kernel.operands)), np.int64)
    table[:, : len(Field)] = [(grid.columns, grid.first, grid.row_stride) for grid in grids]
    return table


def _partial_grids(access: Access, grids: Sequence[Grid], tiling: Tiling) -> list[Grid]:
    """Each tensor's partial sums: one row to be added up, or else a column for each result."""
    cuts = zip(grids, tiling.bands.tolist(), tiling.strips.tolist(), strict=True)
    if access is Access.TENSOR:
        return [Grid(1, 1, grid.matrices * bands * strips) for grid, bands, strips in cuts]
    if access is Access.ROW:
        return [Grid(1, strips, grid.matrices * grid.rows) for grid, _, strips in cuts]
    return [Grid(grid.matrices, bands, grid.columns) for grid, bands, _ in cuts]


class _Adder:
    """Holds some operands' partial sums, and adds them all up in one launch."""

    def __init__(
        self, backend: TableBackend, keep: Access, partials: Mapping[int, list[Grid]], device: torch.device
    ) -> None:
        kernel = Kernel(
            (Operand("float32", Access.EACH), Operand("float32", keep)),
            (),
            (Instruction("load", "float", (), 0), Instruction("sum", "float", (0,), 1)),
        )
        grids = [grid for own in partials.values() for grid in own]
        widest = None if keep is Access.TENSOR else backend.widest_tile(kernel)
        tiles = cut(grids, backend.tile_size, widest, {keep}, whole_columns=True).tiles
        self._run = backend.prepare(kernel, tiles, device)
        # Padded, so that each tensor's share starts on a 16-byte boundary.
        self.slab = Slab([-(-grid.size // 4) * 4 for grid in grids], torch.float32, device)
        self.pointers = dict(zip(partials, self.slab.pointers.reshape(len(partials), -1), strict=True))
        self._table = _tensor_table(kernel, grids)
        self._table[:, -2] = self.slab.pointers
        self._no_scalars = np.zeros((len(grids), 0), np.int32)

    def __call__(self, results: Sequence[Integers]) -> None:
        self._table[:, -1] = np.concatenate([results[operand] for operand in self.pointers])
        self._run(self._table, self._no_scalars)


class _TableLaunch:
    def __init__(
        self, backend: TableBackend, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device
    ) -> None:
        self._members, own_grids = np.array(list(grids), np.int64), list(grids.values())
        self._integer_scalars = [index for index, kind in enumerate(kernel.scalars) if kind == "int"]
        sums = _sums(kernel)
        tiling = cut(own_grids, backend.tile_size, backend.widest_tile(kernel), set(sums.values()))
        self._run = backend.prepare(kernel, tiling.tiles, device) if len(tiling.tiles) else None
        self._table = _tensor_table(kernel, own_grids)

        partials: dict[Access, dict[int, list[Grid]]] = {}
        for operand, access in sums.items():
            if self._run and (access is not Access.ROW or backend.writes_partials):
                keep = Access.TENSOR if access is Access.TENSOR else Access.COLUMN
                partials.setdefault(keep, {})[operand] = _partial_grids(access, own_grids, tiling)
        self._adders = [_Adder(backend, keep, own, device) for keep, own in partials.items()]
        self._partials = {operand: own for adder in self._adders for operand, own in adder.pointers.items()}
        self._zeroed = [] if backend.writes_partials else [adder.slab.buffer for adder in self._adders]

    def __call__(self, arrays: Sequence[Array], scalars: Scalars) -> None:
        if self._run is None:
            return
        pointers = [array.pointers[self._members] for array in arrays]
        for operand, own in enumerate(pointers):
            self._table[:, len(Field) + operand] = self._partials.get(operand, own)
        for buffer in self._zeroed:
            buffer.zero_()
        self._run(self._table, self._as_bits(scalars))
        for add in self._adders:
            add(pointers)

    def _as_bits(self, scalars: Scalars) -> NDArray[np.int32]:
        rows = scalars.T[self._members]
        with np.errstate(over="ignore"):
            bits = rows.astype(np.float32, order="C").view(np.int32)
        for index in self._integer_scalars:
            bits[:, index] = rows[:, index].astype(np.int64)
        return bits
