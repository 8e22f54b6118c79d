"""One step of a bucket: each stage's numbers, its launches, and the torch code between them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ravine._backends.devices import widest_float
from ravine._backends.interface import Active, Scalar
from ravine._compiler.expr import Space, Stored
from ravine._compiler.program import Stage
from ravine._compiler.trace import Transform
from ravine._distributed import collectives
from ravine._runtime import batches
from ravine._runtime.bucket import Bucket, Gathered
from ravine._runtime.host import leaves_of, scalars_of
from ravine._runtime.offload import copied_to_device
from ravine._runtime.store import copy_weights


class GroupValues(Protocol):
    values: dict[str, Any]
    leaves: dict[tuple[Any, ...], Scalar]


Groups = Mapping[int, GroupValues]  # by the group's number
NextValues = dict[int, dict[str, Any]]  # by group, the running values that the step changes
_AS_THEY_ARE = contextlib.nullcontext()


class _Leaves(dict[tuple[Any, ...], Scalar]):
    """What a bucket's host programs start from. Those that differ between its tensors are made on demand."""

    __slots__ = ("active", "bucket", "groups", "next_values", "numbers")
    bucket: Bucket
    active: Active
    groups: Groups
    numbers: list[int]  # of the groups
    next_values: NextValues

    def __missing__(self, key: tuple[Any, ...]) -> Scalar:
        members = slice(self.active.first, self.active.end)
        match key:
            case ("parameter_key",):
                self[key] = self.bucket.parameter_keys[members]
            case ("size", axis):
                self[key] = self.bucket.sizes[axis][members]
            case ("next", *rest):
                changes, now = self.next_values, ("option", *rest)
                found = [
                    leaves_of("option", changes[n]).get(now, self.groups[n].leaves[now]) for n in self.numbers
                ]
                self[key] = self._by_group(found, members)
            case _:
                self[key] = self._by_group([self.groups[n].leaves[key] for n in self.numbers], members)
        return self[key]

    def _by_group(self, values: Sequence[Any], members: slice) -> Scalar:
        first: Scalar = values[0]
        is_on_host = not any(map(torch.is_tensor, values))
        if values.count(first) == len(values) if is_on_host else all(value is first for value in values):
            return first
        group_of = np.searchsorted(self.numbers, self.bucket.group_of[members])
        if is_on_host:
            return np.asarray(np.take(values, group_of))
        device = self.bucket.device
        wide = widest_float(device)
        filled = functools.partial(torch.full, (), dtype=wide, device=device)
        tensors = [value.to(device, wide) if isinstance(value, Tensor) else filled(value) for value in values]
        return torch.stack(tensors)[self.bucket.upload("groups", group_of)]


class BucketStep:
    def __init__(
        self, gathered: Gathered, groups: Groups, next_values: NextValues, now: Scalar, replicas: Any
    ) -> None:
        bucket, active, self._params, self._states, steps, columns, self._staged, _ = gathered
        self._gathered, self._replicas = gathered, replicas
        self.bucket, self._active, self._groups = bucket, active, groups
        self._arrays = bucket.arrays(gathered)
        self._counts, starting = bucket.counts.begin(steps, active)
        for place in starting:
            layout = bucket.members[active.indices[place]].layout
            copy_weights(self._states[place], layout, columns[1][place], layout.states)
        first, last = bucket.members[active.first].group, bucket.members[active.end - 1].group
        self._leaves = leaves = _Leaves(groups[first].leaves if first == last else ())
        leaves.bucket, leaves.active, leaves.groups, leaves.next_values = bucket, active, groups, next_values
        # A group in between may have other flags, and so lack these options.
        leaves.numbers = (
            [first] if first == last else [n for n in bucket.members_by_group if first <= n <= last]
        )
        leaves["step",], leaves["clock",] = self._counts, now

    def run(self, stage: Stage) -> None:
        bucket, arrays = self.bucket, self._arrays
        for array in stage.sums:
            bucket.scratch[array.name].buffer.zero_()
        for array, _ in stage.transforms:
            arrays[array.name] = bucket.slab(array)
        scalars = scalars_of(stage)(self._leaves, bucket.upload)
        active = self._active
        if self._gathered.rows and stage.space in (Space.ELEMENTS, Space.ROWS):
            if not (others := self._run_rows(stage, scalars)):
                return
            active = Active.of(others)
            scalars = self._among(scalars, active.first, active.end)
        operands = [arrays[array.name] for array in stage.arrays]
        with copied_to_device(bucket, stage, operands, active) if bucket.copies_state else _AS_THEY_ARE:
            for launch in bucket.launches[stage]:
                launch(operands, scalars, active)
        for array, function in stage.transforms:
            self._transform(array, function)

    def _among(self, scalars: Sequence[Any], first: int, end: int) -> list[Scalar]:
        members = slice(first - self._active.first, end - self._active.first)
        return [value[members] if value.ndim else value for value in scalars]

    def _run_rows(self, stage: Stage, scalars: Sequence[Scalar]) -> list[int]:
        """Runs the members that have sparse gradients, and gives the others."""
        bucket, gathered, indices = self.bucket, self._gathered, self._active.indices
        for place, rows in gathered.rows.items():
            if rows.values.numel():
                index, operands = indices[place], bucket.operands_by_rows(gathered, place, stage)
                launch = bucket.row_launches[index, len(rows.shape)][stage]
                launch(operands, self._among(scalars, index, index + 1), rows)
        return [index for place, index in enumerate(indices) if place not in gathered.rows]

    def _transform(self, array: Stored, transform: Transform) -> None:
        bucket, indices = self.bucket, self._active.indices
        members = [bucket.members[index] for index in indices]
        parts = zip(members, self._arrays[array.name].select(indices), strict=True)
        views = ((member.layout.sharding, part.view(member.layout.local_shape)) for member, part in parts)
        jobs = [collectives.Share(place, *view) for place, view in enumerate(views)]
        jobs.sort(key=lambda job: members[job.number].layout.shape)  # so that each rank gets as many of each

        def work(wholes: list[tuple[int, Tensor]]) -> None:
            items = (batches.Item(whole, members[place], self._states[place]) for place, whole in wholes)
            batches.run(transform, items, self._groups, self._leaves["clock",])

        if bucket.split and transform.state:
            collectives.transform_everywhere(jobs, bucket.split, work)
        elif not (bucket.split or transform.state) and self._replicas:
            collectives.transform_replicated(jobs, self._replicas, work)
        else:
            collectives.transform(jobs, bucket.split, work)

    def free_temporaries(self) -> None:
        self._arrays.clear()

    def finish(self) -> None:
        for weight, copy in self._staged:
            with torch.no_grad():
                weight.copy_(copy)
        self.bucket.counts.end(self._states, self._active, self._counts)
        # Kernels write past autograd, which must still notice that a saved weight has changed.
        torch.autograd.graph.increment_version(self._params)
