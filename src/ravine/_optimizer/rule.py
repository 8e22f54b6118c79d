"""All that an optimizer knows about its rule."""

import difflib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ravine._compiler.trace import Traits
from ravine._optimizer.added import marks_of
from ravine._optimizer.declarations import Option, Running
from ravine._optimizer.language.chain import Chain
from ravine._optimizer.options import Parser, optional
from ravine._optimizer.reference import Reference
from ravine._optimizer.settings import Group, GroupSettings, tensors_in, without_tensors
from ravine._runtime.layout import Layout
from ravine._runtime.saved_form import StateDict, packed
from ravine._runtime.store import decoded

Alias = Callable[[Any, Group], Group]


@dataclass(frozen=True, eq=False)
class Rule:
    """The docstring of `rules.Optimizer` describes the fields that a rule declares."""

    name: str  # in checkpoints
    arguments: Mapping[str, Option]  # of the constructor, after `params`
    positional: tuple[str, ...]
    parsers: Mapping[str, Parser]  # for all that a group holds
    chain: Chain = field(default_factory=Chain)
    kind: str = "other"
    fixed: Mapping[str, Any] = field(default_factory=dict)
    presets: tuple[str, ...] = ()
    aliases: Mapping[str, Alias] = field(default_factory=dict)
    reference: Reference | None = None
    prepare: Callable[[dict[str, Any]], None] | None = None
    after_init: Callable[[Any], None] | None = None
    check: Callable[[Group], None] | None = None
    complete: Callable[[Group, Group], None] | None = None
    before_step: Callable[[Iterable[Group]], None] | None = None
    observe: Callable[[Group, Group], bool | None] | None = None
    route: Callable[[nn.Module, Mapping[str, Any]], list[Group]] | None = None

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.arguments.items()}

    @functools.cached_property
    def running(self) -> dict[str, Running]:
        return {name: each for name, each in self.chain.declared.items() if isinstance(each, Running)}

    @functools.cached_property
    def shares_running(self) -> bool:
        return any(value.for_all_groups for value in self.running.values())

    @functools.cached_property
    def shared(self) -> tuple[str, ...]:
        """The options that steer the whole optimizer, and so cannot differ between groups."""
        return "max_grad_norm", *(name for name, each in self.chain.options.items() if each.for_all_groups)

    @functools.cached_property
    def added(self) -> dict[str, Any]:
        """The options that came after the rule's first release, each with the value that held before."""
        return {name: option.default for name, option in self.chain.options.items() if option.added_later}

    def type_of(self, name: str) -> type:
        """Of a number that a group may hold in a tensor."""
        start = self.running[name].start if name in self.running else 0.0
        return float if isinstance(start, str) else type(start)

    def parsed(self, name: str, value: Any) -> Any:
        """An argument for `prepare`. A default may be a mere marker, and a tensor stays its owner's."""
        option = self.arguments[name]
        if tensors_in(value) or (isinstance(value, str) and value == option.default):
            return value
        return (optional(option.parse) if option.default is None else option.parse)(name, value)

    def warn_of_misspelt_keys(self, group: Group) -> None:
        for key in group.keys() - (known := {*self.parsers, *self.aliases, *marks_of(self.name)}):
            if near := difflib.get_close_matches(str(key), known, n=1, cutoff=0.85):
                warnings.warn(f"The group key {key!r} has no effect. Did you mean {near[0]!r}?", stacklevel=6)

    def settings(self, capturable: bool = False) -> GroupSettings:
        return GroupSettings(self.parsers, self.chain.switches, self.running, capturable)

    def traits(self, group: Group) -> Traits:
        return self.settings().read(group).traits

    def plain(self, group: Group) -> Group:
        """A copy in which options and running values are numbers, which no later step changes."""
        names = group.keys() & self.parsers.keys()
        return group | {name: without_tensors(group[name], self.type_of(name)) for name in names}

    def layout(self, param: Tensor, group: Group) -> Layout:
        return Layout(self.chain, self.traits(group), param)

    def decoded(self, state: Mapping[str, Any], param: Tensor, group: Group) -> StateDict:
        """A copy of a parameter's state with `step` and plain floats, whatever format it is kept in."""
        if "step" not in state:
            return {}
        saved, layout = packed(state), self.layout(param, group)
        return {"step": int(state["step"])} | {name: decoded(saved, name, layout) for name in layout.states}
