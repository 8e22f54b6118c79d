"""Reads another package's checkpoint as one of ours."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ravine._optimizer.peers.decay import read_decay
from ravine._optimizer.peers.recognition import flattened, recognise
from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict


class Foreign:
    """Refuses a checkpoint that this optimizer's rule cannot continue. Leaves both as they are."""

    def __init__(self, rule: Rule, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        self._rule, self._optimizer = rule, optimizer
        self._groups: list[Group] = list(saved["param_groups"])
        self._by_key = {key: state for key, nested in saved["state"].items() if (state := flattened(nested))}
        self._states = [
            [self._by_key[key] for key in group["params"] if key in self._by_key] for group in self._groups
        ]
        tags = {key for group in optimizer.param_groups for key in group} - rule.parsers.keys()
        every_state = [state for states in self._states for state in states]
        self._peer = recognise(rule.name, self._groups, every_state, tags)
        for group, states in zip(self._groups, self._states, strict=True):
            # Where a peer does not count, all that matters is that the first step is past.
            for state in states:
                state.setdefault("step", group.get("step", 1))

    def groups(self) -> list[Group]:
        """With our options. Those that the peer says nothing about are left out."""
        peer, optimizer, result = self._peer, self._optimizer, []
        for saved, states, live in zip(self._groups, self._states, optimizer.param_groups, strict=True):
            if flags := [name for name in peer.keys("off") if saved.get(name)]:
                raise ValueError(
                    f"{peer.name} ran with {flags[0]}=True, which ravine's {self._rule.name} cannot honour. "
                    f"To go on without it, set it to False in the checkpoint's param_groups."
                )
            shared = {name: value for name, value in self._groups[0].items() if name in peer.keys("shared")}
            group = {**peer.implied, **saved, **shared}
            group |= (options := peer.read_options(group, states, live))
            group |= read_decay(peer, group, live, optimizer.defaults) | options
            theirs = {*peer.keys("options"), *peer.inert, "step"} - self._rule.parsers.keys()
            theirs.add("state_format")  # A mere tag there.
            result.append({name: value for name, value in group.items() if name not in theirs})
        if divergence := peer.divergence(self._groups, self._states):
            warnings.warn(f"Training will not go on quite as under {peer.name}: {divergence}", stacklevel=2)
        return result

    def state(self, key: Any, param: Tensor, group: Group) -> StateDict:
        """One parameter's state under our keys, decoded only now so that one tensor at a time is."""
        return self._peer.read_state(self._by_key[key], param, group) if key in self._by_key else {}
