"""The base class: PyTorch's contract for groups, copies and checkpoints."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from ravine._engine import named, state
from ravine._engine.counts import Clock
from ravine._engine.layout import Layout
from ravine._optimizer import added, adoption, checkpoint, zero
from ravine._optimizer.backward import take_over
from ravine._optimizer.capture import Capturable
from ravine._optimizer.options import parse_flag
from ravine._optimizer.peers.exporting import export
from ravine._optimizer.settings import (
    Group,
    check_shared,
    params_of,
    parsed,
    warn_of_misspelt_keys,
    with_own_tensors,
    without_tensors,
)
from ravine._optimizer.steps import TORN, SteppingOptimizer


class RuleOptimizer(SteppingOptimizer):
    """What rules derive from. Each also supplies a signature, and the hooks of `SteppingOptimizer`."""

    _name: ClassVar[str]
    # Arguments that only set other options' defaults, and so mean nothing in a group.
    _presets: ClassVar[tuple[str, ...]] = ()
    # Options that came after the rule's first release, each with the value that earlier releases behaved by.
    _added: ClassVar[Mapping[str, Any]] = {}

    def _check_group(self, group: Group) -> None:
        """Refuses options that do not go together."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("ravine._rules."):  # A user's subclass shares its parent's checkpoints.
            cls._name = cls.__name__

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Takes the `locals()` of a rule's constructor."""
        skipped = ("self", "params", "__class__", *self._presets)
        given = {k: v for k, v in arguments.items() if k not in skipped}
        defaults = with_own_tensors(parsed(given, self._parsers()), given) | self._marks()
        self._backward = None
        self._clock = Clock()
        self._forget_plans()
        self._set_capturable(given)
        with zero.own_groups(self, adoption.unless_of_an_optimizer(arguments["params"])) as params:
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
        group = {**self._defaults_for(written), **shared, **written, **self._marks()}
        group.setdefault("decay_base_lr", group.get("initial_lr", group["lr"]))
        group = with_own_tensors(parsed(self._start(group) | group, self._parsers()), group)
        self._check_group(group)
        check_shared([shared, group], shared, "Pass it to the constructor, not to a group.")
        super().add_param_group(group)
        try:
            self._check_parameters(group)
        except ValueError:
            self.param_groups.pop()
            raise
        adoption.adopt(self, param_group, written, self._running.keys())
        take_over(self)
        self._places, self._all_groups = {}, self.param_groups
        self._set_capturable(written)

    def _defaults_for(self, written: Group) -> Group:
        return self.defaults

    def _check_parameters(self, group: Group) -> None:
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError(
                "A parameter is listed twice, and would be updated twice. For tied weights, pass "
                "model.parameters(), which lists each once."
            )

    def _start(self, group: Group) -> Group:
        """The running values of a group that is being added."""
        return dict(self._running)

    def effective_lr(self) -> list[float]:
        """Each group's step size for the next step: `d * lr` for the rules that find their own."""
        return [float(group["lr"]) * float(group.get("d", 1.0)) for group in self.param_groups]

    def _plain(self, group: Group) -> Group:
        """A copy in which options and running values are numbers, which no later step changes."""
        kinds = {name: type(self._running.get(name, 0.0)) for name in group.keys() & self._parsers().keys()}
        return group | {name: without_tensors(group[name], kind) for name, kind in kinds.items()}

    def _layout(self, param: Tensor, group: Group) -> Layout:
        return Layout(self._rule, self._traits(group), param)

    def _decoded_state(self, param: Tensor) -> state.StateDict:
        """A copy of a parameter's state with `step` and plain floats, whatever format it is kept in."""
        if "step" not in (own := self.state.get(param, {})):
            return {}
        layout = self._layout(param, self.param_groups[self._place(param)[0]])
        return {"step": int(own["step"]), **state.decoded(own, layout, layout.precision)}

    def state_dict(self) -> dict[str, Any]:
        if self._early.params and self._early.params >= {id(p) for p in params_of(self) if p.requires_grad}:
            self._end_step()
        if self._is_torn:
            warnings.warn(TORN, RuntimeWarning, stacklevel=2)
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
        """A copy of the state as the package that this rule follows saves it, for that package to load.

        `decay_scaling="schedule"` is for Composer and llm-foundry. `to="bitsandbytes"` writes that package's
        layout, with its 8-bit codes if the state is quantized. What the package could not continue from is
        refused.
        """
        return export(self, decay_scaling, to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load(self, state_dict, super().load_state_dict)


class NamedLikeTorchs(RuleOptimizer):
    """For the rules whose class has the name of one in `torch.optim`.

    LightningCLI looks a bare `AdamW` up among all subclasses of Optimizer, and refuses it if there are two.
    It does not look below a local class, so with this base the name stays torch's once ravine is imported.
    """

    __qualname__ = "ravine.<locals>.NamedLikeTorchs"
