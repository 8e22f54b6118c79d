"""Lets a distributed checkpoint of format 1 or 2 load.

It is copied into the tensors of a live optimizer's state dict, so those must have the shapes that they had
then, and the saved codes come back in today's dtypes. Codes themselves need no migration: their dtype and
shape say how to read them.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ravine._engine import sharding
from ravine._engine.layout import Layout, torch_dtype
from ravine._engine.state import StateDict
from ravine._expressions.expr import Stored, is_4_bit
from ravine._formats.roles import Role


def _codes(state: StateDict, whole: Layout) -> Iterator[tuple[Stored, Tensor, Role, Layout]]:
    for name, (role, stored_as, _) in whole.states.items():
        array = stored_as.arrays(name)[0]
        if isinstance(codes := state.get(f"{name}_codes"), Tensor) and not codes.is_floating_point():
            yield array._replace(name=f"{name}_codes"), codes, role, whole.of(name)


def in_4_bit_shapes(state: StateDict, whole: Layout) -> StateDict:
    """Where "4bit" now keeps 8 bits, two codes share an entry. It is an int32, since NCCL has no int16."""
    result = dict(state)
    for array, codes, role, layout in _codes(state, whole):
        if role in (Role.AVERAGE, Role.SQUARES) and not is_4_bit(array.dtype):
            flat, halved = sharding.local(codes).flatten(), array._replace(dtype="uint4")
            pairs = torch.nn.functional.pad(flat.view(torch.uint8), (0, len(flat) % 2)).int()
            joined = (pairs[::2] | pairs[1::2] << 8).view(layout.array_shape(halved, layout.local_shape))
            result[array.name] = layout.distributed(joined, halved)
    return result


def with_saved_dtypes(state: StateDict, whole: Layout, version: int) -> StateDict:
    """Takes the layout for the checkpoint's own state format."""
    result = dict(state)
    for array, codes, role, layout in _codes(state, whole):
        if version < 3:
            is_signed = role is Role.AVERAGE and codes.shape == layout.shape
            result[array.name] = codes.to(torch.int8 if is_signed else torch.uint8)
        elif codes.dtype == torch.int32 and "int8" in array.dtype:
            part, is_shard = sharding.local(codes), sharding.is_sharded(codes)
            shape = layout.local_shape if is_shard else layout.shape
            flat = torch.stack([part, part >> 8], -1).flatten()[: math.prod(shape)].to(torch_dtype(array))
            if len(flat) == math.prod(shape):  # Otherwise it is refused as another parameter's.
                result[array.name] = (
                    layout.distributed(flat.view(shape), array) if is_shard else flat.view(shape)
                )
    return result
