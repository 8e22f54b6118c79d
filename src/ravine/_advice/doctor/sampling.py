"""Reads a few fixed elements of every tensor. Sharded tensors give the same values as whole ones."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine import _torch
from ravine._advice.doctor.history import Floats, Layer
from ravine._distributed.sharding import Sharding, is_sharded, local, local_gradients

FEWEST_ELEMENTS, MOST_ELEMENTS, ELEMENTS_PER_SAMPLE = 64, 512, 32
# On a CPU, reading a larger gradient on every step would cost too much, so its norm is estimated.
LARGEST_EXACT_NORM = 2**15


@lru_cache(maxsize=256)
def sampled_positions(size: int) -> Tensor:
    count = min(size, max(FEWEST_ELEMENTS, min(MOST_ELEMENTS, size // ELEMENTS_PER_SAMPLE)))
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, count, replace=False)))


class Probe:
    """The sampled elements of one parameter that this rank answers for."""

    def __init__(self, param: Tensor, layer: Layer) -> None:
        self.param, self.layer = param, layer
        self.sharded = is_sharded(param)
        self.positions = sampled_positions(layer.size)
        self.count = len(self.positions)
        self.slots = torch.arange(self.count, device="cpu")
        self.kind = getattr(param, "device_mesh", None), local(param).device, param.dtype
        self._exact_norm = layer.size <= LARGEST_EXACT_NORM or not local(param).is_cpu
        self.norm_scale = 1.0 if self._exact_norm else math.sqrt(layer.size / self.count)
        self._is_replica = False
        if self.sharded:
            self._keep_local_positions(param)
        self.positions = self.positions.to(local(param).device)

    def _keep_local_positions(self, param: Any) -> None:
        places = zip(param.placements, param.device_mesh.get_coordinate(), strict=True)
        self._is_replica = any(placement.is_replicate() and rank > 0 for placement, rank in places)
        is_local, place = np.full(self.count, not self._is_replica), np.zeros(self.count, dtype=np.int64)
        wanted = np.unravel_index(self.positions.numpy(), param.shape or (1,))
        for indices, runs in zip(wanted, Sharding(param).runs, strict=False):
            held = np.fromiter(itertools.chain(*runs), dtype=np.int64)
            is_local &= np.isin(indices, held)
            place = place * len(held) + np.searchsorted(held, indices)
        slots = np.flatnonzero(is_local)
        self.positions, self.slots = torch.from_numpy(place[slots]), torch.from_numpy(slots)

    def _local_gradient(self) -> Tensor | None:
        return local_gradients([self.param.grad], [self.param])[0] if self.sharded else self.param.grad

    def weights(self) -> Tensor:
        return (local(self.param) if self.sharded else self.param).take(self.positions)

    def gradients(self) -> Tensor:
        grad = self._local_gradient()
        if grad is None:
            return self.positions.new_zeros(len(self.positions), dtype=self.param.dtype)
        if grad.is_sparse:
            width = self.layer.size // len(grad)
            rows = grad.index_select(0, self.positions // width).to_dense().reshape(-1, width)
            return rows.gather(1, self.positions[:, None] % width)[:, 0]
        return grad.take(self.positions)

    def norm_terms(self) -> Tensor:
        """What the gradient's norm is taken over, or estimated from."""
        grad = self._local_gradient()
        if grad is None or not self._exact_norm or self._is_replica:
            return self.gradients().detach()
        if grad.is_sparse:
            grad = grad.coalesce().values()
        return grad.detach() if grad.requires_grad else grad


class Part:
    """The probes that share a device, a type and a mesh, and so can be read together."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.probes = probes
        self.mesh, _, dtype = probes[0].kind
        self._wide = torch.float64 if dtype == torch.float64 else torch.float32

    @cached_property
    def _local_slots(self) -> Tensor:
        starts = itertools.accumulate((probe.count for probe in self.probes), initial=0)
        slots = torch.cat([probe.slots + start for probe, start in zip(self.probes, starts, strict=False)])
        return slots.to(self.probes[0].positions.device)

    def read(self, values_of: Callable[[Probe], Tensor]) -> Floats:
        values = torch.cat([values_of(probe) for probe in self.probes])
        if self.mesh is not None:
            whole = values.new_zeros(sum(probe.count for probe in self.probes), dtype=self._wide)
            values = sum_over(self.mesh, whole.index_copy_(0, self._local_slots, values.to(self._wide)))
        return values.cpu().double().numpy()

    def gradient_norms(self) -> Sequence[Tensor]:
        norms = _torch.foreach_norm([probe.norm_terms() for probe in self.probes], 2, self._wide)
        if self.mesh is None:
            return norms
        return sum_over(self.mesh, torch.stack(norms).square()).sqrt().unbind()


def sum_over(mesh: Any, values: Tensor) -> Tensor:
    values = values.to(mesh.device_type)
    for dim in range(mesh.ndim):
        torch.distributed.all_reduce(values, group=mesh.get_group(dim))
    return values


def parts_of(probes: Iterable[Probe]) -> list[Part]:
    alike: dict[tuple[Any, ...], list[Probe]] = defaultdict(list)
    for probe in probes:
        alike[probe.kind].append(probe)
    return [Part(members) for members in alike.values()]


class Sampler:
    """Reads all watched tensors into one vector, in which each of `layers` has a stretch."""

    def __init__(self, probes: Iterable[Probe]) -> None:
        self._parts = parts_of(probes)
        self.probes = [probe for part in self._parts for probe in part.probes]
        self.layers = tuple(probe.layer for probe in self.probes)
        self.counts = np.array([probe.count for probe in self.probes], dtype=np.int64)
        self.mesh = next((part.mesh for part in self._parts if part.mesh is not None), None)

    def weights(self) -> Floats:
        return np.concatenate([part.read(Probe.weights) for part in self._parts])

    def gradients(self) -> Floats:
        return np.concatenate([part.read(Probe.gradients) for part in self._parts])

    def stretches(self, vector: Floats) -> dict[str, Floats]:
        """Views, by name."""
        views = np.split(vector, np.cumsum(self.counts)[:-1])
        return {layer.name: view for layer, view in zip(self.layers, views, strict=False)}
