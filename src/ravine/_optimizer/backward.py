"""Steps each parameter from inside the backward pass, and frees its gradient."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ravine._engine import sharding

if TYPE_CHECKING:
    from ravine._optimizer.base import RuleOptimizer


def check_steps_alone(optimizer: RuleOptimizer, param: Tensor | None = None) -> None:
    """Refuses what needs every gradient before the first update."""
    if optimizer.param_groups[0]["max_grad_norm"] is not None:
        raise ValueError(
            "max_grad_norm needs every gradient before the first update, so parameters cannot step one at a "
            "time. Pass max_grad_norm=None, or use the plain step."
        )
    if param is not None and (sharding.is_sharded(param) or hasattr(param, "_fsdp_flattened")):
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


class BackwardHooks:
    def __init__(self, optimizer: RuleOptimizer, accumulation_steps: int) -> None:
        _check_one_process()
        for group in optimizer.param_groups:
            for param in group["params"]:
                check_steps_alone(optimizer, param)
        self._optimizer = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        self._handles: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._arrivals: Counter[int] = Counter()
        weakref.finalize(optimizer, self.remove)

    def begin_step(self, optimizer: RuleOptimizer) -> None:
        """Starts counting backward passes anew, and hooks parameters that have become trainable."""
        self._arrivals.clear()
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.requires_grad and param not in self._handles:
                    self._handles[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        self._arrivals[id(param)] += 1
        if optimizer is None or self._arrivals[id(param)] < self._accumulation_steps:
            return
        if self._arrivals[id(param)] > self._accumulation_steps:
            raise RuntimeError(
                f"A parameter got more than {self._accumulation_steps} gradient(s) before step(), and has "
                "already moved. Set accumulation_steps to the number of backward passes in a step, and "
                "checkpoint shared layers with use_reentrant=False."
            )
        _check_one_process()
        optimizer.step_parameter(param)
        param.grad = None
