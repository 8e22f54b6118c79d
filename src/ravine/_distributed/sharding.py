"""Sharded parameters: which part each rank holds, and state that is sharded alike."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine import _torch
from ravine._compiler.expr import Space
from ravine._compiler.functions import AXES

# `to_local()` and `placements` give the same, but these are read for every tensor on every step.
part_of, _placements = _torch.local_part, _torch.placements
# The dimensions that make up each axis, with a tensor seen as a stack of matrices or as a single one.
STACK_AXES = dict(zip(AXES, (slice(-2), slice(-2, -1), slice(-1, None)), strict=True))
MATRIX_AXES = dict(zip(AXES, (slice(0), slice(1), slice(1, None)), strict=True))


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and unneeded until it is
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(issubclass(kind, module.DTensor) for kind in set(map(type, tensors)))


def local(tensor: Tensor) -> Tensor:
    return part_of(tensor) if is_sharded(tensor) else tensor


def local_gradients(grads: Sequence[Any], params: Sequence[Tensor]) -> list[Tensor | None]:
    """This rank's parts, also of gradients that are partial sums or are still being communicated."""
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    parts, mismatched = list(grads), []
    for place, (grad, param) in enumerate(zip(grads, params, strict=True)):
        if isinstance(grad, dtensor) and isinstance(param, dtensor):
            if _placements(grad) != _placements(param):
                grad = grad.redistribute(placements=_placements(param))
            part = part_of(grad)
            parts[place] = part if type(part) is Tensor or not hasattr(part, "wait") else part.wait()
        elif grad is not None and (isinstance(grad, dtensor) or isinstance(param, dtensor)):
            mismatched.append(tuple(param.shape))  # Other ranks may be waiting to redistribute the next.
    if mismatched:
        raise TypeError(
            f"Of a parameter of shape {mismatched[0]} and its gradient, only one is a DTensor. "
            "Distribute the gradient like the parameter."
        )
    return parts


def _chunk(runs: Sequence[range], parts: int, index: int) -> list[range]:
    """As `torch.chunk` cuts: late chunks get fewer indices, or none."""
    size = -(-sum(map(len, runs)) // parts)
    start, chunk = index * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return chunk


class Cut(NamedTuple):
    """What one dimension of a mesh does to a tensor. A strided shard takes a part of each of `pieces`."""

    dim: int
    parts: int
    rank: int
    pieces: int

    def share(self, held: Sequence[range], index: int) -> list[range]:
        """The runs of indices that go to one rank, of those that the mesh's earlier dimensions have left."""
        runs: list[range] = []
        for piece in range(self.pieces):
            for run in filter(None, _chunk(_chunk(held, self.pieces, piece), self.parts, index)):
                runs.append(range(runs.pop().start, run.stop) if runs and runs[-1].stop == run.start else run)
        return runs


def cuts_of(tensor: Any) -> dict[int, Cut]:
    """By dimension of the mesh. A plain tensor has none."""
    if not is_sharded(tensor):
        return {}
    mesh, described = tensor.device_mesh, f"A DTensor of shape {tuple(tensor.shape)}"
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(
            f"{described} is on a mesh without this rank. Leave it out of this rank's optimizer."
        )
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{described} is a partial sum. Redistribute it to Shard or Replicate placements.")
    return {
        index: Cut(how.dim % tensor.ndim, parts, coordinate[index], getattr(how, "split_factor", 1))
        for index, (how, parts) in enumerate(zip(tensor.placements, mesh.shape, strict=True))
        if parts > 1 and not how.is_replicate()
    }


class Split(NamedTuple):
    """The process group of each cut, the axis that it cuts, and where their buffers must be."""

    groups: tuple[Any, ...]
    axes: tuple[Space, ...]
    device_type: str


class Sharding:
    def __init__(self, param: Any, dims_by_axis: Mapping[Space, slice] = STACK_AXES) -> None:
        self._mesh, self._placements, self._shape = param.device_mesh, param.placements, tuple(param.shape)
        cuts = cuts_of(param)
        self.cuts = list(cuts.values())
        self.cut_dims = sorted({cut.dim for cut in self.cuts})
        self.ranks = math.prod(cut.parts for cut in self.cuts)
        self.runs = [[range(size)] for size in self._shape]  # this rank's indices, in each dimension
        self.shapes = [self._shape]  # before the first cut, and after each
        for cut in self.cuts:
            self.runs[cut.dim] = cut.share(self.runs[cut.dim], cut.rank)
            self.shapes.append(tuple(sum(map(len, runs)) for runs in self.runs))
        if part_of(param).shape != self.shapes[-1]:
            raise ValueError(
                f"A DTensor of shape {self._shape} has a local part of shape {tuple(part_of(param).shape)}, "
                f"where its placements give {self.shapes[-1]}. Make it with distribute_tensor."
            )
        axis_of = {dim: axis for axis, dims in dims_by_axis.items() for dim in range(param.ndim)[dims]}
        axes = tuple(axis_of[cut.dim] for cut in self.cuts)
        self.split = Split(tuple(map(self._mesh.get_group, cuts)), axes, self._mesh.device_type)

    def slices(self, dim: int) -> int:
        """If a dimension divides evenly into this many, every cut falls between two of them."""
        return math.prod(cut.parts for cut in self.cuts if cut.dim == dim) * self.pieces(dim)

    def pieces(self, dim: int) -> int:
        """The runs that a rank holds of a dimension. FSDP's stride over tensor parallel leaves just one."""
        pieces = 1
        for cut in self.cuts:
            if cut.dim == dim:
                pieces = max(pieces // cut.parts, 1) * cut.pieces
        return pieces

    @property
    def is_one_grid(self) -> bool:
        """Whether every rank's elements lie in the whole as equally long runs, equally far apart."""
        if not self.cuts:
            return True
        *earlier, last = self.cut_dims
        is_even = self.pieces(last) == 1 or self._shape[last] % self.slices(last) == 0
        is_regular = is_even and len(self.runs[last]) <= self.pieces(last)
        return is_regular and all(dim == 0 and len(self.runs[dim]) <= 1 for dim in earlier)

    def cuts_for(self, dims: Sequence[int]) -> list[Cut]:
        """Those of an array whose dimensions correspond to these of the parameter."""
        return [cut._replace(dim=dims.index(cut.dim)) for cut in self.cuts if cut.dim in dims]

    def wrap(self, part: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
        """Makes this rank's part a DTensor. `from_local` would move offloaded state to the mesh's device."""
        from torch.distributed.tensor import Replicate

        def moved(how: Any) -> Any:
            if how.is_replicate() or (dim := how.dim % len(self._shape)) not in dims:
                return Replicate()
            stride = {"split_factor": how.split_factor} if hasattr(how, "split_factor") else {}
            return type(how)(dims.index(dim), **stride)

        return _torch.dtensor(part, self._mesh, tuple(map(moved, self._placements)), shape)

    def local_part(self, whole: Tensor, dims: Sequence[int]) -> Tensor:
        for cut in self.cuts_for(dims):
            runs = cut.share([range(whole.shape[cut.dim])], cut.rank) or [range(0)]
            whole = torch.cat([whole.narrow(cut.dim, run.start, len(run)) for run in runs], cut.dim)
        return whole
