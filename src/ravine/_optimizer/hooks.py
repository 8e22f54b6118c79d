"""Where `_compat` learns what an optimizer is doing. Some tools call one without telling it what it must
know to stay right."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class FreedGradientWatch(Protocol):
    def watch(self, params: Iterable[Tensor]) -> None:
        """Their gradients have been applied and freed in the backward pass."""

    def stop(self) -> None:
        """The step has ended."""


# Each takes the optimizer first.
# Around the constructor, with its arguments by name, which it may change.
on_construction: list[Callable[[Any, dict[str, Any]], AbstractContextManager[None]]] = []
# Before a step that needs a new plan, with the planner, the batch and its members. It may refuse the step.
on_planning: list[Callable[[Any, Any, Any, Any], None]] = []
# With the state dict, which it may change.
on_save: list[Callable[[Any, dict[str, Any]], None]] = []
# With the state dict. It returns the one to load, or a `Checkpoint` that has been read.
on_load: list[Callable[[Any, Any], Any]] = []

# Asked on a step without state: whether it is only meant to create that.
only_creates_state: list[Callable[[], bool]] = []
freed_gradient_watches: list[Callable[[], FreedGradientWatch]] = []
