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


class LossTrend:
    """How the loss has moved. Each number is NaN if no loss was finite."""

    def __init__(self, losses: Floats) -> None:
        finite = losses[np.isfinite(losses)]
        window = max(3, len(finite) // 10)
        noise = median(abs(np.diff(finite)))  # from batch to batch
        # The very first where the loss moves at once; else a median, since one batch is noisy.
        first, early = median(finite[:1]), median(finite[:7])
        self.first = first if abs(early - first) > 4 * noise else early
        self.last = median(finite[-window:])
        self.best = min(self.first, -largest(-block_medians(finite, window)))
        # The last loss over the first, which says nothing of a loss that is not positive.
        self.left = self.last / self.first if self.first > 0 and finite.min() >= 0 else np.nan
        self.fell = self.first - self.last > max(2 * noise, 0.01 * abs(self.first))
        # It has given back half of what it had gained, or more, and not by chance.
        rise = self.last - self.best
        lost_gains = rise > max(0.5 * (self.first - self.best), 0.2 * abs(self.best))
        self.rebounded = lost_gains and (rise > 3 * noise or self.left > 3)


class Trends:
    """Tables have a row for each sample and a column for each of `layers`, with NaN where unknown."""

    def __init__(self, history: History, settings: Settings) -> None:
        self.history, self.settings = history, settings
        self.losses: Floats = np.array(history.losses)
        self.lrs: Floats = np.array(history.lrs)
        self.loss = LossTrend(self.losses)
        norms = np.array(history.gradient_norms)
        # The indices of the records that had a step with a gradient: finite, and not all zero.
        self.stepped = np.flatnonzero(np.isfinite(norms) & (norms > 0))
        # At those records, as the rule uses them: after its own clipping.
        self.gradient_norms: Floats = norms[self.stepped].clip(max=settings.clip or np.inf)

        recorded = (sample for sample in history.samples if sample.step <= len(self.losses))
        self.samples = [sample for sample in recorded if np.isfinite(sample.weight_sq).all()]
        self.steps = np.array([sample.step for sample in self.samples], dtype=np.int64)
        latest = {layer.name: layer for sample in self.samples for layer in sample.layers}
        self.layers = sorted(latest.values(), key=lambda layer: layer.order)
        self.sizes = np.array([layer.size for layer in self.layers], dtype=float)
        place = {layer.name: index for index, layer in enumerate(self.layers)}
        self._columns = [[place[layer.name] for layer in sample.layers] for sample in self.samples]
        self.trained = self.where(lambda layer: layer.group is not None and layer.had_gradient)
        self.without_gradient = self.where(lambda layer: layer.group is not None) & ~self.trained
        # Biases start at zero and gains barely move, so matrices are the measure of a run that has any.
        matrices = self.trained & self.where(lambda layer: layer.is_matrix)
        self.main = matrices if matrices.any() else self.trained

        self.update_ratio = self.table(lambda sample: np.sqrt(sample.update_sq / sample.weight_sq))
        self.typical_ratio = self.typical(self.update_ratio)
        self.growth = self.table(lambda sample: np.sqrt(sample.weight_sq / sample.start_sq))
        self.path_sq = self.table(lambda sample: sample.path_sq)
        # The layers that move although `step()` never finds a gradient, as when they step in backward.
        self.stepped_unseen = self.without_gradient & (self.path_sq > 0).any(axis=0)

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
    def step_descent(self) -> Floats:
        """The cosine between an update and the way down after it: negative if the step went too far."""
        return self._descent(lambda sample: sample.gradient_update, lambda sample: sample.update_sq)

    @cached_property
    def path_descent(self) -> Floats:
        """The same for the whole path: positive if the loss would fall further along it."""
        return self._descent(lambda sample: sample.gradient_path, lambda sample: sample.path_sq)

    def _descent(self, product: Callable[[Sample], Floats], square: Callable[[Sample], Floats]) -> Floats:
        sizes = self.sizes * self.trained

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

    def gradient_left(self, since: float = 0.0) -> float:
        """The last gradient norms over those after this share of the run. It nears 0 at a minimum."""
        start = int(since * len(self.gradient_norms))
        return median(self.gradient_norms[-10:]) / median(self.gradient_norms[start : start + 10])
