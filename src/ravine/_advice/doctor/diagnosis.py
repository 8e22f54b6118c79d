"""Puts the findings in order, and drops those that another one explains."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ravine._advice.doctor import defects, gradients, step_sizes
from ravine._advice.doctor.finding import Finding, Kind
from ravine._advice.doctor.trends import FEWEST_SAMPLES, Trends

_FROM_BAD_GRADIENTS: set[Kind] = {"lr_too_high", "stale_momentum", "gradient_spikes"}
EXPLAINED_BY: dict[Kind, set[Kind]] = {
    "updates_lost": {"step_size_stuck"},
    **{kind: {"gradients_not_zeroed"} for kind in _FROM_BAD_GRADIENTS},
    # Any other fault slows a run, but tensors that are left out do not shorten the others' steps.
    "lr_too_low": set(get_args(Kind)) - {"lr_too_low", "parameters_left_out"},
}
# Spikes and stale momentum swell the weights too, but only so far. Beyond that, the lr is the cause.
RUNAWAY_GROWTH = 25.0
RECURRING_SPIKES = 3


def diagnose(trends: Trends, poisoned: Sequence[str]) -> list[Finding]:
    too_high, spikes = step_sizes.lr_too_high(trends), gradients.gradient_spikes(trends)
    stale, decay = gradients.stale_momentum(trends), step_sizes.decay_too_strong(trends, too_high)
    growth = too_high.evidence["weight_growth"] if too_high else 0
    recurring = spikes is not None and spikes.evidence["spikes"] >= RECURRING_SPIKES
    bad_gradients = [spikes] if recurring else [stale, spikes]
    if growth > RUNAWAY_GROWTH:
        tuning = [too_high, *bad_gradients, decay]
    elif stale or spikes:
        tuning = [*bad_gradients, decay]
    else:  # A large lr also makes the decay strong, but then the weights swell in spite of it.
        tuning = [too_high, decay] if growth > step_sizes.SWOLLEN / 2 else [decay, too_high]
    candidates = [
        defects.non_finite(trends, poisoned),
        defects.wrong_step(trends),
        defects.gradients_not_zeroed(trends),
        defects.parameters_left_out(trends),
        step_sizes.schedule_ended(trends),
        step_sizes.zero_start(trends),
        step_sizes.step_size_stuck(trends),
        defects.updates_lost(trends),
        *tuning,
        defects.parameters_without_gradient(trends),
        step_sizes.lr_too_low(trends),
    ]
    found = [finding for finding in candidates if finding is not None]
    kinds = {finding.kind for finding in found}
    return [_plain(finding) for finding in found if not EXPLAINED_BY.get(finding.kind, set()) & kinds]


def limits_of(trends: Trends) -> list[str]:
    """What an empty list of findings does not vouch for."""
    if not len(trends.losses):
        return ["Nothing has been recorded. Call record(loss) after each step."]
    if trends.stepped_unseen.any() and not trends.trained.any():
        return [
            "The weights move outside step(), as with step_in_backward(), so gradients and updates were not "
            "seen. Diagnose a short run with the plain step."
        ]
    if not len(trends.stepped):
        return ["The optimizer has taken no step with a usable gradient."]
    if not trends.is_long_enough:
        return [
            f"Steps that are too short or get lost show only after {FEWEST_SAMPLES} sampled steps since the "
            f"lr peaked, and there have been {trends.at_full_lr.sum()}."
        ]
    return []


def _plain(finding: Finding) -> Finding:
    """Evidence as finite Python numbers, which any logger takes."""
    evidence = {name: float(value) for name, value in finding.evidence.items() if math.isfinite(value)}
    return replace(finding, evidence=evidence)
