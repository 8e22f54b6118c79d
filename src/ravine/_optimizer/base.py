"""The base class: PyTorch's contract for groups, copies and checkpoints."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from ravine._engine import named
from ravine._engine.counts import Clock
from ravine._optimizer import added, adoption, checkpoint, regrouping, zero
from ravine._optimizer.backward import take_over
from ravine._optimizer.capture import Capturable
from ravine._optimizer.options import parse_flag
from ravine._optimizer.peers.exporting import export
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.settings import (
    Group,
    check_shared,
    params_of,
    parsed,
    warn_of_misspelt_keys,
    with_own_tensors,
)
from ravine._optimizer.steps import PARTIAL_STEP, SteppingOptimizer


class RuleOptimizer(SteppingOptimizer):
    # Arguments that only set other options' defaults, and so mean nothing in a group.
    _presets: ClassVar[tuple[str, ...]] = ()
    # The family of rules that advice counts it in.
    _kind: ClassVar[str] = "other"
    # The class that has the transforms, and the other package's optimizer that it follows.
    _declared_by: ClassVar[type["RuleOptimizer"]]
    _reference: ClassVar[Reference | None] = None
    # The option whose value a running value starts at.
    _starts_at: ClassVar[Mapping[str, str]] = {}
    # Sorts a module's parameters into groups, for a rule that treats them differently.
    _route: ClassVar[Callable[[nn.Module, Mapping[str, Any]], list[Group]] | None] = None

    def _note_routing(self, model: Any, groups: Sequence[Group] | None = None) -> None:
        """Called with the module whose parameters were routed, and the groups that they came in."""
        if self._name == "Muon" and isinstance(model, nn.Module):
            self._former_groups = regrouping.former_groups(model, groups)

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Takes `params` and a value for every option."""
        skipped = ("params", *self._presets)
        given = {k: v for k, v in arguments.items() if k not in skipped}
        defaults = with_own_tensors(parsed(given, self._parsers()), given) | self._marks()
        self._backward = None
        self._clock = Clock()
        self._set_capturable(given)
        with zero.own_groups(self, adoption.unless_of_an_optimizer(arguments["params"])) as params:
            self._forget_plans()
            super().__init__(params, defaults)

    def _marks(self) -> Group:
        return {
            added.ADDED_KEY: added.NONE_ADDED,
            checkpoint.RULE_KEY: self._name,
            checkpoint.VERSION_KEY: checkpoint.FORMAT_VERSION,
        }

    def _set_capturable(self, options: Mapping[str, Any]) -> None:
        """It is no part of a checkpoint, and holds for the whole optimizer if any group asks for it."""
        if not self._capturable and parse_flag("capturable", options.get("capturable", False)):
            counted = (name for name, start in self._running.items() if not isinstance(start, bool))
            self._capturable = Capturable(("lr", *counted))
            self._forget_plans()

    def __getstate__(self) -> dict[str, Any]:
        own = {"steps": int(self._clock.steps), "capturable": bool(self._capturable)}
        states = defaultdict(dict, {param: named.stored(each) for param, each in self.state.items()})
        return super().__getstate__() | own | {"state": states}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {key: value for key, value in state.items() if key not in ("capturable", "steps")}
        )
        self.__dict__.setdefault("_clock", Clock(state.get("steps", 0)))
        self.__dict__.setdefault("_backward", None)
        self._set_capturable(state)
        self.defaults.pop("differentiable", None)  # torch has just added it
        self._forget_plans()
        self._all_groups = self.param_groups
        for group in self.param_groups if "steps" in state else ():  # in a copy
            for param in filter(self.state.get, group["params"]):
                named.add_names(self.state[param], self._layout(param, group), self._clock)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, Mapping):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        written = adoption.as_written(param_group)
        if presets := [name for name in self._presets if name in written]:
            raise ValueError(f"{presets[0]} cannot be set for one group. Pass it to the constructor.")
        warn_of_misspelt_keys(written, {**self._parsers(), **self._marks()})
        first = self.param_groups[0] if self.param_groups else self.defaults
        shared = {name: first[name] for name in ("max_grad_norm", *self._shared)}
        group = {**self.defaults, **shared, **written, **self._marks()}
        group.setdefault("decay_base_lr", group.get("initial_lr", group["lr"]))
        group = with_own_tensors(parsed(self._start(group) | group, self._parsers()), group)
        self._check_group(group)
        check_shared([shared, group], shared, "Pass it to the constructor, not to a group.")
        super().add_param_group(group)
        try:
            self._check_parameters(group)
            self._complete_group(group, written)
            group.update(with_own_tensors(parsed(group, self._parsers()), group))
        except ValueError:
            self.param_groups.pop()
            raise
        adoption.adopt(self, param_group, written, self._running.keys())
        take_over(self)
        self._places, self._all_groups = {}, self.param_groups
        self._set_capturable(written)

    @staticmethod
    def _complete_group(group: Group, written: Group) -> None:
        """May change or refuse a new group, which has its parameters and its defaults by now."""

    def _check_parameters(self, group: Group) -> None:
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError(
                "A parameter is listed twice, and would be updated twice. For tied weights, pass "
                "model.parameters(), which lists each once."
            )

    def _start(self, group: Group) -> Group:
        """The running values of a group that is being added."""
        if self._shares_running and self.param_groups:
            return {name: self.param_groups[0][name] for name in self._running}
        return {**self._running, **{name: group[option] for name, option in self._starts_at.items()}}

    def effective_lr(self) -> list[float]:
        """Returns each group's next step size: its lr, or `d * lr` where the optimizer estimates `d`."""
        return [float(group["lr"]) * float(group.get("d", 1.0)) for group in self.param_groups]

    def state_dict(self) -> dict[str, Any]:
        if self._early.params and self._early.params >= {id(p) for p in params_of(self) if p.requires_grad}:
            self._end_step()
        if self._is_partial:
            warnings.warn(PARTIAL_STEP, RuntimeWarning, stacklevel=2)
        elif self._early.params:
            warnings.warn(
                "Parameters have stepped one by one, and step() has not ended that step, so others may "
                "not have. Take the checkpoint after step().",
                RuntimeWarning,
                stacklevel=2,
            )
        with self.register_state_dict_post_hook(checkpoint.in_saved_form, prepend=True):
            return super().state_dict()

    def export_state_dict(self, *, decay_scaling: str | None = None, to: str | None = None) -> dict[str, Any]:
        """Returns a copy of the state in the layout of the reference implementation, for that package to
        load.

        Args:
            decay_scaling: "schedule" writes the layout of Composer and llm-foundry.
            to: "bitsandbytes" writes that package's layout, with its 8-bit codes if the state is
                quantized.

        Raises:
            ValueError: The other package lacks an option that is in use.
        """
        return export(self, decay_scaling, to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load(self, state_dict, super().load_state_dict)
