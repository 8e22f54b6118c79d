"""Parameters that share a program and a device, and so a launch for each stage."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends import select
from ravine._backends.interface import Array, Launch, Slab, Tensors
from ravine._engine import collectives, sharding
from ravine._engine.host import HostValues
from ravine._engine.layout import Layout, torch_dtype
from ravine._engine.program import Stage
from ravine._engine.state import StateDict, copy_weights
from ravine._engine.trace import GRAD, WEIGHT
from ravine._expressions.expr import Space, Stored
from ravine._expressions.functions import AXES
from ravine._formats import noise

GroupValues = Sequence[Mapping[str, Any]]
_dtype, _shape, _nbytes = attrgetter("dtype"), attrgetter("shape"), attrgetter("nbytes")


class Member(NamedTuple):
    place: int  # in the lists of parameters and gradients
    number: int  # among all of the optimizer's parameters, for its rounding noise
    group: int
    layout: Layout
    is_fusable: bool


class Bucket:
    def __init__(self, members: Sequence[Member], backend: str) -> None:
        self.members = members
        first = members[0].layout
        self.program, self.device = first.program, first.device
        self.split = first.sharding.split if first.sharding else None
        self._sharded_arrays = [a.name for a in self.program.arrays if self.split and first.dims(a)]
        self.places = [member.place for member in members]
        self.noise_keys = noise.parameter_keys([member.number for member in members])
        self.groups, self.group_of = np.unique([member.group for member in members], return_inverse=True)
        self.sizes = {axis: np.array([m.layout.global_size(axis) for m in members], float) for axis in AXES}
        self.orders = {index: m.layout.order for index, m in enumerate(members) if m.layout.order}
        self.scratch = {a.name: self.slab(a) for a in self.program.scratch if a.space is not Space.ELEMENTS}
        self.backends: set[str] = set()
        self.launches = {stage: self._bind(stage, backend) for stage in self.program.stages}
        # Shapes and strides are slower to read, and are needed only where some tensor is not one run.
        is_plain = not self.orders and all(member.is_fusable for member in members)
        self._facts: tuple[Callable[[Tensor], Any], ...] = (
            (_dtype, _nbytes, Tensor.is_contiguous) if is_plain else (_dtype, _shape, Tensor.stride)
        )
        self._expected: list[list[Any]] | None = None
        self._pointers: list[np.ndarray[Any, Any]] = []

    def slab(self, array: Stored) -> Slab:
        sizes = [math.prod(m.layout.array_shape(array, m.layout.local_shape)) for m in self.members]
        return Slab(sizes, torch_dtype(array), self.device)

    def _bind(self, stage: Stage, backend: str) -> list[Launch]:
        launches = []
        for is_fusable, requested in ((True, backend), (False, "eager")):
            grids = {
                i: m.layout.grid(stage.space)
                for i, m in enumerate(self.members)
                if m.is_fusable is is_fusable
            }
            if grids:
                name, launch = select.bind(requested, stage.kernel, grids, self.device)
                self.backends.add(name)
                launches.append(launch)
        return launches

    def gather(
        self, params: Sequence[Tensor], grads: Sequence[Any], state: Mapping[Tensor, StateDict]
    ) -> "BucketStep | None":
        """This step's tensors, or None if any is not where and what it was when the bucket was made.

        A stale pointer corrupts memory, so this runs on every step; it is most of a step's host time.
        No tensor is held between steps, since its owner may want the memory back.
        """
        owners, own_grads = (list(map(each.__getitem__, self.places)) for each in (params, grads))
        states = list(map(state.__getitem__, owners))
        try:
            kept = {a.name: list(map(itemgetter(a.name), states)) for a in self.program.arrays}
            steps = list(map(itemgetter("step"), states))
            for name in self._sharded_arrays:
                kept[name] = list(map(sharding.part_of, kept[name]))
            weights = list(map(sharding.part_of, owners)) if self.split else owners
        except (KeyError, AttributeError):
            return None

        fixed = {WEIGHT: weights, **kept}
        found: list[list[Any]] = [list(map(Tensor.data_ptr, tensors)) for tensors in fixed.values()]
        found += [list(map(_nbytes, tensors)) for tensors in kept.values()]
        found += [list(map(read, tensors)) for read in self._facts for tensors in (weights, own_grads)]
        grad_pointers = list(map(Tensor.data_ptr, own_grads))
        found += [list(map(Tensor.get_device, own_grads)), [grad_pointers.count(0)]]
        if self._expected is None:
            self._expected = found
            self._pointers = [np.array(pointers, np.int64) for pointers in found[: len(fixed)]]
        elif found != self._expected:
            return None

        arrays: dict[str, Array] = {GRAD: Tensors(own_grads, np.array(grad_pointers, np.int64), self.orders)}
        full_size = {WEIGHT} | {a.name for a in self.program.arrays if a.space is Space.ELEMENTS}
        for (name, tensors), pointers in zip(fixed.items(), self._pointers, strict=True):
            arrays[name] = Tensors(tensors, pointers, self.orders if name in full_size else {})
        return BucketStep(self, owners, states, steps, arrays | self.scratch)


class BucketStep:
    """A bucket's tensors for the length of one step."""

    def __init__(
        self,
        bucket: Bucket,
        params: list[Tensor],
        states: list[StateDict],
        steps: list[int],
        arrays: dict[str, Array],
    ) -> None:
        self.bucket, self._params, self._states, self._arrays = bucket, params, states, arrays
        self._steps = np.array(steps, np.int64) + 1

    def start(self, groups: GroupValues, next_groups: Callable[[], GroupValues]) -> None:
        self._groups = groups
        # Not a bound method: a cycle would keep the gradients alive until the next collection.
        supply = partial(
            _host_value, self.bucket, self._steps, {"option": lambda: groups, "next": next_groups}
        )
        self._host = HostValues(supply, len(self._states))
        for index in np.flatnonzero(self._steps == 1).tolist():
            weight = sharding.local(self._params[index])
            copy_weights(self._states[index], self.bucket.members[index].layout, weight)

    def run(self, stage: Stage) -> None:
        for array in stage.sums:
            self.bucket.scratch[array.name].buffer.zero_()
        for array, _ in stage.transforms:
            self._arrays[array.name] = self.bucket.slab(array)
        arrays = [self._arrays[array.name] for array in stage.arrays]
        scalars = self._host.table(stage.scalars)
        for launch in self.bucket.launches[stage]:
            launch(arrays, scalars)
        for array, function in stage.transforms:
            jobs = []
            for index, (_, _, group, layout, _) in enumerate(self.bucket.members):
                part = self._arrays[array.name].tensor(index).view(layout.local_shape)
                on_whole = partial(_call_with, function, self._groups[group])
                jobs.append(collectives.Job(on_whole, layout.sharding, part))
            collectives.transform(jobs, self.bucket.split)

    def finish(self) -> None:
        for state, step in zip(self._states, self._steps.tolist(), strict=True):
            state["step"] = step
        # Kernels write past autograd, which must still notice that a saved weight has changed.
        torch.autograd.graph.increment_version(self._params)
        self._arrays.clear()


def _call_with(function: Callable[..., Tensor], options: Mapping[str, Any], tensor: Tensor) -> Tensor:
    with torch.autocast(tensor.device.type, enabled=False):  # The caller's precision is not the rule's.
        return function(tensor, options)


def _host_value(
    bucket: Bucket, steps: Any, sources: Mapping[str, Callable[[], GroupValues]], source: str, *key: Any
) -> Any:
    if source == "step":
        return steps.astype(float)
    if source == "noise_key":
        return noise.step_keys(bucket.noise_keys, steps)
    if source == "size":
        return bucket.sizes[key[0]]
    (name, index), groups = key, sources[source]()
    values = [groups[group][name] if index is None else groups[group][name][index] for group in bucket.groups]
    return float(values[0]) if len(values) == 1 else np.array(values, float)[bucket.group_of]
