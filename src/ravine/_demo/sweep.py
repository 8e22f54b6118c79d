"""Finds a good learning rate in a few runs, and tells when a run is lost."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

FACTOR = 3.0
MOST_TRIALS = 8
_RECENT_STEPS = 5


def sweep_lr(loss_at: Callable[[float], float], start: float, factor: float = FACTOR) -> dict[float, float]:
    """The loss at each lr tried, in rising order of lr.

    It steps away from `start` until the best lr has a neighbour on both sides. A diverged run counts as
    an infinite loss.
    """

    def lr(power: int) -> float:
        return float(f"{start * factor**power:.3g}")

    losses = {0: loss_at(lr(0))}
    while len(losses) < MOST_TRIALS:
        # Equal losses mean that nothing moves, unless they are all infinite.
        best = min(losses, key=lambda power: (losses[power], power if losses[power] == math.inf else -power))
        sides = [best - 1] if losses[best] == math.inf else [best + 1, best - 1]
        untried = [power for power in sides if power not in losses]
        if not untried:
            break
        losses[untried[0]] = loss_at(lr(untried[0]))
    return {lr(power): losses[power] for power in sorted(losses)}


def best_lr(trials: Mapping[float, float]) -> float:
    return min(trials, key=trials.__getitem__)


def has_diverged(losses: Sequence[float]) -> bool:
    """Whether the training loss is not a number, or has stayed far above its start for several steps."""
    if not math.isfinite(losses[-1]):
        return True
    # A loss that can be negative, such as a log density, has no scale to judge a rise by.
    if min(losses[:_RECENT_STEPS]) <= 0:
        return False
    # The first losses are averaged against noise, but may themselves be part of the explosion.
    ceiling = min(2 * fmean(losses[:_RECENT_STEPS]), 20 * losses[0])
    return min(losses[-_RECENT_STEPS:]) > ceiling
