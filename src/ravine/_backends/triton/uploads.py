"""Brings a launch's tables to its device without making the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ravine._backends.interface import Integers
from ravine._backends.transfer import upload
from ravine._backends.triton.build import Launcher


class TableRun:
    """A kernel with its tiles. A table is uploaded again only when it has changed."""

    def __init__(self, launcher: Launcher, tiles: Integers, device: torch.device) -> None:
        self._launcher, self._tiles, self._device = launcher, tiles, device
        self._stream: Any = None
        self._contents: dict[str, bytes] = {}
        self._uploaded: dict[str, Tensor] = {}

    def _on_device(self, name: str, table: NDArray[Any], contents: bytes) -> Tensor:
        if self._contents.get(name) != contents:
            # A new tensor each time: a launch that reads the old one may still be queued.
            self._uploaded[name] = upload(torch.from_numpy(table), self._device)
            self._contents[name] = contents
        return self._uploaded[name]

    def __call__(self, tensors: Integers, scalars: NDArray[np.int32]) -> None:
        # torch reuses freed memory in the order of the stream that allocated it, so a table serves only that.
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        if stream != self._stream:
            self._stream, self._contents = stream, {}
        self._launcher(
            len(self._tiles),
            self._on_device("tiles", self._tiles, b""),
            self._on_device("tensors", tensors, tensors.tobytes()),
            self._on_device("scalars", scalars if scalars.size else np.zeros(1, np.int32), scalars.tobytes()),
        )
