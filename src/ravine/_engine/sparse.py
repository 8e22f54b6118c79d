"""Turns a sparse gradient into a list of rows, and says which layouts can step by rows."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ravine._backends.interface import Integers, Rows
from ravine._engine.layout import Layout
from ravine._engine.plain import as_real, is_plain, plain_copy
from ravine._expressions.expr import Space
from ravine._fingerprints.portable import is_freed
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


def check_indices(grad: Tensor, number: int) -> Integers:
    """torch does not, and kernels write wherever they point. On a CPU this gives them flattened."""
    indices = sparse_indices(grad)
    if is_freed(indices) or is_freed(sparse_values(grad)):
        raise ValueError(f"Parameter {number}'s gradient has no memory. Materialise it before the step.")
    if not indices.numel():
        return np.zeros(indices.shape[1], np.int64)
    known = indices if indices.is_cpu else torch.stack(indices.aminmax(dim=1), 1).cpu()
    try:
        return np.ravel_multi_index(tuple(known.numpy()), grad.shape[: len(known)])
    except ValueError:
        raise IndexError(
            f"Parameter {number} has shape {tuple(grad.shape)}, but its sparse gradient has indices from "
            f"{indices.amin(1).tolist()} to {indices.amax(1).tolist()}. Keep them within that shape."
        ) from None


def rows_of(grad: Tensor, number: int) -> Rows:
    """Each row once, with the sum of its values."""
    flat, values = check_indices(grad, number), sparse_values(grad)
    shape, count = grad.shape[: grad.sparse_dim()], values.shape[0]
    bits = count.bit_length()
    if grad.is_cpu and values.numel() and math.prod(shape) << bits < 1 << 63:
        values = as_real(values).reshape(count, -1)
        # With each entry's place in the low bits, NumPy's vectorized sort is stable and gives the order too.
        keys = np.sort(flat << bits | np.arange(count))
        ordered, is_new = keys >> bits, np.ones(count, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
        if len(starts := is_new.nonzero()[0]) < count:
            flat, order = ordered[starts], keys & (1 << bits) - 1
            values = torch.embedding_bag(values, torch.from_numpy(order), torch.from_numpy(starts))[0]
        listed = torch.from_numpy(flat)
    else:
        grad = grad.coalesce()
        values = as_real(sparse_values(grad))
        listed = values.new_zeros(len(values), dtype=torch.int64)
        for size, index in zip(shape, sparse_indices(grad), strict=True):
            listed = listed * size + index
    values = values if is_plain(values) else plain_copy(values, f"Parameter {number}'s gradient")
    return Rows(shape, listed, values.contiguous())
