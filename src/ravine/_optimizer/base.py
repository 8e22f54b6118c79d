"""The base class: PyTorch's optimizer contract around the engine."""

import contextlib
import functools
import itertools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ravine._engine import state
from ravine._engine.layout import Layout, dtype_name
from ravine._engine.plan import Batch, Planner, Reports, totals
from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._formats.roles import precision
from ravine._optimizer import added, checkpoint, zero
from ravine._optimizer.backward import BackwardHooks, check_steps_alone
from ravine._optimizer.interrupts import interrupts_deferred
from ravine._optimizer.metrics import MonitorMetrics
from ravine._optimizer.options import Parser, whole
from ravine._optimizer.peers.exporting import export
from ravine._optimizer.settings import (
    COMMON_OPTIONS,
    Group,
    Settings,
    parsed,
    running_parsers,
    warn_of_misspelt_keys,
)

_grad = operator.attrgetter("grad")


class RuleOptimizer(MonitorMetrics):
    """A rule supplies a signature, `_options` and `_rule`; the other hooks are for those that need them."""

    _name: ClassVar[str]
    _options: ClassVar[Mapping[str, Parser]] = {}
    # Values that the rule keeps in its groups, as they start. `_combine` moves them on.
    _running: ClassVar[Mapping[str, Any]] = {}
    # Options that steer the whole optimizer, and so cannot differ between groups.
    _shared: ClassVar[tuple[str, ...]] = ()
    # Arguments that only set other options' defaults, and so mean nothing in a group.
    _presets: ClassVar[tuple[str, ...]] = ()
    _zero: zero.Zero | None = None

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        """Stores one parameter's new state, and returns its new weight."""
        raise NotImplementedError

    @staticmethod
    def _switches(group: Group) -> dict[str, Any]:
        """Facts about a group's numbers that the rule branches on. A change of one recompiles."""
        return {}

    def _check_group(self, group: Group) -> None:
        """Refuses options that do not go together."""

    def _combine(self, groups: Sequence[Group], totals: Mapping[str, float]) -> Sequence[Group]:
        """Each group's new running values, given the sums that the rule reported."""
        return [{} for _ in groups]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("ravine._rules."):  # A user's subclass shares its parent's checkpoints.
            cls._name = cls.__name__

    @classmethod
    @functools.cache
    def _parsers(cls) -> dict[str, Parser]:
        return {**COMMON_OPTIONS, **cls._options, **running_parsers(cls._running)}

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Takes the `locals()` of a rule's constructor."""
        skipped = ("self", "params", "__class__", *self._presets)
        given = {k: v for k, v in arguments.items() if k not in skipped}
        defaults = parsed(given | {added.ADDED_KEY: added.NONE_ADDED}, self._parsers())
        defaults |= {checkpoint.RULE_KEY: self._name, checkpoint.VERSION_KEY: checkpoint.FORMAT_VERSION}
        self._backward: BackwardHooks | None = None
        self._forget_plans()
        with zero.own_groups(self, arguments["params"]) as params:
            super().__init__(params, defaults)

    def _forget_plans(self) -> None:
        self._planner = Planner(self._rule, self._zero)
        self._settings: dict[int, Settings] = defaultdict(
            functools.partial(Settings, self._parsers(), self._switches)
        )
        self._places: dict[int, tuple[int, int, int]] = {}
        self._early_reports: Reports = defaultdict(list)
        self._is_torn = self._is_under_way = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch has just added it
        self.__dict__.setdefault("_backward", None)
        self._forget_plans()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, Mapping):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        if presets := [name for name in self._presets if name in param_group]:
            raise ValueError(f"{presets[0]} cannot be set for one group. Pass it to the constructor.")
        warn_of_misspelt_keys(param_group, self._parsers())
        first = self.param_groups[0] if self.param_groups else self.defaults
        shared = {name: first[name] for name in ("max_grad_norm", *self._shared)}
        group = {**self.defaults, **shared, **param_group}
        group.setdefault("decay_base_lr", group.get("initial_lr", group["lr"]))
        group = parsed(self._start(group) | group, self._parsers())
        self._check_group(group)
        for name, value in shared.items():
            if group[name] != value:
                raise ValueError(
                    f"{name} steers the whole optimizer. Pass it to the constructor, not to a group."
                )
        super().add_param_group(group)
        if len(set(map(id, group["params"]))) < len(group["params"]):
            self.param_groups.pop()
            raise ValueError(
                "A parameter is listed twice, and would be updated twice. For tied weights, pass "
                "model.parameters(), which lists each once."
            )
        self._places = {}

    def _start(self, group: Group) -> Group:
        """The running values of a group that is being added."""
        return dict(self._running)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    @_disable_dynamo
    def _step_all(self) -> None:
        groups = self.param_groups
        settings = [self._settings[index].read(group) for index, group in enumerate(groups)]
        params = list(itertools.chain.from_iterable(group["params"] for group in groups))
        counts = tuple(len(group["params"]) for group in groups)
        batch = Batch(params, list(map(_grad, params)), counts, tuple(s.traits for s in settings))
        values = [s.values for s in settings]
        self._check_step(values)
        with torch.no_grad():
            plan, steps = self._planner.prepare(batch, self.state)

            @functools.cache
            def changes() -> Sequence[Group]:
                return self._combine(values, totals(plan.reports(), self._early_reports))

            with self._writing():
                plan.run(steps, values, functools.cache(lambda: list(map(dict.__or__, values, changes()))))
                for group, change in zip(groups, changes(), strict=True):
                    group.update(change)
                self._early_reports.clear()
                self._is_under_way = False
        if self._backward:
            self._backward.begin_step(self)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """If the block does not reach its end, checkpoints say so until another is loaded."""
        with interrupts_deferred():
            was_torn, self._is_torn = self._is_torn, True
            yield
            self._is_torn = was_torn

    def _check_step(self, groups: Sequence[Group]) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A step cannot be captured in a CUDA graph: its counts and pointer tables live on the host. "
                "Capture the forward and backward passes, and call step() outside."
            )

    def _place(self, param: Tensor) -> tuple[int, int]:
        """The parameter's group, and its number among all parameters."""
        index, offset, number = self._places.get(id(param), (0, 0, 0))
        if not any(known is param for known in self.param_groups[index]["params"][offset : offset + 1]):
            self._places = {}
        if not self._places:
            numbers = itertools.count()
            self._places = {
                id(known): (index, offset, next(numbers))
                for index, group in enumerate(self.param_groups)
                for offset, known in enumerate(group["params"])
            }
        if id(param) not in self._places:
            raise ValueError("This parameter is not one of the optimizer's. Add it with add_param_group().")
        index, _, number = self._places[id(param)]
        return index, number

    @_disable_dynamo
    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        """Updates one parameter now, as OneTrainer's hooks ask. Free its gradient; end with `step()`.

        `group` and `i` say where the parameter is, which the optimizer knows by itself.
        """
        check_steps_alone(self, p)
        index, number = self._place(p)
        settings = self._settings[index].read(self.param_groups[index])
        values = [settings.values]
        self._check_step(values)
        with torch.no_grad():
            plan, steps = self._planner.prepare(
                Batch([p], [p.grad], (1,), (settings.traits,), number), self.state
            )
            with self._writing():
                self._is_under_way = True
                # The other parameters' sums are not in yet, so values that depend on them stay as they are.
                plan.run(steps, values, lambda: [values[0] | self._combine(values, totals())[0]])
                for name, sums in plan.reports().items():
                    self._early_reports[name] += [part.clone() for part in sums]

    def step_in_backward(self, accumulation_steps: int = 1) -> None:
        """From now on, updates each parameter as soon as its gradient is complete, and frees that gradient.

        The loop stays as it is. Of the `accumulation_steps` backward passes of a step, the last updates.
        """
        hooks = BackwardHooks(self, whole(1)("accumulation_steps", accumulation_steps))
        if self._backward:
            self._backward.remove()
        self._backward = hooks
        hooks.begin_step(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._backward:
            self._backward.begin_step(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this. No: it is to unscale, and to skip the step where others can see that."""
        if self._backward:
            raise RuntimeError(
                "A loss scaler unscales gradients after the backward pass, and step_in_backward() has used "
                "them by then. Train in bf16 without a scaler, or use the plain step."
            )
        return False

    def effective_lr(self) -> list[float]:
        """Each group's step size for the next step: `d * lr` for the rules that find their own."""
        return [float(group["lr"]) * group.get("d", 1.0) for group in self.param_groups]

    def active_backends(self) -> tuple[str, ...]:
        """The back ends that recent steps ran on; none before the first step."""
        buckets = (bucket for plan in self._planner.plans.values() for bucket in plan.buckets)
        return tuple(sorted({name for bucket in buckets for name in bucket.backends}))

    def init_state(self) -> None:
        """Creates every trainable parameter's state now, rather than at its first gradient."""
        layouts = {
            param: self._layout(param, group)
            for group in self.param_groups
            for param in group["params"]
            if param.requires_grad and not self.state.get(param)
        }
        self.state.update({param: state.rebuilt({}, layout) for param, layout in layouts.items()})

    def _layout(self, param: Tensor, group: Group) -> Layout:
        return Layout(self._rule, Settings(self._parsers(), self._switches).read(group).traits, param)

    def _state_bytes(self, shape: Sequence[int], dtype: torch.dtype, group: Group) -> int:
        return self._layout(torch.empty(tuple(shape), dtype=dtype, device="meta"), group).state_bytes()

    def _decoded_state(self, param: Tensor) -> state.StateDict:
        """A copy of a parameter's state with `step` and plain floats, whatever format it is kept in."""
        if not (own := self.state.get(param)):
            return {}
        layout = self._layout(param, self.param_groups[self._place(param)[0]])
        return {"step": own["step"], **state.decoded(own, layout, precision(dtype_name(param.dtype)))}

    def state_dict(self) -> dict[str, Any]:
        if self._is_torn:
            warnings.warn(
                "A step was interrupted, so some weights and state have taken it and others have not. "
                "Prefer an earlier checkpoint to this one.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif self._is_under_way:
            warnings.warn(
                "Parameters have stepped one by one, and step() has not ended that step, so others may "
                "not have. Take the checkpoint after step().",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().state_dict()

    def export_state_dict(self, *, decay_scaling: str | None = None) -> dict[str, Any]:
        """A copy of the state as the package that this rule follows saves it, for that package to load.

        `decay_scaling="schedule"` is for Composer and llm-foundry. What the package could not continue
        from is refused.
        """
        return export(self, decay_scaling)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch's loader would cast all state to the weights' dtype. The last pre-hook takes the state
        # out and the first post-hook installs it, so that users' hooks see what they expect.
        states: dict[Tensor, state.StateDict] = {}

        def take_state_out(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, restored = checkpoint.restore(self, saved)
            states.update(restored)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state_out),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
