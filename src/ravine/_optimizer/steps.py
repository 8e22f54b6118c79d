"""An optimizer's steps: whole ones, and those that parameters take one by one."""

import functools
import itertools
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ravine._distributed import sharding
from ravine._optimizer.aliases import Aliases
from ravine._optimizer.backward import BackwardHooks, EarlySteps, check_steps_alone
from ravine._optimizer.capture import Capturable
from ravine._optimizer.interrupts import DeferredInterrupts
from ravine._optimizer.observer import Observer
from ravine._optimizer.options import parse_flag
from ravine._optimizer.planner import Partition, Planner
from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import Group, GroupSettings, check_shared, params_of
from ravine._runtime import loans, running
from ravine._runtime.bucket import Gathered
from ravine._runtime.checks import check_not_capturing
from ravine._runtime.counts import Clock, most_steps
from ravine._runtime.plan import Batch, Plan, PlannedStep, Totals
from ravine._runtime.saved_form import StateDict
from ravine._runtime.stepping import NextValues
from ravine._runtime.store import Store

Settings = dict[int, GroupSettings]
_PARTIAL_STEP = (
    "A step was interrupted, so some weights and state have taken it and others have not. "
    "Resume from an earlier checkpoint."
)


class Stepper:
    """All that an optimizer keeps from step to step, besides its groups and its state."""

    def __init__(self, rule: Rule, steps: int = 0) -> None:
        self.rule, self.aliases, self.clock = rule, Aliases(rule, rule.defaults), Clock(steps)
        self.capturable: Capturable | None = None
        self.partition: Partition | None = None
        self.backward: BackwardHooks | None = None
        self.reset()

    def reset(self) -> None:
        self.planner = Planner(self.rule.chain, self.partition)
        self.early = EarlySteps()
        self._settings: Settings = defaultdict(functools.partial(self.rule.settings, bool(self.capturable)))
        self._batch = Batch([], [], [], False)
        self._lock = threading.Lock()  # Each GPU's backward hooks run on a thread of their own.
        self._places: dict[int, tuple[int, int, int]] = {}
        self._observer = Observer(self.rule) if self.rule.observe else None
        self._is_partial = self._has_ended_itself = False

    def set_capturable(self, options: Mapping[str, Any]) -> None:
        """It is no part of a checkpoint, and holds for the whole optimizer if any group asks for it."""
        if not self.capturable and parse_flag("capturable", options.get("capturable", False)):
            counted = (name for name in self.rule.running if self.rule.type_of(name) is not bool)
            self.capturable = Capturable(("lr", *counted))
            self.reset()

    def place(self, groups: Sequence[Group], param: Tensor) -> tuple[int, int]:
        """The parameter's group, and its number among all parameters."""
        index, offset, number = self._places.get(id(param), (len(groups), 0, 0))
        members = groups[index]["params"] if index < len(groups) else ()
        if offset >= len(members) or members[offset] is not param:
            numbers = itertools.count()
            self._places = {
                id(known): (index, offset, next(numbers))
                for index, group in enumerate(groups)
                for offset, known in enumerate(group["params"])
            }
        if id(param) not in self._places:
            raise ValueError("This parameter is not one of the optimizer's. Add it with add_param_group().")
        index, _, number = self._places[id(param)]
        return index, number

    def _read(self, optimizer: Optimizer, indices: Iterable[int]) -> Settings:
        groups, settings = optimizer.param_groups, {}
        for index in indices:
            self.aliases.apply(groups[index], optimizer.state)
            settings[index] = self._settings[index].read(groups[index])
        return settings

    def _read_all(self, optimizer: Optimizer) -> Settings:
        """Also renews `_batch`, unless the parameters and all that shapes the kernels are as they were."""
        loans.settle()
        groups, old = optimizer.param_groups, self._batch
        settings, members = self._read(optimizer, range(len(groups))), [group["params"] for group in groups]
        counts, traits = list(map(len, members)), [each.traits for each in settings.values()]
        if (counts, traits) != old[1:3] or not all(map(is_, itertools.chain(*members), old.params)):
            self._batch = Batch(list(itertools.chain(*members)), counts, traits, bool(self.capturable))
        if len(groups) > 1:
            values = [each.values for each in settings.values()]
            check_shared(values, self.rule.shared, "Change it in every group alike.")
        if not (isinstance(self.clock.steps, Tensor) or self.clock.steps or self.early.values):
            self.clock.start(self._batch.params, most_steps(optimizer.state.values()))
        if self.capturable and self._batch.params:
            self.capturable.move_to_device(groups, self.clock, sharding.local(self._batch.params[0]).device)
            settings = self._read(optimizer, settings)
        return settings

    def step(self, optimizer: Optimizer, next_values: NextValues | None = None) -> None:
        try:
            settings = self._read_all(optimizer)
            if self.rule.before_step:
                self.rule.before_step(optimizer.param_groups)
        except Exception:
            with self.planner.agreement(params_of(optimizer)).together():
                raise
        if self.backward:
            self.backward.on_step(optimizer, self.early.values, settings)
        plan, gathered = self.planner.prepare(optimizer, self._batch, Store(optimizer.state, self.clock))
        if gathered or not self._has_ended_itself:
            self._run(optimizer, plan, gathered, settings, True, next_values)
        self._has_ended_itself = False

    def step_some(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        """Takes a time that does not grow with the other parameters, unless something has changed."""
        check_steps_alone(optimizer, params)
        with self._lock:
            if not self.early.params.isdisjoint(map(id, params)):
                self.end_step(optimizer)
            indices, places = zip(*(self.place(optimizer.param_groups, p) for p in params), strict=True)
            used, batch = range(min(indices), max(indices) + 1), self._batch
            settings = self._read(optimizer, used)
            if (
                self.capturable
                or not self.early.values
                or [each.traits for each in settings.values()] != batch.traits[used.start : used.stop]
                or not batch.holds(params, indices, places)
            ):
                settings, batch = self._read_all(optimizer), self._batch
            if self.rule.before_step:
                self.rule.before_step(optimizer.param_groups[used.start : used.stop])
            grads = {at: grad for at, p in zip(places, params, strict=True) if (grad := p.grad) is not None}
            if any(grad.is_sparse for grad in grads.values()) and ("sparse", "lazy") in batch.traits[0]:
                raise ValueError(
                    f"{self.rule.name} takes sparse gradients only in step(), not one at a time."
                )
            prepared = self.planner.prepare_some(optimizer, batch, grads, Store(optimizer.state, self.clock))
            self._run(optimizer, *prepared, settings, is_whole_step=False)
            self.early.params.update(id(batch.params[place]) for place in grads)
            self.early.values |= {index: settings[index].values for index in set(indices)}
            self._has_ended_itself = False

    def end_step(self, optimizer: Optimizer) -> None:
        """In the place of a `step()` that has not come, with the options that the parameters stepped by."""
        assert self.planner.plan
        indices = range(len(optimizer.param_groups))
        self._read(optimizer, (index for index in indices if index not in self.early.values))
        self._run(
            optimizer, self.planner.plan, [], {i: self._settings[i] for i in indices}, is_whole_step=True
        )
        self._has_ended_itself = True

    def before_saving(self, optimizer: Optimizer) -> None:
        loans.settle()
        if self.early.params and self.early.params >= {
            id(p) for p in params_of(optimizer) if p.requires_grad
        }:
            self.end_step(optimizer)
        if self._is_partial:
            warnings.warn(_PARTIAL_STEP, RuntimeWarning, stacklevel=3)
        elif self.early.params:
            warnings.warn(
                "Parameters have stepped one by one, and step() has not ended that step, so others may "
                "not have. Take the checkpoint after step().",
                RuntimeWarning,
                stacklevel=3,
            )
        for group in optimizer.param_groups:
            self.aliases.apply(group, optimizer.state)

    def _run(
        self,
        optimizer: Optimizer,
        plan: Plan,
        gathered: list[Gathered],
        settings: Settings,
        is_whole_step: bool,
        next_values: NextValues | None = None,
    ) -> None:
        """If it does not reach its end, steps and checkpoints say so until another is loaded."""
        if device := plan.captured_device():
            if not self.capturable:
                check_not_capturing(device, "it counts steps on the host")
            else:
                values, tensors = [x.values for x in settings.values()], [x.columns[2:] for x in gathered]
                self.capturable.used_by_graphs += [plan, self.clock.steps, values, tensors]
        if self._is_partial:
            warnings.warn(_PARTIAL_STEP, RuntimeWarning, stacklevel=2)
        replicas = self.planner.replicas and self.planner.replicas.group()
        # NumPy would warn of the branch that a where() drops.
        with DeferredInterrupts(), np.errstate(all="ignore"):
            was_partial, self._is_partial = self._is_partial, True
            try:
                (step := PlannedStep(plan, gathered, settings, self.clock.now(), replicas)).begin()
                if self.rule.running and not next_values:
                    next_values = self._advance(step, settings, is_whole_step)
                step.finish(next_values or {})
            except Exception as error:
                error.add_note(_PARTIAL_STEP)
                raise
            if is_whole_step:
                if next_values:
                    self._keep(optimizer.param_groups, next_values)
                if gathered or self.early.params:
                    self.clock.tick()
                if self.early.values:
                    self.early = EarlySteps()
            self._is_partial = was_partial
        if is_whole_step:
            plan.wait_for_offloaded_state()
            if self._observer:
                self._observer.after_step(optimizer.param_groups[0])

    def _advance(self, step: PlannedStep, settings: Settings, is_whole_step: bool) -> NextValues:
        """Each group's next running values. Within a step that is not whole, no sum is known yet."""
        rule, sums = self.rule, self.early.totals
        sums = sums | {
            k: x + sums[k] if k in sums else x for k, x in step.totals(not rule.shares_running).items()
        }
        self.early.totals, totals = (Totals(), sums) if is_whole_step else (sums, Totals())

        def advanced(index: int) -> Group:
            group = settings[index]
            return running.advanced(rule.chain.advance, group.traits, group.leaves, totals, index)

        if rule.shares_running:
            return dict.fromkeys(settings, advanced(min(settings)) if totals else {})
        return {index: advanced(index) for index in settings}

    def _keep(self, groups: Sequence[Group], next_values: NextValues) -> None:
        for index, changes in next_values.items():
            group = groups[index]
            for name, value in changes.items():
                if self.capturable and isinstance(group[name], Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = value if isinstance(value, Tensor) else self.rule.type_of(name)(value)


def step_alone(rule: Rule, group: Group, param: Tensor, state: StateDict, told: Group | None = None) -> None:
    """Tries a step on a copy of one parameter and its state. It may be `told` the next running values."""
    groups = [group | {"params": [param], "max_grad_norm": None}]  # One norm is not the global one.
    optimizer: Any = SimpleNamespace(param_groups=groups, state={param: state})
    (stepper := Stepper(rule)).aliases.start(groups)
    stepper.step(optimizer, {0: told} if told else None)
