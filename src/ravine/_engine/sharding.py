"""Sharded parameters: each rank's part, state that is sharded alike, and sums across ranks.

Whatever is refused here is refused from global shapes and placements, and so on every rank.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine._expressions.expr import Space


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and unneeded until it is
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(map(is_sharded, {type(tensor): tensor for tensor in tensors}.values()))


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def local_gradient(grad: Any, param: Any) -> Tensor:
    """This rank's part, also of a gradient that is a partial sum or is still being communicated."""
    if not is_sharded(grad):
        raise TypeError(
            "A DTensor parameter has a plain gradient. Distribute the gradient like the parameter."
        )
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    part = grad.to_local()
    return part if type(part) is Tensor else getattr(part, "wait", lambda: part)()


class Split(NamedTuple):
    """The mesh, and the axis that each of its dimensions cuts (Space.HOST where it cuts none)."""

    mesh: Any
    axes: tuple[Space, ...]


class Sharding:
    def __init__(self, param: Any) -> None:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(
                "A parameter is a partial sum. Redistribute it to Shard or Replicate placements."
            )
        self.mesh, self._placements, self._shape = param.device_mesh, param.placements, param.shape
        self._dims = [None if p.is_replicate() else p.dim % param.ndim for p in self._placements]
        self.offsets = compute_local_shape_and_global_offset(self._shape, self.mesh, self._placements)[1]
        self.cut_dims = sorted({dim for dim in self._dims if dim is not None and self.parts(dim) > 1})
        if len([dim for dim in self.cut_dims if dim > 0]) > 1:
            raise ValueError(
                f"A parameter of shape {tuple(self._shape)} is sharded on dimensions {self.cut_dims}. "
                "Shard it on dimension 0 and at most one other."
            )
        last = {param.ndim - 2: Space.ROW_AXIS, param.ndim - 1: Space.COLUMN_AXIS}
        axes = [last.get(dim, Space.BATCH_AXIS) if dim in self.cut_dims else Space.HOST for dim in self._dims]
        self.split = Split(self.mesh, tuple(axes))

    def parts(self, dim: int) -> int:
        return math.prod(self.mesh.size(index) for index, cut in enumerate(self._dims) if cut == dim)

    def wrap(self, part: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
        """Makes this rank's part a DTensor, whose dimensions are cut like these of the parameter."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [
            Replicate() if dim not in dims else own if dims.index(dim) == dim else Shard(dims.index(dim))
            for own, dim in zip(self._placements, self._dims, strict=True)
        ]
        stride = torch.empty(tuple(shape), device="meta").stride()
        wrapped = DTensor.from_local(part, self.mesh, placements, shape=torch.Size(shape), stride=stride)
        return wrapped if wrapped.device == part.device else wrapped.to(part.device)  # CPU offload

    def own_part(self, whole: Tensor, part_shape: Sequence[int], dims: Sequence[int]) -> Tensor:
        for axis, dim in enumerate(dims):
            if dim in self.cut_dims:
                start = self.offsets[dim] * whole.shape[axis] // self._shape[dim] if part_shape[axis] else 0
                whole = whole.narrow(axis, start, part_shape[axis])
        return whole

    def on_whole(self, function: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
        """Gathers a tensor that is sharded like the parameter, and keeps this rank's part of the result."""
        dims = range(len(self._shape))
        whole: Any = self.wrap(part.to(self.mesh.device_type), self._shape, dims)
        return self.own_part(function(whole.full_tensor()), part.shape, dims)


def all_reduce(sums: Iterable[tuple[Tensor, Space, Split]]) -> None:
    """Completes flat buffers of sums over the given axes, with one collective a mesh dimension.

    Replicas are left alone, and so are cuts along axes that a sum keeps.
    """
    pending: dict[tuple[Any, int], list[Tensor]] = defaultdict(list)
    for buffer, summed, split in sums:
        for mesh_dim, axis in enumerate(split.axes):
            if axis & summed and buffer.numel():
                pending[split.mesh, mesh_dim].append(buffer)
    for (mesh, mesh_dim), buffers in pending.items():
        joined = torch.cat([buffer.to(mesh.device_type) for buffer in buffers])
        torch.distributed.all_reduce(joined, group=mesh.get_group(mesh_dim))
        for buffer, reduced in zip(buffers, joined.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(reduced)
