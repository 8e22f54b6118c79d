"""Turns a history into the series that findings and charts are made from."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ravine._advice.doctor.history import Floats, History, Layer, Sample
from ravine._advice.doctor.settings import Settings

Mask = NDArray[np.bool_]

FEWEST_SAMPLES = 5


def median(values: Floats) -> float:
    """Of the values that are not NaN. With none it is NaN, which passes no threshold."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else np.nan


def mean(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def largest(values: Floats) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))


def block_medians(values: Floats, size: int) -> Floats:
    """The last block may be short."""
    whole = len(values) // size * size
    medians = np.median(values[:whole].reshape(-1, size), axis=1)
    return np.append(medians, median(values[whole:])) if whole < len(values) else medians


class Trends:
    """Tables have a row for each sample and a column for each of `layers`, with NaN where unknown."""

    def __init__(self, history: History, settings: Settings) -> None:
        self.history, self.settings = history, settings
        self.losses: Floats = np.array(history.losses)
        self.lrs: Floats = np.array(history.lrs)
        self.samples = [
            sample
            for sample in history.samples
            if sample.step <= len(self.losses) and np.isfinite(sample.weight_sq).all()
        ]
        self.steps = np.array([sample.step for sample in self.samples], dtype=np.int64)
        latest = {layer.name: layer for sample in self.samples for layer in sample.layers}
        self.layers = sorted(latest.values(), key=lambda layer: layer.order)
        place = {layer.name: index for index, layer in enumerate(self.layers)}
        self._columns = [[place[layer.name] for layer in sample.layers] for sample in self.samples]
        self.trained = self.where(lambda layer: layer.group is not None and layer.had_gradient)
        # Biases start at zero and gains barely move, so matrices are the measure of a run that has any.
        matrices = self.trained & self.where(lambda layer: layer.is_matrix)
        self.main = matrices if matrices.any() else self.trained

    def where(self, test: Callable[[Layer], bool]) -> Mask:
        return np.array([test(layer) for layer in self.layers], dtype=bool)

    def table(self, column: Callable[[Sample], Floats]) -> Floats:
        table = np.full((len(self.samples), len(self.layers)), np.nan)
        for row, columns, sample in zip(table, self._columns, self.samples, strict=True):
            row[columns] = column(sample)
        return np.where(np.isfinite(table), table, np.nan)

    def typical(self, table: Floats, among: Mask | None = None) -> Floats:
        """For each sample, the median over the main layers."""
        return np.array([median(row) for row in table[:, self.main if among is None else among]])

    def by_layer(self, table: Floats, summary: Callable[[Floats], float] = median) -> Floats:
        return np.array([summary(column) for column in table.T])

    def ranked(self, scores: Floats, among: Mask) -> tuple[str, ...]:
        """The names of the layers in `among`, highest score first."""
        return tuple(self.layers[index].name for index in np.argsort(-scores, kind="stable") if among[index])

    def loudest(self, steps: Iterable[int]) -> tuple[str, ...]:
        """The layers that had the largest gradient at these indices, most often first."""
        names = [name for step in steps if (name := self.history.loudest[step])]
        return tuple(sorted(dict.fromkeys(names), key=names.count, reverse=True))

    @cached_property
    def update_ratio(self) -> Floats:
        return self.table(lambda sample: np.sqrt(sample.update_sq / sample.weight_sq))

    @cached_property
    def growth(self) -> Floats:
        return self.table(lambda sample: np.sqrt(sample.weight_sq / sample.start_sq))

    @cached_property
    def travel(self) -> Floats:
        """The distance from the first weights, over the weights' size."""
        return self.table(lambda sample: np.sqrt(sample.path_sq / sample.weight_sq))

    @cached_property
    def step_descent(self) -> Floats:
        """The cosine between an update and the way down after it: negative if the step went too far."""
        return self._descent(lambda sample: sample.gradient_update, lambda sample: sample.update_sq)

    @cached_property
    def path_descent(self) -> Floats:
        """The same for the whole path: positive if the loss would fall further along it."""
        return self._descent(lambda sample: sample.gradient_path, lambda sample: sample.path_sq)

    def _descent(self, product: Callable[[Sample], Floats], square: Callable[[Sample], Floats]) -> Floats:
        sizes = np.array([layer.size for layer in self.layers]) * self.trained

        def total(column: Callable[[Sample], Floats]) -> Floats:
            return np.nansum(self.table(column) * sizes, axis=1)  # type: ignore[no-any-return]

        return -total(product) / np.sqrt(total(square) * total(lambda sample: sample.gradient_sq))

    @cached_property
    def at_full_lr(self) -> Mask:
        """The samples after the warm-up and before the lr has fallen far."""
        if not len(self.steps):
            return np.zeros(0, dtype=bool)
        still_high: Mask = self.lrs[self.steps - 1] >= 0.2 * self.lrs.max()
        return still_high & (self.steps > int(self.lrs.argmax()))

    @property
    def is_long_enough(self) -> bool:
        """Whether the size of the steps can be judged."""
        return bool(self.at_full_lr.sum() >= FEWEST_SAMPLES)

    @cached_property
    def stepped_unseen(self) -> Mask:
        """The layers that move although `step()` never finds a gradient, as when they step in backward."""
        moved = (self.table(lambda sample: sample.path_sq) > 0).any(axis=0)
        return self.where(lambda layer: layer.group is not None and not layer.had_gradient) & moved

    @cached_property
    def stepped(self) -> NDArray[np.int64]:
        """The indices of the records that had a step with a gradient: finite, and not all zero."""
        norms = np.array(self.history.gradient_norms)
        return np.flatnonzero(np.isfinite(norms) & (norms > 0))

    @cached_property
    def gradient_norms(self) -> Floats:
        """At those records, as the rule uses them: after its own clipping."""
        norms: Floats = np.array(self.history.gradient_norms)[self.stepped]
        return norms.clip(max=self.settings.clip or np.inf)

    def gradient_left(self, since: float = 0.0) -> float:
        """The last gradient norms over those after this share of the run. It nears 0 at a minimum."""
        start = int(since * len(self.gradient_norms))
        return median(self.gradient_norms[-10:]) / median(self.gradient_norms[start : start + 10])

    @cached_property
    def _finite_losses(self) -> Floats:
        return np.extract(np.isfinite(self.losses), self.losses)

    @cached_property
    def _loss_window(self) -> int:
        return max(3, len(self._finite_losses) // 10)

    @cached_property
    def first_loss(self) -> float:
        """The very first where the loss moves at once; else a median, since one batch is noisy."""
        first, early = median(self._finite_losses[:1]), median(self._finite_losses[:7])
        return first if abs(early - first) > 4 * self._loss_noise else early

    @cached_property
    def last_loss(self) -> float:
        return median(self._finite_losses[-self._loss_window :])

    @cached_property
    def best_loss(self) -> float:
        return min(self.first_loss, -largest(-block_medians(self._finite_losses, self._loss_window)))

    @cached_property
    def _loss_noise(self) -> float:
        """From batch to batch."""
        return median(abs(np.diff(self._finite_losses)))

    @property
    def loss_left(self) -> float:
        """The last loss over the first. NaN for a loss that is not positive, where that says nothing."""
        positive = self.first_loss > 0 and self._finite_losses.min() >= 0
        return self.last_loss / self.first_loss if positive else np.nan

    @property
    def loss_fell(self) -> bool:
        return self.first_loss - self.last_loss > max(2 * self._loss_noise, 0.01 * abs(self.first_loss))

    @property
    def loss_rebounded(self) -> bool:
        """Whether the loss has given back half of what it had gained, or more, and not by chance."""
        rise = self.last_loss - self.best_loss
        lost_gains = rise > max(0.5 * (self.first_loss - self.best_loss), 0.2 * abs(self.best_loss))
        return lost_gains and (rise > 3 * self._loss_noise or self.loss_left > 3)
