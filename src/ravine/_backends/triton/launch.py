"""Brings a launch's tables to its device without making the host wait."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ravine._backends.devices import Uploads
from ravine._backends.tables import Tables
from ravine._backends.triton.build import Launcher


class TableRun:
    """A kernel with its tables. Only the rows of the tensors that take the step are uploaded."""

    def __init__(self, launcher: Launcher, tables: Tables, device: torch.device) -> None:
        self._launcher, self._tables, self._upload = launcher, tables, Uploads(device)

    def __call__(self, first: int, end: int, on_device: Mapping[int, Tensor]) -> None:
        tables = self._tables
        scalars = self._upload("scalars", tables.scalars[first:end])
        if on_device:  # An upload is handed out again for the same numbers, so it must keep them.
            scalars = scalars.clone()
        for index, value in on_device.items():
            is_float = tables.scalar_columns[index].dtype.kind == "f"
            (scalars.view(torch.float32) if is_float else scalars)[:, index].copy_(value)
        self._launcher(
            tables.first_tiles[end] - tables.first_tiles[first],
            self._upload("tiles", tables.tiles, is_constant=True),
            self._upload("tensors", tables.tensors[first:end]),
            scalars,
            tables.first_tiles[first],
            first,
        )
