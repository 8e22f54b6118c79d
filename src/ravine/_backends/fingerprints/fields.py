"""Finds where torch's C++ objects keep a tensor's fields, which differs between its versions.

Each field is looked for by its value, in a tensor whose values are all different.
"""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from ravine import _torch
from ravine._torch import dispatch_keys

_FURTHEST_WORD = 28
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8)


class Fields(NamedTuple):
    """Indices of 64-bit words."""

    kind: int  # in any Python object
    impl: int  # in a tensor's
    storage: int  # from here on, in its TensorImpl
    ndim: int
    sizes: int
    strides: int
    offset: int
    dtype_and_device: int  # in the low 40 bits, the dtype's number first
    keys: int
    data: int  # from here on, in the StorageImpl
    deleter: int  # which tells memory that is shared until it is written
    nbytes: int


def word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _find(address: int, value: int, end: int = _FURTHEST_WORD) -> int:
    for index in range(end):  # Stops at the field, and so inside the object.
        if word(address, index) == value:
            return index
    raise LookupError("This torch lays its tensors out in an unknown way.")


def find_fields() -> Fields:
    memory = torch.empty(9001, dtype=torch.float32, device="cpu")
    tensor = memory.as_strided((41, 43), (211, 2), 19)
    impl, storage = _torch.address_of(tensor), _torch.address_of(tensor.untyped_storage())
    header = _torch.TENSOR_OBJECT_BYTES // 8
    sizes, data = _find(impl, 41), _find(storage, memory.data_ptr())
    return Fields(
        kind=_find(id(tensor), id(Tensor), header),
        impl=_find(id(tensor), impl, header),
        storage=_find(impl, storage),
        ndim=sizes - 1,
        sizes=sizes,
        strides=_find(impl, 211),
        offset=_find(impl, 19),
        dtype_and_device=_find(impl, tensor.numel()) + 1,
        keys=_find(impl, dispatch_keys(tensor)),
        data=data,
        deleter=data + 1,
        nbytes=_find(storage, memory.nbytes),
    )
