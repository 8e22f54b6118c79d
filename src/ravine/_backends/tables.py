"""What the compiled back ends share: one launch for all tensors, driven by tables of pointers."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ravine._backends.interface import Active, Array, Integers, Launch, RowLaunch, Rows, Scalar, Slab, Tensors
from ravine._backends.tiles import Tile, Tiling, cut
from ravine._compiler.kernel import Access, Grid, Instruction, Kernel, Operand

_NUMBERS = frozenset((float, np.float64))
_ALONE = Active.of([0])


class Field(enum.IntEnum):
    """The columns of the tensor table. One pointer for each operand follows them."""

    IS_ACTIVE = 0
    COLUMNS = 1
    FIRST_POSITION = 2
    ROW_STRIDE = 3
    CHANNELS = 4
    TAPS = 5


_FIELDS = len(Field)  # An enum's length is Python code.


class Tables:
    """A kernel's tiles, and a row of fields and one of scalars for each tensor. None of them ever moves."""

    def __init__(self, kernel: Kernel, grids: Sequence[Grid], tiles: Integers) -> None:
        self.tiles = tiles
        self.first_tiles: list[int] = np.searchsorted(tiles[:, Tile.TENSOR], range(len(grids) + 1)).tolist()
        self.tensors = np.zeros((len(grids), len(Field) + len(kernel.operands)), np.int64)
        self.tensors[:, : len(Field)] = [(1, *grid[2:]) for grid in grids]
        self.scalars = np.zeros((len(grids), max(len(kernel.scalars), 1)), np.int32)  # as bit patterns
        self.scalar_columns = [
            self.scalars.view(np.float32 if kind == "float" else np.uint32)[:, index]
            for index, kind in enumerate(kernel.scalars)
        ]
        self._floats = self.scalars.view(np.float32)[:, : len(kernel.scalars)]
        self._has_only_floats = "int" not in kernel.scalars
        self._sources: list[Integers | None] = [None] * len(kernel.operands)
        self._is_masked = False
        self.listed: tuple[int, int] | None = None  # for an indexed launch: its indices' address and count

    def point(self, operand: int, pointers: Integers) -> None:
        if pointers is not self._sources[operand]:
            self.tensors[:, _FIELDS + operand] = self._sources[operand] = pointers

    def fill(self, first: int, end: int, scalars: Sequence[Scalar]) -> dict[int, Tensor]:
        """Gives those that are tensors, for the back end to fill in."""
        if self._has_only_floats and _NUMBERS.issuperset(map(type, scalars)):
            self._floats[first:end] = scalars
            return {}
        tensors = {}
        for index, value in enumerate(scalars):
            if isinstance(value, Tensor):
                tensors[index] = value
            else:
                self.scalar_columns[index][first:end] = value
        return tensors

    def activate(self, active: Active) -> None:
        if self._is_masked:
            self.tensors[:, Field.IS_ACTIVE] = 1
        if active.mask is not None:
            self.tensors[active.first : active.end, Field.IS_ACTIVE] = active.mask
        self._is_masked = active.mask is not None


# Runs the tiles of the tensors from a first to an end. It also takes the scalars that lie on the device.
Run = Callable[[int, int, Mapping[int, Tensor]], None]


class TableBackend(abc.ABC):
    name: str
    tile_size: int
    # Whether a tile writes each of its partial sums once, for rows too. If not, it adds to zeros,
    # and for a row straight to the result.
    writes_partials: ClassVar[bool] = False

    @abc.abstractmethod
    def prepare(self, kernel: Kernel, tables: Tables, device: torch.device) -> Run:
        """Compiles the kernel for tables with at least one tile.

        A sum goes to entry Tile.NUMBER of its operand (Access.TENSOR), to row Tile.BAND (COLUMN),
        or to the entries from Tile.ROW_SUMS on (ROW).
        """

    def widest_tile(self, kernel: Kernel) -> int | None:
        """In columns, or None for whole rows."""
        return None if Access.ROW in _sums(kernel).values() else self.tile_size

    def bind(self, kernel: Kernel, grids: Sequence[Grid], device: torch.device) -> Launch:
        return _TableLaunch(self, kernel, grids, device)

    def bind_rows(self, kernel: Kernel, table: Grid, device: torch.device) -> RowLaunch:
        """Only for a back end whose `prepare` follows `Tables.listed`."""
        return _TableLaunch(self, kernel, [table], device, is_indexed=True).on_rows


def _sums(kernel: Kernel) -> dict[int, Access]:
    return {index: kernel.operands[index].access for index in kernel.targets("sum")}


def _partial_grids(access: Access, grids: Sequence[Grid], tiling: Tiling) -> list[Grid]:
    """Each tensor's partial sums: one row to be added up, or else a column for each result."""
    cuts = zip(grids, tiling.bands.tolist(), tiling.strips.tolist(), strict=True)
    if access is Access.TENSOR:
        return [Grid(1, 1, grid.matrices * bands * strips) for grid, bands, strips in cuts]
    if access is Access.ROW:
        return [Grid(1, strips, grid.matrices * grid.rows) for grid, _, strips in cuts]
    return [Grid(grid.matrices, bands, grid.columns) for grid, bands, _ in cuts]


class _Adder:
    """Holds the partial sums of operands that have the same access, and adds them all up in one launch."""

    def __init__(
        self,
        backend: TableBackend,
        keep: Access,
        operands: list[int],
        grids: list[Grid],
        device: torch.device,
    ) -> None:
        count = len(operands)
        arrays = (Operand("float32", Access.EACH),) * count + (Operand("float32", keep),) * count
        loads = [Instruction("load", "float", (), index) for index in range(count)]
        sums = [Instruction("sum", "float", (index,), count + index) for index in range(count)]
        kernel = Kernel(arrays, (), (*loads, *sums))
        widest = None if keep is Access.TENSOR else backend.widest_tile(kernel)
        tiles = cut(grids, backend.tile_size, widest, {keep}, whole_columns=True).tiles
        self._tables = Tables(kernel, grids, tiles)
        self._run = backend.prepare(kernel, self._tables, device)
        # Padded, so that each tensor's share starts on a 16-byte boundary.
        self.slab = Slab([-(-grid.size // 4) * 4 for grid in grids] * count, torch.float32, device)
        self.pointers = dict(zip(operands, self.slab.pointers.reshape(count, -1), strict=True))
        for index, pointers in enumerate(self.pointers.values()):
            self._tables.point(index, pointers)

    def __call__(self, arrays: Sequence[Array], active: Active) -> None:
        for index, operand in enumerate(self.pointers, len(self.pointers)):
            self._tables.point(index, arrays[operand].pointers)
        self._tables.activate(active)
        self._run(active.first, active.end, {})


class _TableLaunch:
    def __init__(
        self,
        backend: TableBackend,
        kernel: Kernel,
        grids: Sequence[Grid],
        device: torch.device,
        is_indexed: bool = False,
    ) -> None:
        sums = _sums(kernel)
        tiling = cut(grids, backend.tile_size, backend.widest_tile(kernel), set(sums.values()))
        self._tables = Tables(kernel, grids, tiling.tiles)
        self._tables.listed = (0, 0) if is_indexed else None
        self._run = backend.prepare(kernel, self._tables, device) if len(tiling.tiles) else None
        self._adders = []
        for access in dict.fromkeys(sums.values()):
            if self._run and (access is not Access.ROW or backend.writes_partials):
                keep = Access.TENSOR if access is Access.TENSOR else Access.COLUMN
                summed = [operand for operand in sums if sums[operand] is access]
                shares = _partial_grids(access, grids, tiling)
                self._adders.append(_Adder(backend, keep, summed, shares, device))
        partials = {operand: at for adder in self._adders for operand, at in adder.pointers.items()}
        for operand, pointers in partials.items():
            self._tables.point(operand, pointers)
        self._direct = [operand for operand in range(len(kernel.operands)) if operand not in partials]
        self._zeroed = [] if backend.writes_partials else [adder.slab.buffer for adder in self._adders]

    def __call__(self, arrays: Sequence[Array], scalars: Sequence[Scalar], active: Active) -> None:
        tables, (_, first, end, _) = self._tables, active
        if self._run is None or tables.first_tiles[first] == tables.first_tiles[end]:
            return
        for operand in self._direct:
            tables.point(operand, arrays[operand].pointers)
        tables.activate(active)
        self._launch(arrays, scalars, active)

    def _launch(self, arrays: Sequence[Array], scalars: Sequence[Scalar], active: Active) -> None:
        assert self._run
        on_device = self._tables.fill(active.first, active.end, scalars)
        for buffer in self._zeroed:
            buffer.zero_()
        self._run(active.first, active.end, on_device)
        for add in self._adders:
            add(arrays, active)

    def on_rows(self, tensors: Sequence[Tensor], scalars: Sequence[Scalar], rows: Rows) -> None:
        self._tables.listed = rows.indices.data_ptr(), len(rows.indices)
        for operand in self._direct:
            self._tables.tensors[0, _FIELDS + operand] = tensors[operand].data_ptr()
        arrays = [Tensors([each], np.array([each.data_ptr()])) for each in tensors if self._adders]
        self._launch(arrays, scalars, _ALONE)
