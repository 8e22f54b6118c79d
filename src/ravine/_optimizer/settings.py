"""Reads a parameter group's options: when it is added, and again on every step."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ravine._backends.interface import Scalar
from ravine._compiler.trace import Traits, Varying
from ravine._optimizer.declarations import IMPLEMENTATION, SHARED, Option, Running
from ravine._optimizer.options import FINITE, NON_NEGATIVE, Parser, parse_flag, parse_number, whole
from ravine._runtime.host import leaves_of

Group = dict[str, Any]

COMMON_OPTIONS: dict[str, Parser] = {
    **{name: each.parse for name, each in SHARED.items() if name not in IMPLEMENTATION},
    "decay_base_lr": NON_NEGATIVE,
}
IMPLEMENTATION_OPTIONS = {name: each.parse for name, each in IMPLEMENTATION.items()}
# They may lie on the parameters' device, where a step reads them without waiting, as may running values.
_DEVICE_OPTIONS = ("lr", "betas")
_IMMUTABLE = frozenset((float, int, bool, str, type(None)))


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def tensors_in(value: Any) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def without_tensors(value: Any, kind: type = float) -> Any:
    if isinstance(value, Tensor):
        return kind(value.item())
    return tuple(map(without_tensors, value)) if tensors_in(value) else value


def parsed(group: Mapping[str, Any], parsers: Mapping[str, Parser]) -> Group:
    """A copy with plain, checked values. Keys that others have added stay as they are."""
    for name in group.keys() & IMPLEMENTATION_OPTIONS.keys():
        IMPLEMENTATION_OPTIONS[name](name, group[name])
    return {
        name: parsers[name](name, value) if name in parsers else value
        for name, value in group.items()
        if name not in IMPLEMENTATION_OPTIONS
    }


def with_given_tensors(group: Group, given: Mapping[str, Any]) -> Group:
    """Puts numbers that were given as tensors back, since their owner may change them in place."""
    tensors = {
        name: value if isinstance(value, Tensor) else tuple(value)
        for name, value in given.items()
        if tensors_in(value) and type(group.get(name)) in (float, tuple) and name != "decay_base_lr"
    }
    return group | tensors


def check_shared(groups: Sequence[Group], names: Iterable[str], remedy: str) -> None:
    for name in names:
        for group in groups[1:]:
            pair = groups[0][name], group[name]
            if pair[0] is not pair[1] and not any(map(tensors_in, pair)) and pair[0] != pair[1]:
                raise ValueError(
                    f"{name} steers the whole optimizer, but is {pair[0]} and {pair[1]}. {remedy}"
                )


def _never_negative(name: str, value: Any) -> float:
    """A run that has diverged may hold NaN."""
    if (number := float(value)) < 0:
        raise ValueError(f"{name} is {number}, which no step can give. Leave it as the optimizer set it.")
    return number


def parsers_of(declared: Mapping[str, Any]) -> dict[str, Parser]:
    """For all that a group holds: the options, and then the running values."""
    parsers = COMMON_OPTIONS | {name: x.parse for name, x in declared.items() if isinstance(x, Option)}
    by_type: dict[type, Parser] = {bool: parse_flag, int: whole(0)}
    for name, running in declared.items():
        if isinstance(running, Running):
            as_float = (lambda _, value: float(value)) if running.is_signed else _never_negative
            parsers[name] = by_type.get(type(running.start), as_float)
    return parsers


def _trait(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    return Varying(len(value) if isinstance(value, tuple) else 0)


def _is_immutable(value: Any) -> bool:
    return _IMMUTABLE.issuperset(map(type, value if type(value) is tuple else (value,)))


class GroupSettings:
    """One group's values as the kernels need them. Only what may have changed is parsed again."""

    def __init__(
        self,
        parsers: Mapping[str, Parser],
        switches: Callable[[Group], dict[str, Any]],
        running: Iterable[str] = (),
        capturable: bool = False,
    ) -> None:
        # A schedule may end a rounding error below zero.
        self._parsers: dict[str, Parser] = {**parsers, "lr": FINITE}
        self._switches = switches
        self._may_stay, self._capturable = {*_DEVICE_OPTIONS, *running}, capturable
        self._pick = itemgetter(*parsers)
        self._lr_place = list(self._parsers).index("lr")
        self._seen: list[Any] = [self] * len(parsers)  # itself where a value is to be read again
        self._option_traits: Group = {}
        self._switched: Group | None = None
        self.values: Group = {}
        self.leaves: dict[tuple[Any, ...], Scalar] = {}
        self.traits: Traits = ()

    def _on_device(self, name: str, value: Any) -> Any:
        """The value with its tensors unread, or None if the host is to read it."""
        tensors = tensors_in(value) if name in self._may_stay else []
        if not any(self._capturable or not tensor.is_cpu for tensor in tensors):
            return None
        is_pair = isinstance(value, tuple | list)
        if any(tensor.numel() != 1 for tensor in tensors) or is_pair != (name == "betas"):
            return None  # for the parser to refuse
        items = tuple(
            item.detach().view(()) if isinstance(item, Tensor) else parse_number(name, item)
            for item in (value if is_pair else [value])
        )
        return items if is_pair else items[0]

    def _has_only_new_lr(self, found: Sequence[Any]) -> bool:
        """Takes what a scheduler does on every step, in a fraction of the time."""
        seen, lr = self._seen.copy(), found[self._lr_place]
        if not (type(lr) is type(seen[self._lr_place]) is float and math.isfinite(lr)):
            return False
        seen[self._lr_place], values = lr, self.values | {"lr": lr}
        if not all(map(is_, found, seen)) or self._switches(values) != self._switched:
            return False
        self.values, self._seen, self.leaves["option", "lr", None] = values, seen, np.float64(lr)
        return True

    def read(self, group: Group) -> "GroupSettings":
        found = self._pick(group)
        if all(map(is_, found, self._seen)):
            return self
        if self._has_only_new_lr(found):
            return self
        changed, seen = {}, list(found)
        for place, (name, value, old) in enumerate(zip(self._parsers, found, self._seen, strict=True)):
            if value is old:
                continue
            if not _is_immutable(value):
                seen[place] = self
                if (unread := self._on_device(name, value)) is not None:
                    changed[name] = unread
                    continue
            changed[name] = self._parsers[name](name, value)
        self.values, self._seen = self.values | changed, seen
        self.leaves |= leaves_of("option", changed)
        option_traits = self._option_traits | {name: _trait(value) for name, value in changed.items()}
        if (option_traits, switched := self._switches(self.values)) != (self._option_traits, self._switched):
            self._option_traits, self._switched = option_traits, switched
            self.traits = (*option_traits.items(), *switched.items())
        return self
