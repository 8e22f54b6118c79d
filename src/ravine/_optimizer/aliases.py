"""Group keys that other implementations of a rule read on every step, such as Composer's `initial_lr`."""

from collections.abc import Container, Iterable, Mapping, MutableMapping
from operator import is_
from typing import Any

from torch import Tensor

from ravine._optimizer.declarations import IMPLEMENTATION
from ravine._optimizer.reference import PEERS
from ravine._optimizer.rule import Alias, Rule
from ravine._optimizer.settings import Group, parsed, tensors_in
from ravine._runtime.counts import checked
from ravine._runtime.saved_form import StateDict


def _is_same(first: Any, second: Any) -> bool:
    return first is second or not (tensors_in(first) or tensors_in(second) or first != second)


class Aliases:
    """Turns each new value under such a key into the rule's options, or refuses it."""

    def __init__(self, rule: Rule, arguments: Mapping[str, Any], stated: Container[str] = ()) -> None:
        """Takes the constructor's arguments. A wrapper may copy the `stated` ones into the groups."""
        peers = [peer for peer in PEERS if rule.name in peer.keys("rules")]
        self._rule, self._aliases = rule, dict[str, Alias]()
        if "decay_base_lr" not in arguments:
            self._aliases["initial_lr"] = lambda lr, group: {"decay_base_lr": lr}
        self._aliases |= rule.aliases
        self._usual: dict[str, Any] = dict.fromkeys(self._aliases)
        self._usual |= {key: False for peer in peers for key in peer.keys("off") if key not in IMPLEMENTATION}
        self._usual |= {
            key: arguments[key] for key in rule.presets if key in stated or key not in rule.aliases
        }
        self._usual |= {"step": None} if any(peer.step == "group" for peer in peers) else {}
        self._seen: dict[int, tuple[Group, list[Any], dict[str, Any]]] = {}

    def start(self, groups: Iterable[Group]) -> None:
        self._seen.clear()
        for group in groups:
            self.note(group)

    def note(self, group: Group) -> None:
        """Takes what the group holds now as applied."""
        *_, usual = self._seen.get(id(group), (self._usual | {"initial_lr": group["lr"]},))
        known = usual | {key: group[key] for key in self._usual if key in group}
        self._seen[id(group)] = group, list(map(group.get, self._usual)), known

    def translated(self, group: Group, values: Mapping[str, Any]) -> Group:
        """The options that these of the group's values stand for."""
        changes: Group = {}
        for key in (key for key in self._usual if key in values and key != "step"):
            if key in self._aliases:
                parse = self._rule.arguments[key].parse if key in self._rule.presets else lambda _, x: x
                changes |= self._aliases[key](parse(key, values[key]), group | changes)
            elif key in self._rule.presets:
                raise ValueError(f"{key} cannot be set for one group. Pass it to the constructor.")
            elif values[key]:
                raise ValueError(f"ravine's {self._rule.name} has no {key}=True. Remove it from the group.")
        return parsed(changes, self._rule.parsers)

    def apply(self, group: Group, states: MutableMapping[Tensor, StateDict]) -> None:
        if group.keys().isdisjoint(self._usual):
            return
        _, found, known = self._seen.get(id(group)) or (group, [self], self._usual)
        if all(map(is_, map(group.get, self._usual), found)):
            return
        present = {key: value for key in self._usual if (value := group.get(key)) is not None}
        changed = {key: value for key, value in present.items() if not _is_same(value, known[key])}
        group.update(self.translated(group, changed))
        if "step" in present:  # The other counts a group's steps, and we each parameter's.
            count = checked(group["step"])
            for param in filter(states.get, group["params"]):
                states[param]["step"] = count
            del group["step"]
        self.note(group)
