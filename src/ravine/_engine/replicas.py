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


def _wrapper_of(params: Sequence[Tensor]) -> Any:
    # `isinstance` would ask each object for its class, which wakes lazy modules.
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    own = set(map(id, params))
    found = [each for each in wrappers if own <= set(map(id, _torch.averaged_parameters(each)))]
    return next((each for each in found if _torch.averages_every_step(each)), None)


def _have_equal_gradients(params: Sequence[Tensor], group: Any) -> bool:
    """Not so if the wrapper is bypassed, or if each rank's optimizer has other parameters."""
    norms = [
        torch.linalg.vector_norm(param.grad, dtype=torch.float64)
        for param in params
        if param.grad is not None
    ]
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

    def covers(self, params: Sequence[Tensor]) -> bool:
        return self._known.issuperset(map(id, params))

    def group(self) -> Any:
        """None from the first step on whose gradients were not averaged, since the momenta then differ."""
        if self._wrapper and (wrapper := self._wrapper()) and _torch.averages_every_step(wrapper):
            return wrapper.process_group
        self._wrapper = None
        return None
