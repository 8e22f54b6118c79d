"""Turns a sparse gradient into a list of rows, and says which layouts can step by rows."""

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from ravine._backends.fingerprints.portable import is_freed
from ravine._backends.interface import BackendUnavailableError, Rows
from ravine._compiler.expr import Space
from ravine._runtime.layout import Layout
from ravine._runtime.plain import as_real, is_plain, plain_copy
from ravine._torch import sparse_indices, sparse_values


def has_rows(layout: Layout, dims: int) -> bool:
    """Whether the first `dims` dimensions index rows that share no state, and can step alone."""
    program = layout.program
    if not dims or layout.sharding or program.has_transforms or (layout.block and dims > 1):
        return False
    shared = {Space.COLUMNS, Space.MATRICES}  # Unrolling makes rows of these.
    return not program.is_factored or (
        (len(layout.shape), dims) == (2, 1)
        and shared.isdisjoint(array.space for array in program.arrays + program.scratch)
        and not (program.unrolled and any(array.space is Space.ROWS for array in program.scratch))
    )


@functools.cache
def marker(dtype: torch.dtype, ndim: int, dims: int) -> Tensor:
    """Has a fingerprint in a sparse gradient's place, which changes when the kernels must."""
    return torch.empty((0, *[dims] * (ndim - 1)), dtype=dtype, device="cpu")


def _parts(grad: Tensor, number: int) -> tuple[Tensor, Tensor]:
    indices, values = sparse_indices(grad), sparse_values(grad)
    if is_freed(indices) or is_freed(values):
        raise ValueError(f"Parameter {number}'s gradient has no memory. Materialise it before the step.")
    return indices, values


def check_indices(grad: Tensor, number: int) -> None:
    """torch does not, and kernels write wherever they point."""
    if (indices := _parts(grad, number)[0]).numel():
        lowest, highest = torch.stack(indices.aminmax(dim=1)).tolist()
        if min(lowest) < 0 or any(map(operator.ge, highest, grad.shape)):
            raise IndexError(
                f"Parameter {number} has shape {tuple(grad.shape)}, but its sparse gradient has indices from "
                f"{lowest} to {highest}. Keep them within that shape."
            )


@functools.cache
def _coalescer() -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor] | None]:
    try:
        from ravine._backends.llvm.coalescing import Coalescer

        return Coalescer()
    except (ImportError, OSError, BackendUnavailableError):
        return lambda *_: None


def rows_of(grad: Tensor, number: int) -> Rows:
    """Each row once, with the sum of its values."""
    (indices, values), shape = _parts(grad, number), grad.shape[: grad.sparse_dim()]
    if len(shape) == 1 and grad.is_cpu and grad.dtype in (torch.float32, torch.bfloat16, torch.float16):
        indices, wide = indices.contiguous(), values.float().resolve_neg().contiguous()
        if indices.data_ptr() and wide.data_ptr() and (found := _coalescer()(indices, wide, shape[0])):
            return Rows(shape, found[0], found[1] if wide is values else found[1].to(grad.dtype))
    check_indices(grad, number)
    indices, values = _parts(grad.coalesce(), number)
    listed = indices.new_zeros(indices.shape[1])
    for size, index in zip(shape, indices, strict=True):
        listed = listed * size + index
    values = values if is_plain(values) else plain_copy(values, f"Parameter {number}'s gradient")
    return Rows(shape, listed, as_real(values).contiguous())
