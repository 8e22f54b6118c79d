"""A plan takes a step for one set of parameters: it checks them, buckets them and orders the stages."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine._engine import collectives, sharding, state, wrappers
from ravine._engine.bucket import Bucket, BucketStep, GroupValues, Member
from ravine._engine.checks import check_gradient, check_no_overlap
from ravine._engine.layout import Layout, Rule
from ravine._engine.program import Level, Stage
from ravine._engine.trace import Traits

States = MutableMapping[Tensor, state.StateDict]
Reports = dict[str, list[Tensor]]  # for each name, the sums of some tensors at a time
# Bounds the temporary that `Step.transform` needs, unless one tensor is larger.
_TRANSFORMED_AT_ONCE = 1 << 22


class Batch(NamedTuple):
    """Parameters in the optimizer's order, from number `first` on, with `counts` of them in each group."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    counts: tuple[int, ...]
    traits: tuple[Traits, ...]
    first: int = 0
    numbers: Sequence[int] = ()  # in place of `first`, where they do not follow one another


def _bucket_members(rule: Rule, batch: Batch) -> dict[tuple[Any, ...], list[Member]]:
    """Keys hold nothing that differs between ranks, so that all ranks' collectives line up."""
    buckets: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
    groups = (group for group, count in enumerate(batch.counts) for _ in range(count))
    transformed = matrices = 0
    for place, (param, grad, group) in enumerate(zip(batch.params, batch.grads, groups, strict=True)):
        if grad is None:
            continue
        layout = Layout(rule, batch.traits[group], param, grad.dtype)
        weight = sharding.local(param)
        number = batch.numbers[place] if batch.numbers else batch.first + place
        check_gradient(weight, grad, number)
        wave = 0
        if any(stage.transforms for stage in layout.program.stages):
            transformed += math.prod(layout.shape)
            wave = transformed // _TRANSFORMED_AT_ONCE
            if layout.sharding:  # enough matrices at once for each rank to have one
                wave, matrices = min(wave, matrices) // layout.sharding.ranks, matrices + 1
        split = layout.sharding and layout.sharding.split
        key = (dict(batch.traits[group])["backend"], layout.program, layout.device, split, wave)
        buckets[key].append(Member(place, number, group, layout, layout.is_fusable(weight, grad)))
    return buckets


def _joined(buffers: Sequence[Tensor]) -> Tensor:
    home = next((buffer.device for buffer in buffers if not buffer.is_cpu), buffers[0].device)
    return torch.cat([buffer.to(home) for buffer in buffers])


def _run_together(work: Iterable[tuple[BucketStep, Stage]]) -> None:
    across_ranks, pooled = [], []
    for step, stage in work:
        step.run(stage)
        scratch, split = step.bucket.scratch, step.bucket.split
        if split:
            across_ranks += [(scratch[a.name].buffer, stage.space & ~a.space, split) for a in stage.sums]
        pooled += [scratch[array.name].buffer for array in stage.pooled]
    collectives.all_reduce(across_ranks)
    if pooled:
        total = _joined(pooled).sum()
        for buffer in pooled:
            buffer.copy_(total)


class Plan:
    """Whatever can refuse a step does so here, before any weight or state has changed."""

    def __init__(self, rule: Rule, batch: Batch, states: States) -> None:
        self._params = list(batch.params)  # keeps their ids, the plan's key, from being reused
        members = _bucket_members(rule, batch)
        stepped = [member for bucket in members.values() for member in bucket]
        check_no_overlap({m.number: sharding.local(batch.params[m.place]) for m in stepped})
        self.buckets = [Bucket(bucket, key[0]) for key, bucket in members.items()]
        for member in sorted(stepped, key=lambda member: member.place):
            param = batch.params[member.place]
            if not state.is_ready(states.get(param, {}), member.layout):
                states[param] = state.rebuilt(states.get(param, {}), member.layout)

        # All buckets go through a level together, so that they share its collectives. Those with
        # a transform go on alone from there, to need one temporary at a time.
        levels: dict[Level, list[tuple[int, Stage]]] = defaultdict(list)
        self._alone: dict[int, list[Stage]] = defaultdict(list)
        for index, bucket in enumerate(self.buckets):
            for stage in bucket.program.stages:
                if stage.level < bucket.program.first_transform:
                    levels[stage.level].append((index, stage))
                else:
                    self._alone[index].append(stage)
        self._levels = [levels[level] for level in sorted(levels)]

    def gather(self, batch: Batch, states: States) -> list[BucketStep] | None:
        steps = [bucket.gather(batch.params, batch.grads, states) for bucket in self.buckets]
        return None if None in steps else [step for step in steps if step]

    def run(self, steps: list[BucketStep], groups: GroupValues, combine: Callable[[], GroupValues]) -> None:
        """`combine` is called when a stage needs the groups' next values; the reports are in by then."""
        for step in steps:
            step.start(groups, combine)
        for level in self._levels:
            _run_together((steps[index], stage) for index, stage in level)
        for index, step in enumerate(steps):
            for stage in self._alone.get(index, ()):
                _run_together([(step, stage)])
            step.finish()

    def communicated_shapes(self) -> list[tuple[int, ...]]:
        return [
            member.layout.shape
            for bucket in self.buckets
            if bucket.split and any(stage.sums or stage.transforms for stage in bucket.program.stages)
            for member in bucket.members
        ]

    def reports(self) -> Reports:
        reports: Reports = defaultdict(list)
        for bucket in self.buckets:
            for name, array in bucket.program.reports.items():
                reports[name].append(bucket.scratch[array.name].buffer)
        return reports


def totals(*collected: Reports) -> Mapping[str, float]:
    """Brings all reports to the host in one transfer. A name that nothing reported gives zero."""
    result: dict[str, float] = defaultdict(float)
    named = [(name, sums) for reports in collected for name, parts in reports.items() for sums in parts]
    if named:
        values = iter(_joined([sums for _, sums in named]).tolist())
        for name, sums in named:
            result[name] += sum(itertools.islice(values, len(sums)))
    return result


def _dense(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or grad.layout is torch.strided else grad.to_dense()


class Planner:
    """Keeps the plans that recent steps used."""

    def __init__(self, rule: Rule, zero: wrappers.Zero | None = None) -> None:
        self._rule, self._zero = rule, zero
        self._agreed: tuple[Any, ...] = ()
        self.plans: dict[tuple[Any, ...], Plan] = {}

    def prepare(self, batch: Batch, states: States) -> tuple[Plan, list[BucketStep]]:
        is_sharded = sharding.any_sharded(batch.params)
        # Nothing here differs between ranks, as pointers and gradients may, so all agree at the same step.
        if not (is_sharded or self._zero) or self._agreed == (batch.counts, batch.traits):
            return self._prepare(batch, states, is_sharded)
        known = set(states)
        groups = self._zero.groups if self._zero else collectives.groups_of(batch.params)
        try:
            with collectives.together(groups) as facts:
                plan, steps = self._prepare(batch, states, is_sharded)
                facts += plan.communicated_shapes()
        except Exception:
            for param in states.keys() - known:  # or the ranks would differ in whether they have any state
                del states[param]
            raise
        self._agreed = (batch.counts, batch.traits)
        return plan, steps

    def _new_plan(self, batch: Batch, states: States) -> Plan:
        params = iter(batch.params)
        for count, traits in zip(batch.counts, batch.traits, strict=True):
            wrappers.check_fsdp1(self._rule, traits, list(itertools.islice(params, count)))
            if self._zero:
                self._zero.check(self._rule, traits)
        numbers = self._zero.numbers(batch.params) if self._zero else ()
        return Plan(self._rule, batch._replace(numbers=numbers), states)

    def _prepare(self, batch: Batch, states: States, is_sharded: bool) -> tuple[Plan, list[BucketStep]]:
        if is_sharded:
            batch = batch._replace(grads=sharding.local_gradients(batch.grads, batch.params))
        layouts = [None if grad is None else grad.layout for grad in batch.grads]
        if not set(layouts) <= {None, torch.strided}:
            batch = batch._replace(grads=list(map(_dense, batch.grads)))
        key = (tuple(map(id, batch.params)), tuple(layouts), batch.counts, batch.traits, batch.first)
        plan = self.plans.get(key)
        steps = plan.gather(batch, states) if plan else None
        if plan is None or steps is None:
            # One plan for each parameter when they step one by one, or else a few for all of them.
            if len(self.plans) > (len(states) if len(batch.params) == 1 else 3):
                self.plans.clear()
            plan = self.plans[key] = self._new_plan(batch, states)
            steps = plan.gather(batch, states)
            assert steps is not None
        return plan, steps
