"""Notices parameters of the model that get gradients and that nothing updates."""

import warnings
import weakref
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from ravine import _torch
from ravine._optimizer.settings import params_of

_LONGEST_WAIT = 1024


class LeftOutWatch:
    """Looks at steps 1, 2, 4 and so on, since going through a model costs more than a small step."""

    def __init__(self, model: nn.Module, on_purpose: Iterable[str] = ()) -> None:
        self._model = weakref.ref(model)
        self._steps, self._due = 0, 1
        # Also those that have been reported, or that another optimizer updates.
        self._ignored = set(on_purpose)
        self._versions: dict[str, int] = {}

    def on_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if self._steps < self._due or (model := self._model()) is None:
            return
        members, before = set(map(id, params_of(optimizer))), self._versions
        self._versions = {
            name: _torch.version_of(param)
            for name, param in model.named_parameters()
            if param.grad is not None
            and param.requires_grad
            and id(param) not in members
            and name not in self._ignored
        }
        # One that has changed since the last look has an optimizer of its own.
        idle = [name for name, version in self._versions.items() if before.get(name) == version]
        self._ignored |= self._versions.keys() & before.keys()
        has_news = not self._ignored.issuperset(self._versions)
        self._due = self._steps + (1 if has_news else min(self._steps, _LONGEST_WAIT))
        if idle:
            warnings.warn(
                f"{len(idle)} trainable parameter(s), such as {idle[0]!r}, get gradients but are in none of "
                "the optimizer's groups, so they are not trained. Build the optimizer after adding adapters, "
                "unfreezing layers or sharding the model, or call add_param_group().",
                RuntimeWarning,
                stacklevel=2,
            )
