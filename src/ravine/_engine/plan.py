"""A plan puts an optimizer's parameters into buckets, and takes steps for those that have gradients."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import StreamOrder, is_capturing, widest_float
from ravine._backends.interface import Active
from ravine._engine import collectives, named, sharding, state
from ravine._engine.bucket import Bucket, Gathered, Member
from ravine._engine.checks import Footprints, check_not_capturing, usable_gradient, usable_weight
from ravine._engine.counts import Clock
from ravine._engine.host import picker
from ravine._engine.layout import Layout, Rule
from ravine._engine.program import Stage
from ravine._engine.replicas import Replicas
from ravine._engine.stepping import BucketStep, Groups, NextValues
from ravine._engine.trace import Traits

States = MutableMapping[Tensor, state.StateDict]
Totals = dict[Any, Any]  # by name, or by name and group: floats, or tensors on a device
_NO_STATE: state.StateDict = {}
# Bounds the temporary that `Trace.transform` needs, unless one tensor is larger.
_TRANSFORMED_ON_A_CPU, _TRANSFORMED_ELSEWHERE = 1 << 22, 1 << 25


class Batch(NamedTuple):
    """All parameters in the optimizer's order, with `counts` of them in each group."""

    params: list[Tensor]
    counts: list[int]
    traits: list[Traits]
    capturable: bool

    def holds(self, params: Sequence[Tensor], groups: Sequence[int], places: Sequence[int]) -> bool:
        starts = [0, *itertools.accumulate(self.counts[: max(groups) + 1])]
        return all(
            starts[group] <= place < starts[group + 1] and self.params[place] is param
            for param, group, place in zip(params, groups, places, strict=True)
        )


def _waves(members: Iterable[Member], replicas: int) -> Iterator[tuple[int, int]]:
    """Each place's wave. A wave is transformed or copied at once: like shapes, and enough for each rank to
    have some."""
    wave = size = count = 0
    for member in sorted(members, key=lambda member: member.layout.shape):
        layout = member.layout
        ranks = (
            1 if layout.program.has_matrix_state else layout.sharding.ranks if layout.sharding else replicas
        )
        limit = _TRANSFORMED_ON_A_CPU if layout.device.type == "cpu" else _TRANSFORMED_ELSEWHERE
        if count % ranks == 0 and size + math.prod(layout.shape) > limit * ranks:
            wave, size, count = wave + 1, 0, 0
        size, count = size + math.prod(layout.shape), count + 1
        yield member.place, wave


def _bucketed(members: Sequence[Member], batch: Batch, replicas: Replicas | None) -> list[Bucket]:
    """Keys hold nothing that differs between ranks, so that all ranks' collectives line up."""
    buckets: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
    backends = [dict(traits)["backend"] for traits in batch.traits]
    waves = dict(
        _waves(
            (each for each in members if each.layout.program.has_transforms or each.layout.is_offloaded),
            replicas.ranks if replicas else 1,
        )
    )
    for member in members:
        layout = member.layout
        if batch.capturable and layout.program.has_matrix_state:
            raise ValueError(
                "capturable=True is not supported: this rule's matrix code counts steps on the host."
            )
        split = layout.sharding and layout.sharding.split
        buckets[backends[member.group], layout.program, layout.device, split, waves.get(member.place)].append(
            member
        )
    return [Bucket(own, key[0], batch.capturable, replicas) for key, own in buckets.items()]


def _total(buffers: Sequence[Tensor]) -> Tensor:
    """In fp64 where the device has it, so that zeros for absent gradients leave no trace."""
    home = next((buffer.device for buffer in buffers if not buffer.is_cpu), buffers[0].device)
    joined = torch.cat([buffer.to(home) for buffer in buffers]) if len(buffers) > 1 else buffers[0]
    return joined.sum(dtype=widest_float(home))


def _run_together(work: Iterable[tuple[BucketStep, Stage]]) -> None:
    across_ranks, pooled = [], []
    for step, stage in work:
        step.run(stage)
        if stage.sums:
            scratch, split = step.bucket.scratch, step.bucket.split
            if split:
                across_ranks += [(scratch[a.name].buffer, stage.space & ~a.space, split) for a in stage.sums]
            pooled += [scratch[array.name].buffer for array in stage.pooled]
    if across_ranks:
        collectives.all_reduce(across_ranks)
    if pooled:
        total = _total(pooled)
        for buffer in pooled:
            buffer.copy_(total)


def _rounds(buckets: Sequence[Bucket]) -> list[list[tuple[int, Stage]]]:
    """All buckets go through a level together, so that they share its collectives. Those with a transform
    go on alone from there, to need one temporary at a time. What needs all reports comes after the rest."""
    rounds: dict[tuple[Any, ...], list[tuple[int, Stage]]] = defaultdict(list)
    for number, bucket in enumerate(buckets):
        program = bucket.program
        for stage in program.stages:
            alone = number if stage.level >= program.first_transform else -1
            rounds[stage.level >= program.first_to_need_reports, alone, stage.level].append((number, stage))
    return [rounds[key] for key in sorted(rounds)]


class Plan:
    """It covers every parameter that may get a gradient, so that an absent one is only a row with no work."""

    def __init__(
        self, rule: Rule, batch: Batch, members: Sequence[Member], clock: Clock, replicas: Replicas | None
    ) -> None:
        self._clock = clock
        self._rule, self.batch, self.members = rule, batch, {member.place: member for member in members}
        self.buckets = _bucketed(members, batch, replicas)
        self._rows = {m.place: (b, index) for b in self.buckets for index, m in enumerate(b.members)}
        self._pick_others = picker([place for place in range(len(batch.params)) if place not in self._rows])
        self._keys: list[Tensor] = []
        self._pick_states = picker([0] * len(batch.params))
        self._footprints = Footprints(len(batch.params))
        self._rounds: dict[tuple[Bucket, ...], list[list[tuple[int, Stage]]]] = {}
        devices = {bucket.device for bucket in self.buckets}
        self._offloading = {
            m.layout.device for m in members if m.layout.is_offloaded and m.layout.device.type == "cuda"
        }
        self._device_types = {device.type: device for device in devices}
        self._streams = [StreamOrder(device) for device in devices if device.type == "cuda"]
        self._sums_stay_on_device = batch.capturable or list(self._device_types) != ["cpu"]

    def wait_for_offloaded_state(self) -> None:
        """The host may read or edit it as soon as the step has returned."""
        for device in self._offloading:
            if not is_capturing(device.type):
                torch.cuda.synchronize(device)

    def captured_device(self) -> torch.device | None:
        """The device whose work is being recorded in a graph, if any."""
        for device_type, device in self._device_types.items():
            if is_capturing(device_type):
                return device
        return None

    def gather_all(self, grads: Sequence[Tensor | None], states: States) -> list[Gathered] | None:
        """Takes each parameter's gradient. Gives None if the plan does not fit them."""
        if any(map(is_not, self._pick_others(grads), itertools.repeat(None))):
            return None
        gathered, by_place = [], self._states_by_place(states)
        for bucket in self.buckets:
            own, own_states = bucket.pick(grads), bucket.pick(by_place)
            if all(present := list(map(is_not, own, itertools.repeat(None)))):
                gathered.append(bucket.gather(bucket.everyone, own, own_states))
            elif indices := list(itertools.compress(bucket.everyone.indices, present)):
                pick = picker(indices)
                gathered.append(bucket.gather(Active.of(indices), pick(own), pick(own_states)))
        return self._checked(gathered, states)

    def _states_by_place(self, states: States) -> Sequence[state.StateDict]:
        """A tensor's hash is Python code, so states are found by their position while the keys stay."""
        if len(states) != len(self._keys) or not all(map(is_, states, self._keys)):
            self._keys = list(states)
            positions = {id(key): position for position, key in enumerate(self._keys)}
            self._pick_states = picker([positions.get(id(p), len(states)) for p in self.batch.params])
        return self._pick_states([*states.values(), _NO_STATE])

    def gather_some(self, grads: Mapping[int, Tensor], states: States) -> list[Gathered] | None:
        """Takes some gradients by their parameters' places, in a time that does not grow with the others."""
        if not grads.keys() <= self._rows.keys():
            return None
        chosen: dict[Bucket, dict[int, Tensor]] = defaultdict(dict)
        for place in sorted(grads):
            bucket, index = self._rows[place]
            chosen[bucket][index] = grads[place]
        gathered = []
        for bucket, own in chosen.items():
            own_states = [states.get(bucket.members[index].param, _NO_STATE) for index in own]
            gathered.append(bucket.gather(Active.of(list(own)), list(own.values()), own_states))
        return self._checked(gathered, states)

    def _checked(self, gathered: list[Gathered], states: States) -> list[Gathered] | None:
        for stream in self._streams:
            stream.follow()
        changed = [(each, place) for each in gathered for place in each.bucket.changed(each)]
        return gathered if not changed or self._admit(changed, gathered, states) else None

    @torch.no_grad()
    def _admit(self, changed: list[tuple[Gathered, int]], gathered: list[Gathered], states: States) -> bool:
        """Checks tensors that are new or have changed. Whatever can refuse the step does so here."""
        members, tensors = [], []
        for each, place in changed:
            each.bucket.forget(index := each.active.indices[place])
            member, grad = each.bucket.members[index], each.columns[0][place]
            layout = Layout(self._rule, self.batch.traits[member.group], member.param, grad.dtype)
            if layout.facts != member.layout.facts:
                return False
            members.append(member)
            weight = usable_weight(sharding.local(member.param), layout, member.number)
            grad = grad if place in each.rows else usable_gradient(grad, weight, layout, member.number)
            tensors.append((grad, weight))
            self._footprints.note(member.place, weight)
        stepping = {each.bucket.members[i].place for each in gathered for i in each.active.indices}
        for place in self._footprints.overlaid(stepping, lambda place: self.members[place].number):
            bucket, index = self._rows[place]
            bucket.forget(index)
        is_ready = {m.place: state.is_ready(states.get(m.param, {}), m.layout) for m in members}
        for each in gathered:
            unfit = each.bucket.counts.unfit(each.steps, each.active)
            if unfit or not each.bucket.launches or not all(is_ready.values()):
                check_not_capturing(each.bucket.device)
            if not each.bucket.launches:
                each.bucket.compile()
            for place, rows in each.rows.items():
                if (key := (each.active.indices[place], len(rows.shape))) not in each.bucket.row_launches:
                    each.bucket.compile_rows(*key)
        for member, (_, weight) in sorted(zip(members, tensors, strict=True), key=lambda pair: pair[0].place):
            if not is_ready[member.place]:
                state.repair(own := states.get(member.param, {}), member.layout, weight, self._clock)
                states[member.param] = own
            named.add_names(states[member.param], member.layout, self._clock)
        for (each, place), member, pair in zip(changed, members, tensors, strict=True):
            each.bucket.accept(each, place, *pair, states[member.param])
        return True

    def run(self, gathered: list[Gathered], groups: Groups, next_values: NextValues) -> None:
        """`next_values` is called only once the reports are in."""
        buckets = tuple([each.bucket for each in gathered])
        if (rounds := self._rounds.get(buckets)) is None:
            if len(self._rounds) > len(self.members):
                self._rounds.clear()
            rounds = self._rounds[buckets] = _rounds(buckets)
        now = self._clock.now()
        steps = [BucketStep(each, groups, next_values, now) for each in gathered]
        for work in rounds:
            _run_together([(steps[number], stage) for number, stage in work])
            for number, stage in work:
                if stage is buckets[number].program.stages[-1]:
                    steps[number].free_temporaries()
        for step in steps:
            step.finish()

    def totals(self, gathered: list[Gathered], by_group: bool) -> Totals:
        """What the rule reported, summed over the tensors that took this step."""
        reports: dict[Any, list[Tensor]] = defaultdict(list)
        for each in gathered:
            for name, array in each.bucket.program.reports.items():
                reports[name].append(buffer := each.bucket.scratch[array.name].buffer)
                for group, members in each.bucket.members_by_group.items() if by_group else ():
                    reports[name, group].append(buffer[members])
        if self._sums_stay_on_device:
            return {name: _total(buffers) for name, buffers in reports.items()}
        return {
            name: float(sum(b.numpy().sum(dtype=np.float64) for b in own)) for name, own in reports.items()
        }
