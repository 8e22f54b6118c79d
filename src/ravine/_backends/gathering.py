"""Steps a list of rows on a back end that cannot index: gathers them, runs the kernel, and scatters them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ravine._backends.interface import Active, Launch, Rows, Scalar, Tensors
from ravine._compiler.kernel import Access, Grid, Kernel


def padded_grids(kernel: Kernel, table: Grid) -> list[Grid]:
    """One for each power of two of rows, so that a single launch serves for any number of them."""
    sizes = [1 << power for power in range((table.rows - 1).bit_length() + 1)]
    if any(operand.access is Access.ROW for operand in kernel.operands):
        return [table._replace(rows=size) for size in sizes]
    return [Grid(1, 1, size * table.columns) for size in sizes]


class GatheringLaunch:
    def __init__(self, kernel: Kernel, launch: Launch, grids: int) -> None:
        self._kernel, self._launch, self._grids = kernel, launch, grids
        self._written = kernel.targets("store") + kernel.targets("sum")

    @torch.no_grad()
    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[Scalar], rows: Rows) -> None:
        count, device = len(rows.indices), rows.values.device
        power = (count - 1).bit_length()
        where = torch.unravel_index(rows.indices, rows.shape) if len(rows.shape) > 1 else (rows.indices,)
        parts, scattered = list(tensors), []
        for index, (operand, whole) in enumerate(zip(self._kernel.operands, tensors, strict=True)):
            if operand.access is not Access.TENSOR:
                at = tuple(axis.to(whole.device) for axis in where)  # Offloaded state is on the host.
                if index == self._kernel.gradient:
                    found = whole
                else:
                    found = (whole[at] if len(at) > 1 else whole.index_select(0, *at)).to(device)
                padding = found.new_zeros((1 << power) - count, *found.shape[1:])
                parts[index] = torch.cat([found, padding]).contiguous()
                scattered += [(whole, at, parts[index][:count])] if index in self._written else []
        arrays = [Tensors([part], np.full(self._grids, part.data_ptr()), [power]) for part in parts]
        self._launch(arrays, scalars, Active.of([power]))
        for whole, at, part in scattered:
            if len(at) > 1:
                whole[at] = part.to(whole.device)
            else:  # several times as fast
                whole.index_copy_(0, at[0], part.to(whole.device))
