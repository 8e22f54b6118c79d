"""Fingerprints through torch's Python interface, which takes about a microsecond for each tensor."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ravine._torch import dispatch_keys, has_plain_class, has_storage

# Two rows, with a column for each tensor: a 64-bit digest of its class, dtype, device, shape, strides and
# flags, and the address of its first element. The digest is 0 for anything that kernels must not touch
# unchecked: what is no dense tensor, or has less memory than its elements need.
Fingerprints = NDArray[np.int64]

# A view of memory that has been freed points at its offset, which is less than this.
_DOUBTFUL_ADDRESSES = 1 << 40
_FACTS = (type, attrgetter("dtype", "device", "shape"), Tensor.stride, dispatch_keys)


def is_freed(tensor: Tensor) -> bool:
    """Offloading code resizes a storage to nothing; reading the tensor then crashes the process."""
    is_dense = has_plain_class(tensor) and has_storage(tensor)
    if not (is_dense and tensor.numel()) or tensor._is_zerotensor():
        return False
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize)


def _of_dense(tensors: Sequence[Tensor]) -> Fingerprints:
    addresses = list(map(Tensor.data_ptr, tensors))  # which also gives a copy-on-write tensor its own memory
    digests = list(map(hash, zip(*(map(read, tensors) for read in _FACTS), strict=True)))
    found = np.array([digests, addresses], np.int64)
    for place in np.flatnonzero(found[1] < _DOUBTFUL_ADDRESSES).tolist():
        found[0, place] *= not is_freed(tensors[place])
    return found


def fingerprints(objects: list[Any]) -> Fingerprints:
    try:
        return _of_dense(objects)
    except (TypeError, RuntimeError):
        if len(objects) == 1:
            return np.zeros((2, 1), np.int64)
        return np.hstack([fingerprints([each]) for each in objects])
