"""Makes a plan when the last one no longer fits, and has all ranks agree on each step."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from ravine._compiler.trace import StepFunction
from ravine._distributed import sharding
from ravine._distributed.agreement import Agreement, Groups, groups_of
from ravine._optimizer import hooks
from ravine._runtime.bucket import Gathered, Member
from ravine._runtime.checks import check_not_capturing
from ravine._runtime.layout import Layout
from ravine._runtime.plan import Batch, Plan
from ravine._runtime.store import Store

_grad = attrgetter("grad")


class Partition(NamedTuple):
    """The ranks have dealt whole parameters out, some of them to this optimizer."""

    groups: Groups
    # Places in the whole model's list, so that random projections do not depend on who holds what.
    number_of: Callable[[Tensor], int]


class Replicas(Protocol):
    """Ranks that hold the same parameters and gradients."""

    ranks: int

    def group(self) -> Any:
        """Their process group, or None if they may differ by now."""


def _communicated(gathered: Sequence[Gathered]) -> Iterator[tuple[int, ...]]:
    for bucket, active, *_ in gathered:
        if bucket.split and any(stage.sums or stage.transforms for stage in bucket.program.stages):
            yield bucket.shapes_digest, *active.indices


def _key(batch: Batch) -> Hashable:
    return tuple(map(id, batch.params)), tuple(batch.counts), tuple(batch.traits)


class Planner:
    def __init__(self, rule: StepFunction, partition: Partition | None = None) -> None:
        self.rule, self.partition = rule, partition
        self.plan: Plan | None = None
        self.replicas: Replicas | None = None
        self.keeps_plans = 0  # how many, for callers that take turns between several batches
        self._kept: dict[Hashable, Plan] = {}
        self._batch: Batch | None = None
        self._is_sharded = False
        self._groups: Groups = {}
        self._agreement = Agreement({})

    def agreement(self, params: Sequence[Tensor]) -> Agreement:
        groups = self.partition.groups if self.partition else groups_of(params)
        if groups != self._groups:
            self._groups, self._agreement = groups, Agreement(groups)
        return self._agreement

    def prepare(self, optimizer: Optimizer, batch: Batch, store: Store) -> tuple[Plan, list[Gathered]]:
        """For every parameter that has a gradient. Any refusal comes before a weight or state has changed."""
        if batch is not self._batch:
            self._batch, self._is_sharded = batch, sharding.any_sharded(batch.params)
            self.agreement(batch.params if self._is_sharded else ())
            if self.keeps_plans and (plan := self._kept.get(_key(batch))):
                self.plan, plan.batch = plan, batch
        if not self._groups:
            return self._prepare(optimizer, batch, store)
        known = len(store.states)
        try:
            with self._agreement.together() as facts:
                plan, gathered = self._prepare(optimizer, batch, store)
                facts += _communicated(gathered)
        except Exception:
            for param in list(store.states)[known:]:  # or the ranks would differ in whether they have state
                del store.states[param]
            raise
        return plan, gathered

    def _prepare(self, optimizer: Optimizer, batch: Batch, store: Store) -> tuple[Plan, list[Gathered]]:
        grads = list(map(_grad, batch.params))
        if self._is_sharded:
            grads = sharding.local_gradients(grads, batch.params)
        plan = self.plan
        if not plan or plan.batch is not batch or (gathered := plan.gather_all(grads, store)) is None:
            present = {place: grad for place, grad in enumerate(grads) if grad is not None}
            gathered = (plan := self._replan(optimizer, batch, present, store)).gather_all(grads, store)
            assert gathered is not None
        return plan, gathered

    def prepare_some(
        self, optimizer: Optimizer, batch: Batch, grads: Mapping[int, Tensor], store: Store
    ) -> tuple[Plan, list[Gathered]]:
        """For the parameters in these places, none of which is sharded."""
        plan = self.plan
        if not plan or plan.batch is not batch or (gathered := plan.gather_some(grads, store)) is None:
            gathered = (plan := self._replan(optimizer, batch, grads, store)).gather_some(grads, store)
            assert gathered is not None
        return plan, gathered

    def _replan(self, optimizer: Optimizer, batch: Batch, grads: Mapping[int, Tensor], store: Store) -> Plan:
        for device in {grad.device for grad in grads.values()}:
            check_not_capturing(device)
        members = list(self._members(batch, grads))
        for hook in hooks.on_planning:
            hook(optimizer, self, batch, members)
        store.clock.claim(member.param for member in members)
        self.plan = Plan(self.rule, batch, members, self.replicas.ranks if self.replicas else 1)
        if self.keeps_plans:
            self._kept[_key(batch)] = self.plan
            if len(self._kept) > self.keeps_plans:
                del self._kept[next(iter(self._kept))]
        return self.plan

    def _members(self, batch: Batch, grads: Mapping[int, Tensor]) -> Iterator[Member]:
        earlier = self.plan.members if self.plan and self.plan.batch is batch else {}
        groups = (group for group, count in enumerate(batch.counts) for _ in range(count))
        sparse = [dict(traits).get("sparse") for traits in batch.traits]
        for place, (param, group) in enumerate(zip(batch.params, groups, strict=True)):
            number, grad = self.partition.number_of(param) if self.partition else place, grads.get(place)
            if grad is None and place in earlier:  # An offloaded weight comes back for its next step.
                yield earlier[place]
            elif grad is not None or param.requires_grad:
                try:
                    dtype = param.grad_dtype if grad is None else grad.dtype
                    layout = Layout(self.rule, batch.traits[group], param, dtype)
                except (TypeError, ValueError, RuntimeError):
                    if grad is None:  # It is refused once it has a gradient.
                        continue
                    raise
                yield Member(param, place, number, group, layout, sparse[group])
