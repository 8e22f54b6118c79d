"""What the compiled back ends share: one launch for all tensors, driven by tables of pointers."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ravine._backends.interface import Array, Integers, Launch, Scalars, Slab
from ravine._backends.tiles import cut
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
    tile_size: ClassVar[int]

    @abc.abstractmethod
    def prepare(self, kernel: Kernel, tiles: Integers, device: torch.device) -> Run:
        """Compiles the kernel for a table of at least one tile.

        A sum goes to entry Tile.NUMBER of its operand (Access.TENSOR), to row Tile.BAND (COLUMN),
        or straight to its row's entry (ROW; the tiles then span whole rows).
        """

    def bind(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> Launch:
        return _TableLaunch(self, kernel, grids, device)


def _adder(keep: Access) -> Kernel:
    operands = (Operand("float32", Access.EACH), Operand("float32", keep))
    return Kernel(operands, (), (Instruction("load", "float", (), 0), Instruction("sum", "float", (0,), 1)))


class _TableLaunch:
    def __init__(
        self,
        backend: TableBackend,
        kernel: Kernel,
        grids: Mapping[int, Grid],
        device: torch.device,
        adds_partials: bool = False,
    ) -> None:
        self._members = np.array(list(grids), np.int64)
        self._integer_scalars = [index for index, kind in enumerate(kernel.scalars) if kind == "int"]
        sums = {index: kernel.operands[index].access for index in kernel.targets("sum")}
        tiling = cut(list(grids.values()), backend.tile_size, set(sums.values()), adds_partials)
        self._run = backend.prepare(kernel, tiling.tiles, device) if len(tiling.tiles) else None
        self._table = np.zeros((len(grids), len(Field) + len(kernel.operands)), np.int64)
        self._table[:, : len(Field)] = [(g.columns, g.first, g.row_stride) for g in grids.values()]

        self._partials: dict[int, tuple[Slab, _TableLaunch]] = {}
        for operand, access in sums.items():
            if access is Access.ROW or adds_partials:
                continue
            shapes = {
                member: Grid(1, 1, count) if access is Access.TENSOR else grid._replace(rows=bands)
                for (member, grid), count, bands in zip(
                    grids.items(), tiling.counts.tolist(), tiling.bands.tolist(), strict=True
                )
            }
            sizes = np.zeros(self._members.max() + 1, np.int64)
            sizes[self._members] = [shape.size for shape in shapes.values()]
            adder = _adder(Access.ROW if access is Access.TENSOR else Access.COLUMN)
            self._partials[operand] = (
                Slab(sizes, torch.float32, device),
                _TableLaunch(backend, adder, shapes, device, adds_partials=True),
            )

    def __call__(self, arrays: Sequence[Array], scalars: Scalars) -> None:
        if self._run is None:
            return
        targets = list(arrays)
        for operand, (partials, _) in self._partials.items():
            partials.buffer.zero_()
            targets[operand] = partials
        for column, array in enumerate(targets, len(Field)):
            self._table[:, column] = array.pointers[self._members]
        self._run(self._table, self._as_bits(scalars))
        for operand, (partials, add) in self._partials.items():
            add((partials, arrays[operand]), scalars[:0])

    def _as_bits(self, scalars: Scalars) -> NDArray[np.int32]:
        rows = scalars.T[self._members]
        with np.errstate(over="ignore"):
            bits = rows.astype(np.float32, order="C").view(np.int32)
        for index in self._integer_scalars:
            bits[:, index] = rows[:, index].astype(np.int64)
        return bits
