"""A plan puts an optimizer's parameters into buckets, and takes steps for those that have gradients."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import StreamOrder, is_capturing, widest_float
from ravine._backends.interface import Active, Scalar
from ravine._compiler.program import Stage
from ravine._compiler.trace import StepFunction, Traits
from ravine._distributed import collectives, sharding
from ravine._runtime.bucket import Bucket, Gathered, Member
from ravine._runtime.checks import Footprints, check_not_capturing, usable_gradient, usable_weight
from ravine._runtime.host import picker
from ravine._runtime.layout import Layout
from ravine._runtime.saved_form import StateDict
from ravine._runtime.stepping import BucketStep, Groups, NextValues
from ravine._runtime.store import Store

Totals = dict[Any, Any]  # by name, or by name and group: floats, or tensors on a device
Rounds = list[list[tuple[int, Stage]]]  # the stages that run together, each with its bucket's number
_NO_STATE: StateDict = {}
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


def _bucketed(members: Sequence[Member], batch: Batch, replicas: int) -> list[Bucket]:
    """Keys hold nothing that differs between ranks, so that all ranks' collectives line up."""
    buckets: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
    in_waves = (m for m in members if m.layout.program.has_transforms or m.layout.is_offloaded)
    waves = dict(_waves(in_waves, replicas))
    for member in members:
        layout = member.layout
        if batch.capturable and layout.program.has_matrix_state:
            raise ValueError(
                "capturable=True is not supported: this rule's matrix code counts steps on the host."
            )
        split = layout.sharding and layout.sharding.split
        buckets[layout.backend, layout.program, layout.device, split, waves.get(member.place)].append(member)
    return [Bucket(alike, batch.capturable) for alike in buckets.values()]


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


def _rounds(buckets: Sequence[Bucket]) -> tuple[Rounds, Rounds]:
    """All buckets go through a level together, so that they share its collectives. Those with a transform
    go on alone from there, to need one temporary at a time. The second list needs all reports."""
    rounds: dict[tuple[Any, ...], list[tuple[int, Stage]]] = defaultdict(list)
    for number, bucket in enumerate(buckets):
        program = bucket.program
        for stage in program.stages:
            alone = number if stage.level >= program.first_transform else -1
            rounds[stage.level >= program.first_to_need_reports, alone, stage.level].append((number, stage))
    first, second = ([rounds[key] for key in sorted(rounds) if key[0] is side] for side in (False, True))
    return first, second


class Plan:
    """It covers every parameter that may get a gradient, so that an absent one is only a row with no work."""

    def __init__(self, rule: StepFunction, batch: Batch, members: Sequence[Member], replicas: int) -> None:
        """`replicas` ranks hold the same parameters, and share out the work on matrices."""
        self._rule, self.batch, self.members = rule, batch, {member.place: member for member in members}
        self.buckets = _bucketed(members, batch, replicas)
        self._rows = {m.place: (b, index) for b in self.buckets for index, m in enumerate(b.members)}
        self._pick_others = picker([place for place in range(len(batch.params)) if place not in self._rows])
        self._keys: list[Tensor] = []
        self._pick_states = picker([0] * len(batch.params))
        self._footprints = Footprints(len(batch.params))
        self._rounds: dict[tuple[Bucket, ...], tuple[Rounds, Rounds]] = {}
        devices = {bucket.device for bucket in self.buckets}
        self._offloading = {
            m.layout.device for m in members if m.layout.is_offloaded and m.layout.device.type == "cuda"
        }
        self._device_types = {device.type: device for device in devices}
        self._streams = [StreamOrder(device) for device in devices if device.type == "cuda"]
        self.sums_stay_on_device = batch.capturable or list(self._device_types) != ["cpu"]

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

    def gather_all(self, grads: Sequence[Tensor | None], store: Store) -> list[Gathered] | None:
        """Takes each parameter's gradient. Gives None if the plan does not fit them."""
        if any(map(is_not, self._pick_others(grads), itertools.repeat(None))):
            return None
        gathered, by_place = [], self._states_by_place(store.states)
        for bucket in self.buckets:
            picked, states = bucket.pick(grads), bucket.pick(by_place)
            if all(present := list(map(is_not, picked, itertools.repeat(None)))):
                gathered.append(bucket.gather(bucket.everyone, picked, states))
            elif indices := list(itertools.compress(bucket.everyone.indices, present)):
                pick = picker(indices)
                gathered.append(bucket.gather(Active.of(indices), pick(picked), pick(states)))
        return self._checked(gathered, store)

    def _states_by_place(self, states: Mapping[Tensor, StateDict]) -> Sequence[StateDict]:
        """A tensor's hash is Python code, so states are found by their position while the keys stay."""
        if len(states) != len(self._keys) or not all(map(is_, states, self._keys)):
            self._keys = list(states)
            positions = {id(key): position for position, key in enumerate(self._keys)}
            self._pick_states = picker([positions.get(id(p), len(states)) for p in self.batch.params])
        return self._pick_states([*states.values(), _NO_STATE])

    def gather_some(self, grads: Mapping[int, Tensor], store: Store) -> list[Gathered] | None:
        """Takes some gradients by their parameters' places, in a time that does not grow with the others."""
        if not grads.keys() <= self._rows.keys():
            return None
        chosen: dict[Bucket, dict[int, Tensor]] = defaultdict(dict)
        for place in sorted(grads):
            bucket, index = self._rows[place]
            chosen[bucket][index] = grads[place]
        gathered = []
        for bucket, by_index in chosen.items():
            states = [store.states.get(bucket.members[index].param, _NO_STATE) for index in by_index]
            gathered.append(bucket.gather(Active.of(list(by_index)), list(by_index.values()), states))
        return self._checked(gathered, store)

    def _checked(self, gathered: list[Gathered], store: Store) -> list[Gathered] | None:
        for stream in self._streams:
            stream.follow()
        changed = [(each, place) for each in gathered for place in each.bucket.changed(each, store)]
        return gathered if not changed or self._admit(changed, gathered, store) else None

    @torch.no_grad()
    def _admit(self, changed: list[tuple[Gathered, int]], gathered: list[Gathered], store: Store) -> bool:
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
        is_ready = {member.place: store.is_ready(member.param, member.layout.parts) for member in members}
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
            if not is_ready[member.place] or member.layout.block:  # Codes may refer to a moved second moment.
                store.repair(member.param, member.layout, weight)
        for (each, place), member, pair in zip(changed, members, tensors, strict=True):
            each.bucket.accept(each, place, *pair, store.states[member.param])
        return True

    def rounds(self, buckets: tuple[Bucket, ...]) -> tuple[Rounds, Rounds]:
        if (rounds := self._rounds.get(buckets)) is None:
            if len(self._rounds) > len(self.members):
                self._rounds.clear()
            rounds = self._rounds[buckets] = _rounds(buckets)
        return rounds


class PlannedStep:
    """One step on checked tensors. Call `begin`, work out the running values from `totals`, and `finish`."""

    def __init__(
        self, plan: Plan, gathered: list[Gathered], groups: Groups, now: Scalar, replicas: Any = None
    ) -> None:
        """`now` seeds the rounding noise, and `replicas` is a process group."""
        self._plan, self._next_values = plan, NextValues()
        self._steps = [BucketStep(each, groups, self._next_values, now, replicas) for each in gathered]
        self._first, self._second = plan.rounds(tuple([each.bucket for each in gathered]))

    def _run(self, rounds: Rounds) -> None:
        steps = self._steps
        for work in rounds:
            _run_together([(steps[number], stage) for number, stage in work])
            for number, stage in work:
                if stage is steps[number].bucket.program.stages[-1]:
                    steps[number].free_temporaries()

    def begin(self) -> None:
        self._run(self._first)

    def totals(self, by_group: bool) -> Totals:
        """What the rule reported, summed over the tensors that take this step."""
        reports: dict[Any, list[Tensor]] = defaultdict(list)
        for bucket in (step.bucket for step in self._steps):
            for name, array in bucket.program.reports.items():
                reports[name].append(buffer := bucket.scratch[array.name].buffer)
                for group, members in bucket.members_by_group.items() if by_group else ():
                    reports[name, group].append(buffer[members])
        if self._plan.sums_stay_on_device:
            return {name: _total(parts) for name, parts in reports.items()}
        return {
            name: float(sum(x.numpy().sum(dtype=np.float64) for x in parts))
            for name, parts in reports.items()
        }

    def finish(self, next_values: NextValues) -> None:
        if self._second:
            self._next_values.update(next_values)
            self._run(self._second)
        for step in self._steps:
            step.finish()
