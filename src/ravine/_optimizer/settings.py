"""Reads a parameter group's options: when it is added, and again on every step."""

import difflib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

from ravine._backends.select import BACKENDS
from ravine._engine.trace import Traits, Varying
from ravine._formats.roles import STATE_FORMATS, WEIGHT_ROUNDINGS
from ravine._optimizer.added import ADDED_KEY, AddedOptions
from ravine._optimizer.options import (
    FINITE,
    NON_NEGATIVE,
    Parser,
    Range,
    one_of,
    optional,
    parse_flag,
    refused,
    whole,
)

Group = dict[str, Any]

COMMON_OPTIONS: dict[str, Parser] = {
    "lr": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "state_format": one_of(*STATE_FORMATS),
    "weight_rounding": one_of(*WEIGHT_ROUNDINGS),
    "decay_scaling": one_of("lr", "schedule"),
    "decay_base_lr": NON_NEGATIVE,
    "max_grad_norm": optional(Range(0, ends="(]")),
    "backend": one_of(*BACKENDS),
    ADDED_KEY: AddedOptions(),
}
# Arguments of the peers' signatures that are checked and then dropped: `backend` does their job.
IMPLEMENTATION_OPTIONS: dict[str, Parser] = {
    "foreach": optional(parse_flag),
    "fused": optional(parse_flag),
    "use_triton": parse_flag,
    "fsdp_in_use": parse_flag,
    "differentiable": refused("the kernels write past autograd. Use torch.optim for this."),
    "capturable": refused("step counts and pointer tables live on the host. Step outside the CUDA graph."),
}


def parsed(group: Mapping[str, Any], parsers: Mapping[str, Parser]) -> Group:
    """A copy with plain, checked values. Keys that others have added stay as they are."""
    for name in group.keys() & IMPLEMENTATION_OPTIONS.keys():
        IMPLEMENTATION_OPTIONS[name](name, group[name])
    result = {
        name: parsers[name](name, value) if name in parsers else value
        for name, value in group.items()
        if name not in IMPLEMENTATION_OPTIONS
    }
    if ADDED_KEY in result:
        cast(AddedOptions, parsers[ADDED_KEY]).pack(result)
    return result


def warn_of_misspelt_keys(group: Mapping[str, Any], parsers: Mapping[str, Parser]) -> None:
    for key in group.keys() - parsers.keys():
        if nearest := difflib.get_close_matches(str(key), parsers, n=1, cutoff=0.85):
            warnings.warn(f"The group key {key!r} has no effect. Did you mean {nearest[0]!r}?", stacklevel=4)


def running_parsers(start: Mapping[str, Any]) -> dict[str, Parser]:
    """For the values that a rule keeps in its groups. A run that has diverged may hold NaN there."""
    by_type: dict[type, Parser] = {bool: parse_flag, int: whole(0), float: lambda name, value: float(value)}
    return {name: by_type[type(value)] for name, value in start.items()}


def _trait(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    return Varying(len(value) if isinstance(value, tuple) else 0)


class Settings:
    """One group's values as the kernels need them. Only what has changed is parsed again."""

    def __init__(self, parsers: Mapping[str, Parser], switches: Callable[[Group], dict[str, Any]]) -> None:
        # A schedule may end a rounding error below zero.
        self._parsers: dict[str, Parser] = {**parsers, "lr": FINITE}
        self._switches, self._added = switches, cast(AddedOptions, parsers[ADDED_KEY])
        self._parsed: Group = dict.fromkeys(parsers, self)
        self._own_traits: Traits = ()
        self.values: Group = {}
        self.traits: Traits = ()

    def read(self, group: Group) -> "Settings":
        if self._added.names:
            self._added.pack(group)
        changed = {
            name: self._parsers[name](name, group[name])
            for name, old in self._parsed.items()
            if type(new := group[name]) is not type(old) or new != old
        }
        if changed:
            is_reshaped = any(
                type(new) is not float or type(self._parsed[n]) is not float for n, new in changed.items()
            )
            self._parsed |= changed
            self.values = values = dict(self._parsed)
            values |= self._added.unpacked(values.pop(ADDED_KEY))
            if is_reshaped:
                self._own_traits = tuple((name, _trait(value)) for name, value in values.items())
            if values["decay_scaling"] == "schedule":
                values["weight_decay"] /= values["decay_base_lr"] or values["lr"] or 1
            self.traits = self._own_traits + tuple(self._switches(values).items())
        return self
