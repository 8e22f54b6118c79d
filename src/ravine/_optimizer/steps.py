"""An optimizer's steps: whole ones, and those that parameters take one by one."""

import functools
import itertools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Self, overload

import numpy as np
import torch
from torch import Tensor

from ravine._engine import named, running, sharding, state, wrappers
from ravine._engine.bucket import Gathered
from ravine._engine.callers import caller
from ravine._engine.checks import check_not_capturing, is_only_faked
from ravine._engine.counts import Count
from ravine._engine.layout import Layout
from ravine._engine.plan import Batch, Plan, Totals
from ravine._engine.planner import Planner
from ravine._optimizer import checkpoint
from ravine._optimizer.backward import (
    BackwardHooks,
    EarlySteps,
    SteppedInBackward,
    check_steps_alone,
    take_over,
)
from ravine._optimizer.described import DescribedOptimizer
from ravine._optimizer.interrupts import DeferredInterrupts
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.observers import hooked_when_observed
from ravine._optimizer.options import parse_flag, whole
from ravine._optimizer.settings import (
    Group,
    GroupSettings,
    check_shared,
    params_of,
)
from ravine._torch import disable_dynamo, is_traced

PARTIAL_STEP = (
    "A step was interrupted, so some weights and state have taken it and others have not. "
    "Resume from an earlier checkpoint."
)


class SteppingOptimizer(DescribedOptimizer, SteppedInBackward):
    _takes_sparse = False
    _left_out: LeftOutWatch | None = None
    _all_groups: list[Group]  # also while a wrapper has put some of them in the place of `param_groups`
    profile_hook_step = staticmethod(hooked_when_observed)

    def _combine(self, settings: Mapping[int, GroupSettings], totals: Totals) -> Mapping[int, Group]:
        """The next running values of each of these groups."""

        def advanced(index: int) -> Group:
            return running.advanced(
                self._advance, settings[index].traits, settings[index].leaves, totals, index
            )

        if self._shares_running:
            return dict.fromkeys(settings, advanced(min(settings)) if totals else {})
        return {index: advanced(index) for index in settings}

    @staticmethod
    def _check_step(groups: Iterable[Group]) -> None:
        """Refuses to step these groups."""

    def _after_step(self) -> None:
        """May look at the groups' new running values."""

    @classmethod
    def _alone(cls, defaults: Group, group: Group, param: Tensor, own: state.StateDict) -> Self:
        """An optimizer of one parameter with this state, to try a step on. No constructor runs."""
        optimizer, states = object.__new__(cls), defaultdict(dict, {param: own})
        groups = [group | {"params": [param], "max_grad_norm": None}]  # One norm is not the global one.
        optimizer.__setstate__({"defaults": dict(defaults), "state": states, "param_groups": groups})
        return optimizer

    def _forget_plans(self) -> None:
        self._planner = Planner(self._rule, self._clock, self._zero)
        self._settings: dict[int, GroupSettings] = defaultdict(
            functools.partial(
                GroupSettings, self._parsers(), self._switches, self._running, bool(self._capturable)
            )
        )
        self._batch = Batch([], [], [], False)
        self._lock = threading.Lock()  # Each GPU's backward hooks run on a thread of their own.
        self._places = {}
        self._early = EarlySteps()
        self._is_partial = self._has_ended_itself = False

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

    def _read_groups(self) -> dict[int, GroupSettings]:
        """Also renews `_batch`, unless the parameters and all that shapes the kernels are as they were."""
        groups, old = self.param_groups, self._batch
        settings = {index: self._settings[index].read(group) for index, group in enumerate(groups)}
        members = [group["params"] for group in groups]
        counts, traits = list(map(len, members)), [own.traits for own in settings.values()]
        if (counts, traits) != old[1:3] or not all(map(is_, itertools.chain(*members), old.params)):
            if deepspeed := wrappers.deepspeed_wrappers():  # It may show us one group at a time.
                for group in self._all_groups:
                    wrappers.check_deepspeed(
                        self._rule, self._traits(group), deepspeed, hasattr(self, "eval")
                    )
                self._planner.keeps_plans = 2 * len(self._all_groups)
            self._batch = Batch(list(itertools.chain(*members)), counts, traits, bool(self._capturable))
        if len(groups) > 1:
            values = [own.values for own in settings.values()]
            check_shared(values, ("max_grad_norm", *self._shared), "Change it in every group alike.")
        if not (isinstance(self._clock.steps, Tensor) or self._clock.steps or self._early.values):
            self._clock.start(self._batch.params, checkpoint.most_steps(self.state.values()))
        if self._capturable and self._batch.params:
            self._capturable.move_to_device(groups, self._clock, sharding.local(self._batch.params[0]).device)
            settings = {index: own.read(groups[index]) for index, own in settings.items()}
        return settings

    @disable_dynamo
    def _step_all(self) -> None:
        if is_traced():
            return self._pretend_to_step()
        if not self.state and caller("torch.distributed.checkpoint.state_dict", "_init_optim_state"):
            return self.init_state()  # Its step on zero gradients is only meant to create state.
        try:
            settings = self._read_groups()
            self._check_step(self.param_groups)
        except Exception:
            with self._planner.agreement(params_of(self)).together():
                raise
        if self._left_out:
            self._left_out.on_step(self)
        if self._backward:
            self._backward.on_step(self, self._early.values, settings)
        plan, gathered = self._planner.prepare(self._batch, self.state)
        if gathered or not self._has_ended_itself:
            self._run(plan, gathered, settings, is_whole_step=True)
        self._has_ended_itself = False

    def _pretend_to_step(self) -> None:
        """Under FakeTensorMode, which estimates memory, a step creates state and counts."""
        stepping = [param for param in params_of(self) if param.grad is not None]
        if not is_only_faked(stepping):
            raise RuntimeError(
                "The step runs kernels that FakeTensorMode and make_fx do not see. Call it outside that "
                "mode, or create the parameters inside FakeTensorMode."
            )
        self._create_state(stepping)
        for param in stepping:
            self.state[param]["step"] = Count(self.state[param]["step"] + 1)

    def _run(
        self, plan: Plan, gathered: list[Gathered], settings: dict[int, GroupSettings], is_whole_step: bool
    ) -> None:
        """If it does not reach its end, steps and checkpoints say so until another is loaded."""
        if device := plan.captured_device():
            if self._capturable:
                self._capturable.used_by_graphs += [
                    plan,
                    self._clock.steps,
                    *(own.values for own in settings.values()),
                    *(each.columns[2:] for each in gathered),
                ]
            else:
                check_not_capturing(device, "it counts steps on the host")
        if self._is_partial:
            warnings.warn(PARTIAL_STEP, RuntimeWarning, stacklevel=2)
        changes: dict[int, Group] = {}

        def totals() -> Totals:
            own, early = plan.totals(gathered, not self._shares_running), self._early.totals
            return early | {
                name: total + early[name] if name in early else total for name, total in own.items()
            }

        def next_values() -> Mapping[int, Group]:
            """Within a step that is not whole, values that depend on the sums stay as they are."""
            if not changes:
                changes.update(self._combine(settings, totals() if is_whole_step else {}))
            return changes

        # NumPy would warn of the branch that a where() drops.
        with DeferredInterrupts(), np.errstate(all="ignore"):
            was_partial, self._is_partial = self._is_partial, True
            try:
                plan.run(gathered, settings, next_values)
            except Exception as error:
                error.add_note(PARTIAL_STEP)
                raise
            if not is_whole_step:
                self._early.totals = totals()
            else:
                if self._running:
                    self._keep(next_values())
                if gathered or self._early.params:
                    self._clock.tick()
                if self._early.values:
                    self._early = EarlySteps()
            self._is_partial = was_partial
        if is_whole_step:
            plan.wait_for_offloaded_state()
            self._after_step()

    def _end_step(self) -> None:
        """In the place of a `step()` that has not come, with the options that the parameters stepped by."""
        assert self._planner.plan
        settings = {
            index: self._settings[index] if index in self._early.values else self._settings[index].read(group)
            for index, group in enumerate(self.param_groups)
        }
        self._run(self._planner.plan, [], settings, is_whole_step=True)
        self._has_ended_itself = True

    def _keep(self, changes: Mapping[int, Group]) -> None:
        for index, change in changes.items():
            group = self.param_groups[index]
            for name, value in change.items():
                if self._capturable and isinstance(group[name], Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = value if isinstance(value, Tensor) else type(self._running[name])(value)

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        """Updates one parameter now, for gradient hooks such as OneTrainer's. Free its gradient afterwards.

        The step ends with `step()`, or else when the same parameter comes again.

        Args:
            p: The parameter.
            group: Its group. Accepted for compatibility; the optimizer looks it up.
            i: Its index in the group. Accepted likewise.
        """
        self._step_some([p])

    @disable_dynamo
    def _step_some(self, params: Sequence[Tensor]) -> None:
        """Takes a time that does not grow with the other parameters, unless something has changed."""
        if is_traced():
            raise RuntimeError(
                "Parameters cannot step one at a time under FakeTensorMode or make_fx. Use step()."
            )
        check_steps_alone(self, params)
        with self._lock:
            if not self._early.params.isdisjoint(map(id, params)):
                self._end_step()
            indices, places = zip(*map(self._place, params), strict=True)
            used, batch = range(min(indices), max(indices) + 1), self._batch
            settings = {index: self._settings[index].read(self.param_groups[index]) for index in used}
            if (
                self._capturable
                or not self._early.values
                or [own.traits for own in settings.values()] != batch.traits[used.start : used.stop]
                or not batch.holds(params, indices, places)
            ):
                settings = self._read_groups()
            self._check_step(self.param_groups[used.start : used.stop])
            grads = {
                place: grad for place, p in zip(places, params, strict=True) if (grad := p.grad) is not None
            }
            if (
                self._takes_sparse
                and any(grad.is_sparse for grad in grads.values())
                and dict(self._batch.traits[0])["sparse"] == "lazy"
            ):
                raise ValueError(f"{self._name} takes sparse gradients only in step(), not one at a time.")
            self._run(
                *self._planner.prepare_some(self._batch, grads, self.state), settings, is_whole_step=False
            )
            self._early.params.update(id(self._batch.params[place]) for place in grads)
            self._early.values |= {index: settings[index].values for index in set(indices)}
            self._has_ended_itself = False

    def step_in_backward(self, accumulation_steps: int = 1, *, enabled: bool = True) -> None:
        """From now on, updates each parameter during the backward pass and then frees its gradient.

        The training loop stays as it is.

        Args:
            accumulation_steps: The number of backward passes in one step. The last of them updates.
            enabled: False goes back to updating in `step()`.
        """
        count = whole(1)("accumulation_steps", accumulation_steps)
        hooks = BackwardHooks(self, count) if parse_flag("enabled", enabled) else None
        if self._backward:
            self._backward.remove()
        self._backward = hooks
        if hooks:
            hooks.attach(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        take_over(self)
        if self._backward and self._backward.on_zero_grad(self):
            self._end_step()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this. No: it is to unscale, and to skip the step where others can see that."""
        if self._backward:
            raise RuntimeError(
                "A loss scaler unscales gradients after the backward pass, and step_in_backward() has used "
                "them by then. Train in bf16 without a scaler, or use the plain step."
            )
        return False

    def active_backends(self) -> tuple[str, ...]:
        """Returns the back ends that recent steps ran on. There are none before the first step."""
        buckets = self._planner.plan.buckets if self._planner.plan else ()
        return tuple(sorted({name for bucket in buckets for name in bucket.backends}))

    def unfused_parameters(self) -> dict[Tensor, str]:
        """Returns the parameters that no fused kernel can step, each with the reason. They use the slower
        eager back end."""
        layouts = (
            (p, self._layout(p, group))
            for group in self.param_groups
            for p in group["params"]
            if p.requires_grad
        )
        return {param: layout.why_unfused for param, layout in layouts if layout.why_unfused}

    def init_state(self) -> None:
        """Creates every trainable parameter's state now, rather than at its first gradient."""
        self._create_state([param for param in params_of(self) if param.requires_grad])

    def _create_state(self, params: Iterable[Tensor]) -> None:
        traits = list(map(self._traits, self.param_groups))
        layouts = {
            param: Layout(self._rule, traits[self._place(param)[0]], param)
            for param in params
            if "step" not in self.state.get(param, ())
        }
        for param, layout in layouts.items():
            state.repair(self.state[param], layout, sharding.local(param), self._clock)
            if not is_traced():
                named.add_names(self.state[param], layout, self._clock)
