"""Makes a plan when the last one no longer fits, and has all ranks agree on it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from ravine._engine import collectives, sharding, wrappers
from ravine._engine.bucket import Gathered, Member
from ravine._engine.checks import check_not_capturing
from ravine._engine.layout import Layout, Rule
from ravine._engine.plan import Batch, Plan, States

_grad = attrgetter("grad")


def _communicated_shapes(gathered: Sequence[Gathered]) -> Iterator[tuple[int, tuple[int, ...]]]:
    for bucket, active, *_ in gathered:
        if bucket.split and any(stage.sums or stage.transforms for stage in bucket.program.stages):
            yield from ((index, bucket.members[index].layout.shape) for index in active.indices)


class Planner:
    def __init__(self, rule: Rule, zero: wrappers.Zero | None = None) -> None:
        self._rule, self._zero = rule, zero
        self._agreed: tuple[Any, ...] = ()
        self._batch: Batch | None = None
        self._is_sharded = False
        self.plan: Plan | None = None

    def prepare(self, batch: Batch, states: States) -> tuple[Plan, list[Gathered]]:
        """For every parameter that has a gradient. Any refusal comes before a weight or state has changed."""
        if batch is not self._batch:
            self._batch, self._is_sharded = batch, sharding.any_sharded(batch.params)
        # Nothing here differs between ranks, as pointers and gradients may, so all agree at the same step.
        if not (self._is_sharded or self._zero) or self._agreed == (batch.counts, batch.traits):
            return self._prepare(batch, states)
        known = set(states)
        groups = self._zero.groups if self._zero else collectives.groups_of(batch.params)
        try:
            with collectives.together(groups) as facts:
                plan, gathered = self._prepare(batch, states)
                facts += _communicated_shapes(gathered)
        except Exception:
            for param in states.keys() - known:  # or the ranks would differ in whether they have any state
                del states[param]
            raise
        self._agreed = (batch.counts, batch.traits)
        return plan, gathered

    def _prepare(self, batch: Batch, states: States) -> tuple[Plan, list[Gathered]]:
        grads = list(map(_grad, batch.params))
        if self._is_sharded:
            grads = sharding.local_gradients(grads, batch.params)
        plan = self.plan
        if not plan or plan.batch is not batch or (gathered := plan.gather_all(grads, states)) is None:
            plan = self._replan(batch, {place: grad for place, grad in enumerate(grads) if grad is not None})
            gathered = plan.gather_all(grads, states)
            assert gathered is not None
        return plan, gathered

    def prepare_some(
        self, batch: Batch, grads: Mapping[int, Tensor], states: States
    ) -> tuple[Plan, list[Gathered]]:
        """For the parameters in these places, none of which is sharded."""
        plan = self.plan
        if not plan or plan.batch is not batch or (gathered := plan.gather_some(grads, states)) is None:
            plan = self._replan(batch, grads)
            gathered = plan.gather_some(grads, states)
            assert gathered is not None
        return plan, gathered

    def _replan(self, batch: Batch, grads: Mapping[int, Tensor]) -> Plan:
        for device in {grad.device for grad in grads.values()}:
            check_not_capturing(device)
        params = iter(batch.params)
        for count, traits in zip(batch.counts, batch.traits, strict=True):
            wrappers.check_fsdp1(self._rule, traits, list(itertools.islice(params, count)))
            if self._zero:
                self._zero.check(self._rule, traits)
        self.plan = Plan(self._rule, batch, list(self._members(batch, grads)))
        return self.plan

    def _members(self, batch: Batch, grads: Mapping[int, Tensor]) -> Iterator[Member]:
        earlier = self.plan.members if self.plan and self.plan.batch is batch else {}
        numbers = self._zero.numbers(batch.params) if self._zero else range(len(batch.params))
        groups = (group for group, count in enumerate(batch.counts) for _ in range(count))
        for place, (param, number, group) in enumerate(zip(batch.params, numbers, groups, strict=True)):
            traits = batch.traits[group]
            if place in grads:
                yield Member(
                    param, place, number, group, Layout(self._rule, traits, param, grads[place].dtype)
                )
            elif place in earlier:  # As it was at its last step: an offloaded weight comes back for its next.
                yield earlier[place]
            elif param.requires_grad:
                try:
                    layout = Layout(self._rule, traits, param, param.grad_dtype)
                except (TypeError, ValueError, RuntimeError):  # It is refused once it has a gradient.
                    continue
                yield Member(param, place, number, group, layout)
