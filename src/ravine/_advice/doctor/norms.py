"""The gradient norm of every step, read from the few tensors that carry most of it."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ravine._advice.doctor.history import Floats
from ravine._advice.doctor.sampling import Probe, parts_of

TENSORS_PER_STEP = 6

# The norms of each part. They stay on their device, so that the host need not wait for them.
Reading = list[Sequence[Tensor]]


class NormReader:
    """`share` is how much of the whole norm these tensors are taken to hold."""

    def __init__(self, probes: Sequence[Probe], share: float = 1.0) -> None:
        self._parts = parts_of(probes)
        self._probes = [probe for part in self._parts for probe in part.probes]
        self._scales = np.array([probe.norm_scale for probe in self._probes]) / share

    def read(self, loss_scale: Tensor | None) -> Reading:
        reading = [part.gradient_norms() for part in self._parts]
        if loss_scale is None:
            return reading
        return [[norm / loss_scale.to(norm.device).reshape(()) for norm in norms] for norms in reading]

    def loudest(self, reading: Reading) -> "NormReader":
        """A cheaper reader for the next steps."""
        if len(self._probes) <= TENSORS_PER_STEP:
            return self
        norms = self._table([reading])[0].tolist()
        chosen = sorted(range(len(norms)), key=norms.__getitem__)[-TENSORS_PER_STEP:]
        whole = math.hypot(*norms)
        if not 0 < whole < math.inf:
            return self
        share = math.hypot(*(norms[index] for index in chosen)) / whole
        return NormReader([self._probes[index] for index in chosen], share)

    def totals(self, readings: Sequence[Reading]) -> Iterator[tuple[float, str]]:
        """For each reading, the norm and the name of the tensor with the largest part in it."""
        for norms in self._table(readings).tolist():
            name = self._probes[norms.index(max(norms))].layer.name
            yield math.hypot(*norms), name

    def _table(self, readings: Sequence[Reading]) -> Floats:
        by_part = (list(itertools.chain(*rows)) for rows in zip(*readings, strict=True))
        parts = [torch.stack(norms).cpu().numpy().reshape(len(readings), -1) for norms in by_part]
        table: Floats = np.concatenate(parts, axis=1) * self._scales
        table[np.isnan(table)] = math.inf
        return table
