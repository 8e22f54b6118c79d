"""Findings that no tuning cures: NaN, a wrong step, parameters that are not trained, lost updates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ravine._advice.doctor.finding import Finding
from ravine._advice.doctor.history import SIXTEEN_BITS
from ravine._advice.doctor.step_sizes import scaled_step
from ravine._advice.doctor.trends import Trends, largest, mean

LOST_SHARE = 0.3


def non_finite(trends: Trends, poisoned: Sequence[str]) -> Finding | None:
    """`poisoned` names the parameters whose weights or state are not finite now."""
    bad_losses = np.flatnonzero(~np.isfinite(trends.losses))
    bad_gradients = np.flatnonzero(np.isinf(trends.history.gradient_norms))
    if not (len(bad_losses) or len(bad_gradients) or poisoned):
        return None
    first = int(min([*bad_losses[:1], *bad_gradients[:1]], default=len(trends.losses)))
    if first == len(trends.losses):
        summary = "Weights or optimizer state hold NaN or infinite values."
    else:
        culprit = "loss" if first in bad_losses[:1] else "gradient"
        summary = f"The {culprit} was not finite at step {first + 1}."
    losses, norms = np.abs(trends.losses[:first]), trends.gradient_norms[trends.stepped < first]
    exploded = any(largest(series[-5:]) > 10 * largest(series[:1]) for series in (losses, norms))
    leaped = largest(trends.typical_ratio[trends.steps <= first]) > 0.5
    group, eps = trends.settings.group, trends.settings.group.get("eps")
    half = any(layer.dtype == "float16" for sample in trends.history.samples[:1] for layer in sample.layers)
    settings: dict[str, Any] = {}
    if half and "weight_rounding" not in group and isinstance(eps, float) and eps < 1e-4:
        settings, advice = {"eps": 1e-3}, "Use fp32 state or set eps to 0.001."
        remedy = f"In fp16 state, eps and small squared gradients round to 0. {advice}"
    elif exploded or leaped:
        settings, advice = scaled_step(trends, 1 / 30)
        remedy = f"The run blew up just before. {advice}"
    else:
        remedy = "Nothing led up to it, so check that batch and the operations on it. Skip such a step."
    return Finding(
        kind="non_finite",
        summary=summary,
        evidence={
            "first_step": first + 1 if first < len(trends.losses) else np.nan,
            "bad_losses": len(bad_losses),
            "bad_gradients": len(bad_gradients),
            "bad_tensors": len(poisoned),
        },
        layers=tuple(dict.fromkeys([*trends.loudest(bad_gradients[:1]), *poisoned])),
        remedy=remedy,
        settings=settings,
    )


def wrong_step(trends: Trends) -> Finding | None:
    replays = trends.history.replays.values()
    wrong = [each for each in replays if each.is_wrong]
    if not wrong:
        return None
    first = wrong[0]
    return Finding(
        kind="wrong_step",
        summary=f"{len(wrong)} of {len(replays)} steps that were replayed in fp64 came out differently, "
        f"first step {first.step}.",
        evidence={
            "replays": len(replays),
            "wrong_replays": len(wrong),
            "error_rms": first.error,
            "expected_update_rms": first.expected_update,
        },
        layers=tuple(dict.fromkeys(each.layer for each in wrong)),
        remedy="Unless a hook of yours changes weights during the step, this is a bug in ravine: use "
        'backend="eager", and report it.',
        settings={"backend": "eager"},
    )


def gradients_not_zeroed(trends: Trends) -> Finding | None:
    checks = trends.history.carried_over
    if len(checks) < 2 or sum(checks) < 0.8 * len(checks):
        return None
    return Finding(
        kind="gradients_not_zeroed",
        summary=f"At {sum(checks)} of {len(checks)} steps that were checked, the gradient was added to that "
        "of the step before.",
        evidence={"checked_steps": len(checks), "carried_over": sum(checks)},
        layers=(),
        remedy="Call optimizer.zero_grad() once for each optimizer.step().",
    )


def parameters_left_out(trends: Trends) -> Finding | None:
    """Trainable tensors that this optimizer lacks, unless another optimizer moves them."""
    if len(trends.steps) < 2:
        return None
    watched_long = (~np.isnan(trends.path_sq)).sum(axis=0) >= 2
    missing = trends.where(lambda layer: layer.group is None) & watched_long & (trends.path_sq[-1] == 0)
    remedy = "Give them to the optimizer, or freeze them with requires_grad_(False) if that is meant."
    return _untrained(trends, missing, "need a gradient but are not in the optimizer", remedy)


def parameters_without_gradient(trends: Trends) -> Finding | None:
    if len(trends.steps) < 3:
        return None
    watched_long = ~np.isnan(trends.path_sq[-3]) & (trends.path_sq[-1] >= 0)
    unused = trends.without_gradient & ~trends.stepped_unseen & watched_long
    remedy = (
        "Look for a detach() or no_grad() on their way to the loss, or for an optimizer built before "
        "they were replaced. Freeze them if they are not meant to be used."
    )
    return _untrained(trends, unused, "are in the optimizer but never got a gradient", remedy)


def _untrained(trends: Trends, among: Any, why: str, remedy: str) -> Finding | None:
    if not among.any():
        return None
    sizes, weights = trends.sizes, trends.sizes[among].sum()
    return Finding(
        kind="parameters_left_out",
        summary=f"{among.sum()} of {len(among)} trainable tensors {why}.",
        evidence={"tensors": among.sum(), "weights": weights, "share": weights / sizes.sum()},
        layers=trends.ranked(sizes, among),
        remedy=remedy,
    )


def updates_lost(trends: Trends) -> Finding | None:
    """Under unbiased rounding, large weights move as far on average as small ones, which round finely."""
    protected = trends.settings.protected
    exposed = trends.where(lambda layer: layer.dtype in SIXTEEN_BITS and not protected[layer.group or 0])
    exposed &= trends.trained
    if not (exposed.any() and trends.is_long_enough and trends.lrs.any()):
        return None
    small = trends.by_layer(trends.table(lambda sample: sample.small_motion)[trends.at_full_lr], mean)
    large = trends.by_layer(trends.table(lambda sample: sample.large_motion)[trends.at_full_lr], mean)
    small = np.where(np.isnan(small), mean(small[exposed]), small)  # gains near 1 have no small elements
    lost = np.where(large == 0, 1.0, 1 - large / small)
    judged = exposed & trends.main if (exposed & trends.main).any() else exposed
    share = mean(np.maximum(lost[judged], -1))
    if not share > LOST_SHARE:
        return None
    remedy = 'Set weight_rounding="stochastic"'
    if "weight_rounding" not in trends.settings.group:
        remedy = "Keep the weights in fp32, or use ravine's class for this rule, which rounds stochastically"
    motions = {"motion_of_small": mean(small[judged]), "motion_of_large": mean(large[judged])}
    return Finding(
        kind="updates_lost",
        summary=f"About {share:.0%} of the update to the larger 16-bit weights is rounded away.",
        evidence={"lost_share": share, **motions},
        layers=trends.ranked(lost, exposed & (lost > LOST_SHARE)),
        remedy=f"{remedy}.",
        settings={"weight_rounding": "stochastic"},
    )
