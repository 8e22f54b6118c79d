"""Allocates state."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence

import torch

from ravine._runtime.plain import is_plain

_HUGE_PAGE = 2 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def zeros(
    shape: Sequence[int],
    order: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
    is_pinned: bool = False,
) -> torch.Tensor:
    """On Linux, large CPU tensors ask for huge pages: a step streams through all of them."""
    tensor = torch.empty_permuted(
        tuple(shape), tuple(order or range(len(shape))), dtype=dtype, device=device, pin_memory=is_pinned
    )
    if sys.platform == "linux" and device.type == "cpu" and tensor.nbytes >= _HUGE_PAGE and is_plain(tensor):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        _libc().madvise(start, length, mmap.MADV_HUGEPAGE)  # only advice: a refusal changes nothing
    return tensor.zero_()
