"""What `capturable=True` does to the groups. A replayed graph runs no Python, so it sees only tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ravine._backends.devices import is_capturing, widest_float
from ravine._optimizer.settings import Group, tensors_in
from ravine._runtime.checks import check_not_capturing
from ravine._runtime.counts import Clock


class Capturable:
    def __init__(self, names: Iterable[str]) -> None:
        """Takes the names of the values that change from step to step."""
        self._names = tuple(names)
        self._tensors: dict[tuple[int, str], Tensor] = {}
        self.used_by_graphs: list[Any] = []  # A replay would write to this memory even if it were freed.

    def move_to_device(self, groups: Sequence[Group], clock: Clock, device: torch.device) -> None:
        """Always into the same tensors, which torch's schedulers then fill in place."""
        if not isinstance(clock.steps, Tensor):
            check_not_capturing(device)
            with torch.inference_mode(False):
                clock.steps = torch.full((), clock.steps, dtype=torch.int64, device=device)
        for index, group in enumerate(groups):
            for name in self._names:
                if not isinstance(value := group[name], Tensor):
                    check_not_capturing(device, f"group[{name!r}] is a number, which a graph cannot change")
                    if (index, name) not in self._tensors:
                        with torch.inference_mode(False):
                            self._tensors[index, name] = torch.empty(
                                (), dtype=widest_float(device), device=device
                            )
                    group[name] = self._tensors[index, name].fill_(float(value))
            if is_capturing(device.type):
                for name in ("lr", "betas"):
                    if any(tensor.device != device for tensor in tensors_in(group.get(name))):
                        raise ValueError(
                            f"A CUDA graph cannot read {name} from another device. Create it on {device}."
                        )
