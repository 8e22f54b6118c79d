"""Steps parameters from inside the backward pass, and frees their gradients."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ravine._backends.devices import current_stream
from ravine._engine import sharding

if TYPE_CHECKING:
    from ravine._optimizer.base import RuleOptimizer


# Gradients wait until there are this many bytes of them, so that small ones share the cost of a launch.
_BYTES_AT_ONCE = 4 << 20
_at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


def check_steps_alone(optimizer: RuleOptimizer, params: Sequence[Tensor]) -> None:
    """Refuses what needs every gradient before the first update."""
    if optimizer.param_groups[0]["max_grad_norm"] is not None:
        raise ValueError(
            "max_grad_norm needs every gradient before the first update, so parameters cannot step one at a "
            "time. Pass max_grad_norm=None, or use the plain step."
        )
    if sharding.any_sharded(params) or any(hasattr(param, "_fsdp_flattened") for param in params):
        raise ValueError(
            "FSDP reduces a gradient after it is complete, so its parameters need the plain step."
        )


def _check_one_process() -> None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ValueError(
            "DDP and FSDP average a gradient after it is complete, so step_in_backward() would use each "
            "rank's own. Use the plain step on several processes."
        )


@dataclass
class _Waiting:
    params: list[Tensor] = field(default_factory=list)
    size: int = 0


class BackwardHooks:
    def __init__(self, optimizer: RuleOptimizer, accumulation_steps: int) -> None:
        _check_one_process()
        for group in optimizer.param_groups:
            check_steps_alone(optimizer, group["params"])
        self._optimizer = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        self._handles: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._arrivals: Counter[int] = Counter()
        self._waiting: dict[Hashable, _Waiting] = defaultdict(_Waiting)  # by device and stream
        weakref.finalize(optimizer, self.remove)

    def begin_step(self, optimizer: RuleOptimizer) -> None:
        """Starts counting backward passes anew, and hooks parameters that have become trainable."""
        self._arrivals.clear()
        self._waiting.clear()
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.requires_grad and param not in self._handles:
                    self._handles[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _on_gradient(self, param: Tensor) -> None:
        self._arrivals[id(param)] = arrivals = self._arrivals[id(param)] + 1
        if arrivals < self._accumulation_steps:
            return
        if arrivals > self._accumulation_steps:
            raise RuntimeError(
                f"A parameter got more than {self._accumulation_steps} gradient(s) before step(), and has "
                "already moved. Set accumulation_steps to the number of backward passes in a step, and "
                "checkpoint shared layers with use_reentrant=False."
            )
        device = param.device
        waiting = self._waiting[device, current_stream(device) if param.is_cuda else 0]
        waiting.params.append(param)
        waiting.size += param.nbytes
        if waiting.size >= _BYTES_AT_ONCE:
            self._step(waiting)
        elif len(waiting.params) == 1:
            _at_end_of_backward(partial(self._step, waiting))

    def _step(self, waiting: _Waiting) -> None:
        params, waiting.params, waiting.size = waiting.params, [], 0
        if params and (optimizer := self._optimizer()):
            _check_one_process()
            optimizer._step_some(params)
            for param in params:
                param.grad = None
