"""What the engine and a back end expect of each other."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ravine._compiler.kernel import Grid, Kernel

Integers = NDArray[np.int64]
# One number for all tensors, or one for each from `Active.first` to `Active.end`. A torch tensor lies
# on their device, and is never read by the host.
Scalar = float | NDArray[Any] | torch.Tensor


class BackendUnavailableError(RuntimeError):
    """A back end cannot run here, or cannot run this kernel. Raised before anything is written."""


class Active(NamedTuple):
    """The tensors of a bucket that take a step. The others' pointers may be stale."""

    indices: Sequence[int]  # ascending
    first: int
    end: int
    mask: NDArray[np.bool_] | None  # from `first` to `end`, unless all of those are active

    @classmethod
    def of(cls, indices: Sequence[int]) -> "Active":
        first, end, mask = indices[0], indices[-1] + 1, None
        if len(indices) < end - first:
            mask = np.zeros(end - first, bool)
            mask[np.array(indices) - first] = True
        return cls(indices, first, end, mask)


class Rows(NamedTuple):
    """A sparse gradient. Its indices are distinct and in range, and both tensors are plain and contiguous."""

    shape: Sequence[int]  # the leading dimensions of the weight, which the indices count through
    indices: torch.Tensor
    values: torch.Tensor  # a row for each index


class Array(Protocol):
    """One operand, for every tensor of a bucket."""

    @property
    def pointers(self) -> Integers:
        """Never changed in place: a launch skips the array that it has seen."""

    def select(self, indices: Sequence[int]) -> list[torch.Tensor]: ...


class Launch(Protocol):
    def __call__(self, arrays: Sequence[Array], scalars: Sequence[Scalar], active: Active) -> None: ...


class RowLaunch(Protocol):
    def __call__(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Scalar], rows: Rows) -> None:
        """Steps one row or more of one weight. The gradient's operand is `rows.values`."""


class Backend(Protocol):
    name: str

    def bind(self, kernel: Kernel, grids: Sequence[Grid], device: torch.device) -> Launch:
        """Prepares to run the kernel on a bucket. A tensor that another back end takes has an empty grid."""


class Tensors:
    """An operand whose tensors lie anywhere. `orders` permutes those that are read in memory order."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        pointers: Integers,
        indices: Sequence[int] | None = None,
        orders: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        self._tensors, self.pointers, self._indices, self._orders = tensors, pointers, indices, orders

    @functools.cached_property
    def _by_index(self) -> dict[int, torch.Tensor]:
        tensors = dict(zip(self._indices or range(len(self._tensors)), self._tensors, strict=True))
        orders = self._orders or {}
        return tensors | {index: tensors[index].permute(orders[index]) for index in orders.keys() & tensors}

    def select(self, indices: Sequence[int]) -> list[torch.Tensor]:
        return list(map(self._by_index.__getitem__, indices))


class Slab:
    """An operand whose tensors lie one after another in a single buffer."""

    def __init__(self, sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._sizes = sizes
        bounds = np.cumsum([0, *sizes], dtype=np.int64)
        # Made outside inference mode, since a later step may not be in it.
        with torch.inference_mode(False):
            self.buffer = torch.empty(int(bounds[-1]), dtype=dtype, device=device)
        self.pointers: Integers = self.buffer.data_ptr() + bounds[:-1] * dtype.itemsize

    @functools.cached_property
    def _parts(self) -> Sequence[torch.Tensor]:
        with torch.inference_mode(False):
            return list(self.buffer.split(self._sizes))

    def select(self, indices: Sequence[int]) -> list[torch.Tensor]:
        return list(map(self._parts.__getitem__, indices))
