"""Makes a plan when the last one no longer fits, and has all ranks agree on it."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import attrgetter

from torch import Tensor

from ravine._engine import sharding, wrappers
from ravine._engine.agreement import Agreement, Groups, groups_of
from ravine._engine.bucket import Gathered, Member
from ravine._engine.checks import check_not_capturing
from ravine._engine.counts import Clock
from ravine._engine.layout import Layout, Rule
from ravine._engine.plan import Batch, Plan, States
from ravine._engine.replicas import Replicas

_grad = attrgetter("grad")


def _communicated(gathered: Sequence[Gathered]) -> Iterator[tuple[int, ...]]:
    for bucket, active, *_ in gathered:
        if bucket.split and any(stage.sums or stage.transforms for stage in bucket.program.stages):
            yield bucket.shapes_digest, *active.indices


def _key(batch: Batch) -> Hashable:
    return tuple(map(id, batch.params)), tuple(batch.counts), tuple(batch.traits)


class Planner:
    def __init__(self, rule: Rule, clock: Clock, zero: wrappers.Zero | None = None) -> None:
        self._rule, self._clock, self._zero = rule, clock, zero
        self._batch: Batch | None = None
        self._is_sharded = False
        self._groups: Groups = {}
        self._agreement = Agreement({})
        self.plan: Plan | None = None
        self._replicas: Replicas | None = None
        self._kept: dict[Hashable, Plan] = {}
        self.keeps_plans = 0  # how many, for callers that take turns between several batches

    def agreement(self, params: Sequence[Tensor]) -> Agreement:
        groups = self._zero.groups if self._zero else groups_of(params)
        if groups != self._groups:
            self._groups, self._agreement = groups, Agreement(groups)
        return self._agreement

    def prepare(self, batch: Batch, states: States) -> tuple[Plan, list[Gathered]]:
        """For every parameter that has a gradient. Any refusal comes before a weight or state has changed."""
        if batch is not self._batch:
            self._batch, self._is_sharded = batch, sharding.any_sharded(batch.params)
            self.agreement(batch.params if self._is_sharded else ())
            if self.keeps_plans and (plan := self._kept.get(_key(batch))):
                self.plan, plan.batch = plan, batch
        if not self._groups:
            return self._prepare(batch, states)
        known = len(states)
        try:
            with self._agreement.together() as facts:
                plan, gathered = self._prepare(batch, states)
                facts += _communicated(gathered)
        except Exception:
            for param in list(states)[known:]:  # or the ranks would differ in whether they have any state
                del states[param]
            raise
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
        members = list(self._members(batch, grads))
        self._clock.claim(member.param for member in members)
        shared = [
            m.param
            for m in members
            if m.layout.program.has_transforms and not m.layout.program.has_matrix_state
        ]
        if self._replicas is None and shared and not (self._is_sharded or self._zero or batch.capturable):
            self._replicas = Replicas(shared)
        is_covered = self._replicas and self._replicas.covers(shared)
        self.plan = Plan(self._rule, batch, members, self._clock, self._replicas if is_covered else None)
        if self.keeps_plans:
            self._kept[_key(batch)] = self.plan
            if len(self._kept) > self.keeps_plans:
                del self._kept[next(iter(self._kept))]
        return self.plan

    def _members(self, batch: Batch, grads: Mapping[int, Tensor]) -> Iterator[Member]:
        earlier = self.plan.members if self.plan and self.plan.batch is batch else {}
        numbers = self._zero.numbers(batch.params) if self._zero else range(len(batch.params))
        groups = (group for group, count in enumerate(batch.counts) for _ in range(count))
        sparse = [dict(traits).get("sparse") for traits in batch.traits]
        for place, (param, number, group) in enumerate(zip(batch.params, numbers, groups, strict=True)):
            traits = batch.traits[group]
            if place in grads:
                layout = Layout(self._rule, traits, param, grads[place].dtype)
                yield Member(param, place, number, group, layout, sparse[group])
            elif place in earlier:  # As it was at its last step: an offloaded weight comes back for its next.
                yield earlier[place]
            elif param.requires_grad:
                try:
                    layout = Layout(self._rule, traits, param, param.grad_dtype)
                except (TypeError, ValueError, RuntimeError):  # It is refused once it has a gradient.
                    continue
                yield Member(param, place, number, group, layout, sparse[group])
