"""What the Doctor keeps of a run: a few numbers a step, and a few a tensor for each sampled step."""

import math
from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SIXTEEN_BITS = ("bfloat16", "float16")
# Sizes relative to the tensor's RMS. Rounding is several times finer for the first kind than for the second.
SMALL_WEIGHT, LARGE_WEIGHT = 0.15, 0.6


@dataclass(eq=False)
class Layer:
    """A trainable tensor. `group` is its place among the optimizer's groups, if it has one."""

    name: str
    order: int
    size: int
    is_matrix: bool
    dtype: str
    group: int | None
    had_gradient: bool = False


@dataclass(frozen=True)
class Sample:
    """One step and the gradient that follows it. The arrays hold a mean for each of `layers`.

    The next gradient comes from a new batch, so it judges the step without the step's own noise.
    The path leads from the first weights that the Doctor saw to the weights after this step.
    """

    step: int
    layers: tuple[Layer, ...]
    start_sq: Floats
    weight_sq: Floats
    update_sq: Floats
    path_sq: Floats
    gradient_sq: Floats
    gradient_update: Floats
    gradient_path: Floats
    zero_gradient: Floats
    small_motion: Floats
    large_motion: Floats


def summarise(
    step: int,
    layers: tuple[Layer, ...],
    counts: NDArray[np.int64],
    *,
    start: Floats,
    before: Floats,
    after: Floats,
    gradient: Floats,
) -> Sample:
    offsets = np.cumsum(counts) - counts

    def mean(values: NDArray[np.generic]) -> Floats:
        return np.add.reduceat(values, offsets, dtype=np.float64) / counts

    with np.errstate(all="ignore"):
        update, path, square = after - before, after - start, after * after
        weight_sq = mean(square)
        small_motion = large_motion = np.full(len(layers), np.nan)
        if any(layer.dtype in SIXTEEN_BITS for layer in layers):
            relative = np.where(gradient == 0, np.nan, square / np.repeat(weight_sq, counts))
            small, large = relative < SMALL_WEIGHT**2, relative > LARGE_WEIGHT**2
            small_motion, large_motion = (mean(abs(update) * kind) / mean(kind) for kind in (small, large))
        return Sample(
            step=step,
            layers=layers,
            start_sq=mean(start * start),
            weight_sq=weight_sq,
            update_sq=mean(update * update),
            path_sq=mean(path * path),
            gradient_sq=mean(gradient * gradient),
            gradient_update=mean(gradient * update),
            gradient_path=mean(gradient * path),
            zero_gradient=mean(gradient == 0),
            small_motion=small_motion,
            large_motion=large_motion,
        )


@dataclass(frozen=True)
class Replayed:
    """A step of one tensor against its fp64 reference. Sizes are RMS values."""

    step: int
    layer: str
    expected_update: float
    error: float
    is_wrong: bool


@dataclass
class History:
    """The series have an entry for each call of `record`.

    A gradient norm is NaN where no step was taken, and infinite where the gradient was not finite.
    `loudest` names the tensor with the largest gradient.
    """

    losses: "array[float]" = field(default_factory=lambda: array("d"))
    lrs: "array[float]" = field(default_factory=lambda: array("d"))
    gradient_norms: "array[float]" = field(default_factory=lambda: array("d"))
    loudest: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    # For each step that was checked, whether its gradient was added to that of the step before.
    carried_over: list[bool] = field(default_factory=list)
    replays: dict[int, Replayed] = field(default_factory=dict)

    def add_step(self, loss: float, lr: float, norm: float = math.nan, loudest: str = "") -> None:
        self.losses.append(loss)
        self.lrs.append(lr)
        self.gradient_norms.append(norm)
        self.loudest.append(loudest)
