"""What the engine and a back end expect of each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ravine._expressions.kernel import Grid, Kernel

Integers = NDArray[np.int64]
Scalars = NDArray[np.float64]  # a row for each of a kernel's scalars, a column for each tensor


class BackendUnavailableError(RuntimeError):
    """A back end cannot run here, or cannot run this kernel. Raised before anything is written."""


class Array(Protocol):
    """One operand, for every tensor of a bucket."""

    @property
    def pointers(self) -> Integers: ...

    def tensor(self, index: int) -> torch.Tensor: ...


class Launch(Protocol):
    def __call__(self, arrays: Sequence[Array], scalars: Scalars) -> None: ...


class Backend(Protocol):
    name: str

    def bind(self, kernel: Kernel, grids: Mapping[int, Grid], device: torch.device) -> Launch:
        """Prepares to run the kernel on these tensors of a bucket, by their index in it."""


class Tensors(NamedTuple):
    """An operand whose tensors lie anywhere. `orders` permutes those that are read in memory order."""

    tensors: Sequence[torch.Tensor]
    pointers: Integers
    orders: Mapping[int, tuple[int, ...]] = {}

    def tensor(self, index: int) -> torch.Tensor:
        tensor = self.tensors[index]
        return tensor.permute(self.orders[index]) if index in self.orders else tensor


class Slab:
    """An operand whose tensors lie one after another in a single buffer."""

    def __init__(self, sizes: Sequence[int] | Integers, dtype: torch.dtype, device: torch.device) -> None:
        self._bounds = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        # Made outside inference mode, since a later step may not be in it.
        with torch.inference_mode(False):
            self.buffer = torch.empty(int(self._bounds[-1]), dtype=dtype, device=device)
        self.pointers: Integers = self.buffer.data_ptr() + self._bounds[:-1] * dtype.itemsize

    def tensor(self, index: int) -> torch.Tensor:
        return self.buffer[int(self._bounds[index]) : int(self._bounds[index + 1])]
