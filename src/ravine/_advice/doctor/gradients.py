"""Findings from the series of gradient norms: spikes, and averages that cannot forget large gradients."""

import math
from typing import Any

import numpy as np

from ravine._advice.doctor.finding import Finding, rounded
from ravine._advice.doctor.history import Floats
from ravine._advice.doctor.trends import Trends, block_medians, largest, median

WINDOW = 10
SPIKE = 10.0
# How far old gradients outweigh fresh ones in the momentum: sound runs peaked near 2, stale ones from 8.
STALE_PEAK, STALE_SHARE, STALE_STEPS = 4.0, 0.25, 60
INFLATED_SQUARES = 8.0


def gradient_spikes(trends: Trends) -> Finding | None:
    norms = trends.gradient_norms
    if len(norms) < 3 * WINDOW:
        return None
    levels = block_medians(norms, WINDOW)
    # A spike stands above what comes before it and after it; a lasting rise is something else.
    around = np.maximum(np.r_[np.inf, levels[:-1]], np.r_[levels[1:], 0])
    heights = norms / np.repeat(around, WINDOW)[: len(norms)]
    # Near a loss of 0 the norm jumps about harmlessly, far below where it began.
    spikes = np.flatnonzero(np.isfinite(heights) & (heights > SPIKE) & (norms > 2 * levels[0]))
    # They matter once their squares, which is what Adam averages, outweigh all other steps together.
    if (heights[spikes] ** 2).sum() < len(norms):
        return None
    usual = median(norms)
    clip = rounded(2 * usual)
    return Finding(
        kind="gradient_spikes",
        summary=f"At {len(spikes)} of {len(norms)} steps the gradient was up to "
        f"{heights[spikes].max():.0f} times as large as just before and after.",
        evidence={
            "spikes": len(spikes),
            "first_step": trends.stepped[spikes[0]] + 1,
            "largest_norm": norms[spikes].max(),
            "usual_norm": usual,
        },
        layers=trends.loudest(trends.stepped[spikes]),
        remedy=f"Clip the gradient norm at {clip:g}, and look at the batches of those steps.",
        settings={"max_grad_norm": clip},
    )


def stale_momentum(trends: Trends) -> Finding | None:
    norms, settings = trends.gradient_norms, trends.settings
    if len(norms) < STALE_STEPS + 2 * WINDOW or trends.loss.left < 0.1:
        return None
    if trends.gradient_left(since=0.25) < 0.05 or trends.gradient_left() < 1e-5:
        return None  # On the way into a minimum, every gradient is smaller than the last.
    moments = np.unique(np.linspace(2 * WINDOW, len(norms), 200).astype(int))
    spacing = (len(norms) - 2 * WINDOW) / len(moments)

    def lasting(stale: Any) -> bool:
        return bool(stale.mean() > STALE_SHARE and stale.sum() * spacing > STALE_STEPS)

    excess = np.array([_old_momentum(norms[:end], settings.momentum) for end in moments])
    inflation = np.array([_inflation(norms[:end], settings.square_decay) for end in moments])
    if largest(excess) > STALE_PEAK and lasting(excess > 1):
        beta, weight, stale = settings.momentum, largest(excess), excess > 1
        summary = f"Old, large gradients outweigh fresh ones in the momentum, by up to {weight:.0f} times,"
    elif lasting(inflation > INFLATED_SQUARES) and not trends.loss.left < 0.35:
        beta, weight, stale = settings.square_decay, largest(inflation), inflation > INFLATED_SQUARES
        summary = f"Old, large gradients fill the squared average and shorten steps up to {weight:.0f}-fold,"
    else:
        return None
    usual = median(norms)
    new: dict[str, Any] = {"max_grad_norm": rounded(usual)}
    remedy = f"Clip the gradient norm at {new['max_grad_norm']:g}"
    betas = tuple(map(float, settings.group.get("betas") or ()))
    if beta > 0.95 and beta in betas:
        slow = 1 if settings.is_lion or beta == settings.square_decay else 0
        new["betas"] = (min(betas[0], 0.9), 0.95 if slow else betas[1], *betas[2:])
        remedy += f", and shorten the memory with betas={new['betas']}"
    elif beta > 0.95 and "momentum" in settings.group:
        new["momentum"] = 0.9
        remedy += ", and shorten the memory with momentum=0.9"
    return Finding(
        kind="stale_momentum",
        summary=f"{summary} for {stale.mean():.0%} of the run.",
        evidence={
            "old_over_fresh": weight,
            "stale_share": stale.mean(),
            "memory_steps": 1 / (1 - beta),
            "largest_norm": norms.max(),
            "usual_norm": usual,
        },
        layers=trends.loudest(trends.stepped[np.argsort(-norms)[: 2 * WINDOW]]),
        remedy=f"{remedy}.",
        settings=new,
    )


def _remembered(norms: Floats, beta: float) -> tuple[Floats, Floats]:
    """The latest norms, newest first, and their weights in a running average."""
    recent = norms[::-1][: math.ceil(20 / (1 - beta))]
    return recent, (1 - beta) * beta ** np.arange(len(recent))


def _old_momentum(norms: Floats, beta: float) -> float:
    """What gradients well above today's size left in the momentum, over what today's noise would leave."""
    if not 0 < beta < 1:
        return math.nan
    recent, weights = _remembered(norms, beta)
    now = np.median(recent[:WINDOW])
    return float(weights @ np.maximum(recent - 1.5 * now, 0) / (now * math.sqrt((1 - beta) / (1 + beta))))


def _inflation(norms: Floats, beta: float) -> float:
    """The root of the squared average, over today's gradient norm."""
    if not 0 < beta < 1:
        return math.nan
    recent, weights = _remembered(norms, beta)
    return float(np.sqrt(weights @ recent**2 / weights.sum()) / np.median(recent[:WINDOW]))
