"""Shows a rule's `observe` the running values, without making the host wait for a device."""

import torch
from torch import Tensor

from ravine._backends.devices import Download, is_capturing
from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import Group


class Observer:
    def __init__(self, rule: Rule) -> None:
        self._observe, self._names = rule.observe, tuple(rule.running)
        self._download: Download | None = None
        self._before: Group = {}

    def after_step(self, group: Group) -> None:
        if not self._observe:
            return
        values = {name: group[name] for name in self._names}
        if tensors := {name: value for name, value in values.items() if isinstance(value, Tensor)}:
            if is_capturing(next(iter(tensors.values())).device.type):
                return
            numbers = self._download and self._download.arrived()
            if numbers or not self._download:
                self._download = Download(torch.stack(list(tensors.values())))
            if not numbers:
                return
            values |= zip(tensors, numbers, strict=True)
        if self._observe(group | values, self._before):
            self._observe = None
        self._before = values
