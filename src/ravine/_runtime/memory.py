"""Allocates state."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from ravine._runtime.plain import is_plain

_HUGE_PAGE = 2 << 20


def zeros(
    shape: Sequence[int],
    order: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
    pin: bool = False,
) -> Tensor:
    """On Linux, large CPU tensors ask for huge pages: a step streams through all of them."""
    order = tuple(order or range(len(shape)))
    tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device, pin_memory=pin)
    if sys.platform == "linux" and device.type == "cpu" and tensor.nbytes >= _HUGE_PAGE and is_plain(tensor):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)  # only advice: a refusal changes nothing
    return tensor.zero_()
