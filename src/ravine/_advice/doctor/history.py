"""What the Doctor keeps of a run: a few numbers a step, and a few a tensor for each sampled step."""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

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


class Elements(NamedTuple):
    """The sampled elements of all layers: first weights, those around a step, and the next gradient."""

    start: Floats
    before: Floats
    after: Floats
    gradient: Floats


class Sample:
    """One step and the gradient that follows it. The arrays hold a mean for each of `layers`.

    The next gradient comes from a new batch, so it judges the step without the step's own noise.
    The path leads from the first weights that the Doctor saw to the weights after this step.
    """

    def __init__(
        self, step: int, layers: tuple[Layer, ...], counts: NDArray[np.int64], elements: Elements
    ) -> None:
        self.step, self.layers = step, layers
        start, before, after, gradient = elements
        offsets = np.cumsum(counts) - counts

        def mean(values: NDArray[np.generic]) -> Floats:
            return np.add.reduceat(values, offsets, dtype=np.float64) / counts

        with np.errstate(all="ignore"):
            update, path = after - before, after - start
            self.start_sq, self.weight_sq = mean(start**2), mean(after**2)
            self.update_sq, self.path_sq = mean(update**2), mean(path**2)
            self.gradient_sq, self.zero_gradient = mean(gradient**2), mean(gradient == 0)
            self.gradient_update, self.gradient_path = mean(gradient * update), mean(gradient * path)
            self.small_motion = self.large_motion = np.full(len(layers), np.nan)
            if any(layer.dtype in SIXTEEN_BITS for layer in layers):
                relative = np.where(gradient == 0, np.nan, after**2 / np.repeat(self.weight_sq, counts))
                small, large = relative < SMALL_WEIGHT**2, relative > LARGE_WEIGHT**2
                self.small_motion = mean(abs(update) * small) / mean(small)
                self.large_motion = mean(abs(update) * large) / mean(large)


@dataclass(frozen=True)
class Replayed:
    """A step of one tensor against its fp64 reference. Sizes are RMS values."""

    step: int
    layer: str
    expected_update: float
    error: float
    is_wrong: bool


class History:
    """The series have an entry for each call of `record`.

    A gradient norm is NaN where no step was taken, and infinite where the gradient was not finite.
    `loudest` names the tensor with the largest gradient.
    """

    def __init__(self) -> None:
        self.losses, self.lrs, self.gradient_norms = array("d"), array("d"), array("d")
        self.loudest: list[str] = []
        self.samples: list[Sample] = []
        # For each step that was checked, whether its gradient was added to that of the step before.
        self.carried_over: list[bool] = []
        self.replays: dict[int, Replayed] = {}

    def add_step(self, loss: float, lr: float, norm: float = math.nan, loudest: str = "") -> None:
        self.losses.append(loss)
        self.lrs.append(lr)
        self.gradient_norms.append(norm)
        self.loudest.append(loudest)
