"""Skips torch's wrapper around `step` while nothing observes the step: it takes as long as a small one."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer

from ravine import _torch


def hooked_when_observed(func: Callable[..., Any]) -> Callable[..., Any]:
    hooked = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked if _torch.is_step_observed(self) else func)(self, *args, **kwargs)

    return wrapper
