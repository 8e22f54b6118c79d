"""Finds the DistributedDataParallel that keeps parameters equal on all ranks, which can then share work.

It leaves no mark on a parameter, and trainers wrap the model after they have made the optimizer. So it is
looked for among the live objects, once, and only for a rule that has work to share.
"""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ravine import _torch
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.planner import Planner
from ravine._runtime.bucket import Member
from ravine._runtime.plan import Batch


def _wrapper_of(params: Sequence[Tensor]) -> Any:
    # `isinstance` would ask each object for its class, which wakes lazy modules.
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    wanted = set(map(id, params))
    found = [each for each in wrappers if wanted <= set(map(id, _torch.averaged_parameters(each)))]
    return next((each for each in found if _torch.averages_every_step(each)), None)


def _have_equal_gradients(params: Sequence[Tensor], group: Any) -> bool:
    """Not so if the wrapper is bypassed, or if each rank's optimizer has other parameters."""
    norms = [torch.linalg.vector_norm(p.grad, dtype=torch.float64) for p in params if p.grad is not None]
    digest = sum(norms, params[0].new_zeros((), dtype=torch.float64))
    bounds = torch.stack([digest, -digest])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return bool(torch.isclose(bounds[0], -bounds[1], rtol=1e-12, atol=0)) and bool(digest > 0)


class Replicas:
    def __init__(self, params: Sequence[Tensor]) -> None:
        wrapper = _wrapper_of(params) if params and dist.is_available() and dist.is_initialized() else None
        self._wrapper, self.ranks, self._known = None, 1, set(map(id, params))
        if wrapper and _have_equal_gradients(params, wrapper.process_group):
            self._wrapper, self.ranks = weakref.ref(wrapper), dist.get_world_size(wrapper.process_group)

    def keep_if_it_covers(self, params: Sequence[Tensor]) -> None:
        if not self._known.issuperset(map(id, params)):
            self._wrapper, self.ranks = None, 1

    def group(self) -> Any:
        """None from the first step on whose gradients were not averaged, since the momenta then differ."""
        if self._wrapper and (wrapper := self._wrapper()) and _torch.averages_every_step(wrapper):
            return wrapper.process_group
        self._wrapper = None
        return None


def find_replicas(optimizer: Any, planner: Planner, batch: Batch, members: Sequence[Member]) -> None:
    programs = ((member.param, member.layout.program) for member in members)
    shared = [param for param, program in programs if program.has_transforms and not program.has_matrix_state]
    if isinstance(planner.replicas, Replicas):
        planner.replicas.keep_if_it_covers(shared)
    elif shared and isinstance(optimizer, Optimizer):
        is_apart = planner.partition or batch.capturable or any(member.layout.sharding for member in members)
        planner.replicas = None if is_apart else Replicas(shared)
