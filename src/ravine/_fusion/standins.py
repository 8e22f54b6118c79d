"""Tensors that hold an expression in place of values. One stands for all parameters that are alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ravine import _torch
from ravine._compiler.expr import Expr, Space

# The parameter's dimensions that a value runs over, without those of size 1. None while it could be any.
Dims = tuple[int, ...] | None


class UnfusableError(ValueError):
    """What the optimizer did that no kernel can."""


@dataclass(frozen=True, eq=False)
class Owner:
    """The parameters that one stand-in weight is for."""

    shape: tuple[int, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, size in enumerate(self.shape) if size != 1)

    def size(self, dims: Sequence[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def _spaces(self) -> dict[tuple[int, ...], Space]:
        row, column = len(self.shape) - 2, len(self.shape) - 1
        dropped = {Space.MATRICES: (row, column), Space.COLUMNS: (row,), Space.ROWS: (column,)}
        kept = {tuple(dim for dim in self.dims if dim not in gone): space for space, gone in dropped.items()}
        spaces = kept if row >= 0 else {}
        return spaces | {(): Space.TENSOR, self.dims: Space.ELEMENTS}

    def space(self, dims: Dims) -> Space:
        if dims not in (spaces := self._spaces()) or dims is None:
            raise UnfusableError("keeps other dimensions than the rows or the columns of the last two")
        return spaces[dims]

    def dims_of(self, shape: Sequence[int]) -> Dims:
        """From a shape alone, which cannot tell a square matrix's rows from its columns."""
        pairs = zip(shape, self.shape, strict=True)
        if len(shape) == len(self.shape) and all(size in (1, whole) for size, whole in pairs):
            return tuple(dim for dim, size in enumerate(shape) if size != 1)
        fitting = [dims for dims in self._spaces() if self.size(dims) == math.prod(shape)]
        return fitting[0] if len(fitting) == 1 else None


@dataclass(eq=False)
class Cell:
    """The memory that a tensor and its views share."""

    value: Expr
    owner: Owner | None = None
    dims: Dims = None

    def spread(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        """The parameter's dimensions that each of a view's covers."""
        left, covered = list(self.dims or ()), []
        for size in shape:
            run: list[int] = []
            while self.owner and left and self.owner.size(run) < size:
                run.append(left.pop(0))
            if self.owner and self.owner.size(run) != size:
                raise UnfusableError(f"cuts a tensor into the shape {tuple(shape)}")
            covered.append(tuple(run))
        return covered


class StandIn(Tensor):
    cell: Cell
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def __new__(cls, cell: Cell, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "StandIn":
        self: StandIn = _torch.wrapper_tensor(cls, shape, dtype=dtype, device=device)
        self.cell = cell
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UnfusableError("keeps a tensor outside its state")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn{tuple(self.shape)}"

    def viewed(self, shape: Sequence[int]) -> "StandIn":
        return StandIn(self.cell, shape, self.dtype, self.device)

    @property
    def data(self) -> Tensor:
        return self.viewed(self.shape)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_mask = isinstance(index, Tensor) and (index.dtype, index.shape) == (torch.bool, self.shape)
        if is_mask and not (isinstance(value, Tensor) and value.ndim):
            self.masked_fill_(index, value)
        else:
            super().__setitem__(index, value)

    def _read(self, *_: Any, **__: Any) -> Any:
        raise UnfusableError("reads a tensor's values or memory on the host")

    tolist = numpy = data_ptr = untyped_storage = __array__ = _read


class Weight(StandIn):
    """Autograd is to take no part, so these two are plain attributes."""

    grad: Any = None
    requires_grad: Any = True
    _is_param = True


class Stack(StandIn):
    """A vector with one value from each parameter, as `torch.stack(norms)` makes. Operations on it go to
    each item, so the parameters stay apart."""

    items: list[StandIn]

    @classmethod
    def of(cls, items: Sequence[StandIn]) -> "Stack":
        self: Any = StandIn.__new__(cls, items[0].cell, (len(items),), items[0].dtype, items[0].device)
        self.items = [item.viewed(()) for item in items]
        return self  # type: ignore[no-any-return]

    def viewed(self, shape: Sequence[int]) -> StandIn:
        return Stack.of(self.items)
