"""Skips torch's wrapper around `step` while nothing observes the step: it takes as long as a small one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def hooked_when_observed(func: Callable[..., Any]) -> Callable[..., Any]:
    hooked = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.compiler.is_compiling()
            or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        )
        return (hooked if is_observed else func)(self, *args, **kwargs)

    return wrapper
