"""Steps only the rows that a sparse gradient has.

They are gathered, with their state, into a small dense parameter, which takes the large one's place for the
step.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ravine._engine import named, sharding, state
from ravine._engine.layout import Layout
from ravine._engine.plan import Batch
from ravine._engine.trace import Traits
from ravine._formats.roles import SMALLEST_CODED_BY_ROWS
from ravine._optimizer.described import DescribedOptimizer


class _Gathered:
    """It has room for a power of two of rows, so that the plan lasts while their number varies."""

    def __init__(
        self, optimizer: DescribedOptimizer, param: Tensor, traits: Traits, sparse_dim: int, rows: int
    ) -> None:
        self.key, self.layout = (
            (traits, sparse_dim, param.shape, param.dtype, param.device),
            Layout(optimizer._rule, traits, param),
        )
        row = param.shape[sparse_dim:]
        room = max(1 << rows.bit_length(), math.ceil(SMALLEST_CODED_BY_ROWS / max(row.numel(), 1)))
        with torch.inference_mode(False):
            self.param = param.new_zeros(min(room, param.shape[:sparse_dim].numel()), *row)
            self.param.grad = torch.zeros_like(self.param)
        self.state: state.StateDict = {}
        layout = Layout(optimizer._rule, traits, self.param)
        state.repair(self.state, layout, self.param, optimizer._clock)
        named.add_names(self.state, layout, optimizer._clock)
        self.fits = layout.program.arrays == self.layout.program.arrays and (
            sparse_dim == 1 or (param.is_contiguous() and not layout.block)
        )

    def pairs(self, param: Tensor, own: state.StateDict) -> list[tuple[Tensor, Tensor]]:
        """Each large tensor, by rows, beside the small one."""
        names = [array.name for array in self.layout.program.arrays]
        large = [each.flatten(0, self.key[1] - 1) for each in (param.detach(), *map(own.__getitem__, names))]
        return list(zip(large, (self.param, *map(self.state.__getitem__, names)), strict=True))


class SparseSteps:
    def __init__(self) -> None:
        self._gathered: dict[int, _Gathered] = {}
        self._batch = Batch([], [], [], False)

    def _gathering(
        self, optimizer: DescribedOptimizer, batch: Batch, place: int, traits: Traits, grad: Tensor
    ) -> _Gathered | None:
        param, is_lazy = batch.params[place], dict(traits)["sparse"] == "lazy"
        old, rows = self._gathered.get(place), grad.values().shape[0]
        if not is_lazy and not optimizer.state.get(param, {}).get(
            "step"
        ):  # A state may start at other than 0.
            return None
        if not (batch.capturable or sharding.is_sharded(param) or not grad.sparse_dim()):
            if (
                not old
                or old.key != (traits, grad.sparse_dim(), param.shape, param.dtype, param.device)
                or rows > len(old.param)
            ):
                old = self._gathered[place] = _Gathered(optimizer, param, traits, grad.sparse_dim(), rows)
            if old.fits:
                return old
        if is_lazy:
            raise ValueError(
                f"{optimizer._name} cannot step single rows of a shard or in a CUDA graph, nor single "
                "elements of quantized state. Use plain steps and fp32 state, or use AdamW."
            )
        return None

    @contextlib.contextmanager
    def gathered(self, optimizer: DescribedOptimizer, batch: Batch) -> Iterator[Batch]:
        """Gives the batch with the small parameters in it, and afterwards scatters their rows."""
        params, work = list(batch.params), []
        by_place = (
            traits for traits, count in zip(batch.traits, batch.counts, strict=True) for _ in range(count)
        )
        for place, (param, traits) in enumerate(zip(batch.params, by_place, strict=True)):
            if param.grad is not None and param.grad.is_sparse and dict(traits)["sparse"]:
                grad = param.grad.coalesce()
                if small := self._gathering(optimizer, batch, place, traits, grad):
                    params[place] = small.param
                    work.append((small, optimizer.state[param], param, grad))
        if work and (
            (batch.counts, batch.traits) != self._batch[1:3]
            or list(map(id, params)) != list(map(id, self._batch.params))
        ):
            self._batch = batch._replace(params=params)
        moved = [_gather(optimizer, *each) for each in work]
        optimizer.state.update({small.param: small.state for small, *_ in work})
        try:
            yield self._batch if work else batch
        finally:
            for small, *_ in work:
                del optimizer.state[small.param]
        for (small, own, *_), (indices, pairs) in zip(work, moved, strict=True):
            own["step"] = small.state["step"]
            for large, part in pairs:
                large.index_copy_(0, indices.to(large.device), part)


@torch.no_grad()
def _gather(
    optimizer: DescribedOptimizer, small: _Gathered, own: state.StateDict, param: Tensor, grad: Tensor
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    if not state.is_ready(own, small.layout):
        state.repair(own, small.layout, param, optimizer._clock)
        named.add_names(own, small.layout, optimizer._clock)
    indices, *others = grad.indices()
    for size, index in zip(param.shape[1:], others, strict=False):
        indices = indices * size + index
    assert small.param.grad is not None
    small.param.grad[: len(indices)], small.param.grad[len(indices) :] = grad.values(), 0
    pairs = [(large, part[: len(indices)]) for large, part in small.pairs(param, own)]
    for large, part in pairs:
        torch.index_select(large, 0, indices.to(large.device), out=part)
    small.state["step"] = own["step"]
    return indices, pairs
