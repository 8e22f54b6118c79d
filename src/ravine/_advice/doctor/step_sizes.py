"""Findings about how far the weights move: the lr, an estimated step size, and weight decay."""

import math
from typing import Any

import numpy as np

from ravine._advice.doctor.finding import Finding, rounded
from ravine._advice.doctor.history import SIXTEEN_BITS
from ravine._advice.doctor.trends import FEWEST_SAMPLES, Trends, largest, mean, median

# Growth alone is no fault: long runs get there slowly, and a normalised network can thrive on it.
# It counts when it is fast and the loss stalls or units die.
SWOLLEN, FAST_UPDATE, STALLED_LOSS, DEAD_SHARE = 10.0, 0.01, 0.4, 0.4
# Cosines with the way down. Along their path, tuned runs stayed under 0.03.
PATH_STILL_DOWNHILL, STEP_STILL_DOWNHILL, GOOD_PROGRESS = 0.05, 0.02, 0.35
NO_MOTION = 2e-6
# A cosine spends under 1% of a run below this share of its peak, and three tenfold drops stay above it.
NO_LR, IDLE_SHARE = 1e-4, 0.15
USUAL_DECAY = 0.5
STUNTED, USUAL_ADAM_UPDATE = 0.25, 0.25
# Published recipes remove at most about 0.1% of a weight in a step.
STRONG_SHRINK, SOUND_SHRINK, COLLAPSED = 4e-3, 1e-4, 0.5


def lr_too_high(trends: Trends) -> Finding | None:
    if not len(trends.steps):
        return None
    growth = largest(trends.typical(trends.growth))
    ratio = largest(trends.typical_ratio)
    overshoot = -mean(trends.step_descent[1:])
    zeros = trends.typical(trends.table(lambda sample: sample.zero_gradient))
    died = median(zeros[-3:]) - zeros[0]
    if trends.loss.rebounded and (ratio > FAST_UPDATE / 3 or overshoot > 0.05):
        summary = f"The loss climbed from {trends.loss.best:.3g} to {trends.loss.last:.3g}."
    elif growth > SWOLLEN and ratio > FAST_UPDATE and died > DEAD_SHARE:
        summary = f"The weights grew {growth:.0f}-fold, and {died:.0%} of them stopped getting a gradient."
    elif growth > SWOLLEN and ratio > FAST_UPDATE and trends.loss.left > STALLED_LOSS:
        summary = f"The weights grew {growth:.0f}-fold while the loss stayed at {trends.loss.last:.3g}."
    elif trends.loss.left > 0.95 and trends.is_long_enough and ratio > 2 * FAST_UPDATE and overshoot > 0.02:
        summary = f"Steps of up to {ratio:.0%} of the weights' size overshoot, and the loss does not fall."
    else:
        return None
    ratios = trends.by_layer(trends.update_ratio)
    settings, advice = scaled_step(trends, 1 / 30 if growth > 2.5 * SWOLLEN else 1 / 10)
    evidence = {"weight_growth": growth, "update_ratio": ratio, "step_descent": -overshoot}
    return Finding(
        kind="lr_too_high",
        summary=summary,
        evidence=evidence | _losses(trends),
        layers=trends.ranked(ratios, trends.main & (ratios >= median(ratios[trends.main]))),
        remedy=f"{advice} Warm up if the run does not.",
        settings=settings,
    )


def lr_too_low(trends: Trends) -> Finding | None:
    if not trends.is_long_enough or trends.loss.left < GOOD_PROGRESS or trends.gradient_left() < 0.1:
        return None
    full = np.flatnonzero(trends.at_full_lr)
    along_path = trends.path_descent[full[-max(FEWEST_SAMPLES, len(full) // 2) :]]
    path, step = mean(along_path), mean(trends.step_descent[full])
    ratio = largest(trends.typical_ratio[full])
    # The distance from the first weights, over the weights' size.
    travel = trends.typical(trends.table(lambda sample: np.sqrt(sample.path_sq / sample.weight_sq)))[-1]
    beyond_chance = path > 2 * math.sqrt(mean((along_path - path) ** 2) / len(along_path))
    # A run whose gradient has vanished, as at a minimum, also stands still, but it has been somewhere.
    motionless = ratio < NO_MOTION and travel < NO_MOTION * len(trends.losses) and not trends.loss.fell
    if motionless and len(trends.stepped):
        summary = f"A step changes the weights by {ratio:.1e} of their size, and the loss does not fall."
    elif path > PATH_STILL_DOWNHILL and step > STEP_STILL_DOWNHILL and beyond_chance:
        seen = "New batches keep pointing the way the weights have been going"
        summary = f"{seen}, so longer steps would gain more."
    else:
        return None
    ratios = trends.by_layer(trends.update_ratio[full])
    settings, advice = scaled_step(trends, 100 if motionless else 10 if travel < 0.5 else 3)
    if not trends.lrs.any():
        settings = {}
        advice = "The lr has been 0 all along. Set one, and check that the scheduler is stepped."
    return Finding(
        kind="lr_too_low",
        summary=summary,
        evidence={"path_descent": path, "step_descent": step, "update_ratio": ratio} | _losses(trends),
        layers=trends.ranked(-ratios, trends.main & (ratios <= median(ratios[trends.main]))),
        remedy=advice,
        settings=settings,
    )


def schedule_ended(trends: Trends) -> Finding | None:
    lrs = trends.lrs
    if not lrs.any():
        return None
    after_peak = lrs[lrs.argmax() :]
    idle = np.flatnonzero(after_peak < NO_LR * lrs.max())
    if len(idle) < max(10, IDLE_SHARE * len(lrs)):
        return None
    first = int(lrs.argmax() + idle[0] + 1)
    return Finding(
        kind="schedule_ended",
        summary=f"The lr had fallen to nothing by step {first}, so {len(idle)} of {len(lrs)} steps changed "
        "no weight.",
        evidence={"first_step": first, "idle_share": len(idle) / len(lrs), "peak_lr": lrs.max()},
        layers=(),
        remedy="Give the scheduler the run's number of optimizer steps, and step it once for each of those: "
        "not for each batch under accumulation, nor for each batch if it counts epochs.",
    )


def zero_start(trends: Trends) -> Finding | None:
    """LAMB's step is a share of a tensor's own size, so one that starts at 0 grows only by that share."""
    settings = trends.settings
    if not (settings.is_lamb and trends.is_long_enough) or settings.group.get("min_trust_ratio"):
        return None
    from_zero = trends.main & (trends.table(lambda sample: sample.start_sq)[0] == 0)
    first_steps = np.flatnonzero(trends.at_full_lr)[:FEWEST_SAMPLES]
    updates = trends.by_layer(np.sqrt(trends.table(lambda sample: sample.update_sq))[first_steps])
    sizes, others = np.sqrt(trends.table(lambda sample: sample.weight_sq)[-1]), trends.main & ~from_zero
    share = median(updates[from_zero]) / median(updates[others])
    if not share < STUNTED:
        return None
    floor = rounded(median(sizes[others]) / USUAL_ADAM_UPDATE / 2)
    where = "" if "min_trust_ratio" in settings.group else " in ravine.Lamb"
    return Finding(
        kind="zero_start",
        summary=f"{from_zero.sum()} matrices started at 0, as LoRA's B does. LAMB moves a tensor by a share "
        f"of its own size, so their steps began at {share:.1%} of the others'.",
        evidence={"tensors": from_zero.sum(), "update_share": share} | _losses(trends),
        layers=trends.ranked(-updates, from_zero),
        remedy=f"Set min_trust_ratio to {floor:g}{where}, or use AdamW.",
        settings={"min_trust_ratio": floor},
    )


def step_size_stuck(trends: Trends) -> Finding | None:
    settings, group = trends.settings, trends.settings.group
    if settings.step_size is None or settings.lr is None or not trends.is_long_enough:
        return None
    first = float(group.get("d0", 1e-6))
    ratio = largest(trends.typical_ratio[trends.at_full_lr])
    if settings.step_size * settings.lr > 3 * first or ratio > 1e-3 or trends.loss.left < GOOD_PROGRESS:
        return None
    gradient_size = math.sqrt(median(trends.typical(trends.table(lambda sample: sample.gradient_sq))))
    new: dict[str, Any]
    if settings.lr < 0.1:
        new, remedy = {"lr": 1.0}, "Set lr to 1: for this rule it only multiplies the estimate."
    elif group.get("growth_rate", math.inf) < 1.01:
        new, remedy = {"growth_rate": math.inf}, "Lift the limit: set growth_rate to inf."
    elif group.get("d_coef", 1) < 0.1:
        new, remedy = {"d_coef": 1.0}, "Set d_coef to 1."
    elif 0 < gradient_size < 10 * group.get("eps", 0):
        new = {"eps": rounded(gradient_size / 1000)}
        remedy = f"Set eps to {new['eps']:g}: gradients of {gradient_size:.1g} drown in the present one."
    else:
        new = {"d0": rounded(first * 100)}
        remedy = f"Start higher: set d0 to {new['d0']:g}."
        if any(layer.dtype in SIXTEEN_BITS for layer in trends.layers) and not all(settings.protected):
            remedy += " The first steps are lost to 16-bit rounding; ravine's stochastic rounding keeps them."
    return Finding(
        kind="step_size_stuck",
        summary=f"The estimated step size is {settings.step_size:.2g}; it started at {first:.2g}.",
        evidence={"d": settings.step_size, "d0": first, "lr": settings.lr, "update_ratio": ratio},
        layers=trends.ranked(-trends.by_layer(trends.update_ratio), trends.main),
        remedy=remedy,
        settings=new,
    )


def decay_too_strong(trends: Trends, too_high: Finding | None) -> Finding | None:
    settings = trends.settings
    decayed = trends.trained & trends.where(lambda layer: settings.weight_decays[layer.group or 0] > 0)
    if not decayed.any():
        return None
    rates = np.array([settings.shrink_rates[layer.group or 0] for layer in trends.layers]) * decayed
    worst = trends.layers[int(np.where(decayed, rates, -1).argmax())].group or 0
    rate, decay = settings.shrink_rates[worst], settings.weight_decays[worst]
    sizes = trends.typical(trends.growth, decayed & trends.main)
    # L2 decay has no rate that the settings reveal, so a quick collapse of the weights counts as well.
    collapsed = ((sizes < COLLAPSED) & (trends.steps < 1000)).any() and not trends.loss.left < GOOD_PROGRESS
    if too_high and decay <= USUAL_DECAY and not settings.decays_by_schedule[worst]:
        return None  # Such a decay is strong only because the lr multiplies it.
    if rate > STRONG_SHRINK:
        summary = f"Weight decay removes {rate:.2%} of each weight in every step."
        concerned = rates > STRONG_SHRINK
    elif collapsed:
        summary = f"The decayed weights have shrunk to {np.nanmin(sizes):.0%} of their first size."
        concerned = decayed
    else:
        return None
    new = rounded(decay * (min(SOUND_SHRINK / rate, 0.1) if rate else 0.01))
    remedy = f"Set weight_decay to {new:g}."
    if settings.decays_by_schedule[worst]:
        remedy += " This optimizer does not multiply it by the lr, so a value meant for AdamW must be."
    return Finding(
        kind="decay_too_strong",
        summary=summary,
        evidence={"weight_decay": decay, "shrink_per_step": rate or math.nan, "weight_growth": sizes[-1]},
        layers=trends.ranked(-trends.growth[-1], concerned),
        remedy=remedy,
        settings={"weight_decay": new},
    )


def scaled_step(trends: Trends, factor: float) -> tuple[dict[str, Any], str]:
    """The settings that make every step `factor` times as long, and a sentence that says so."""
    settings = trends.settings
    if settings.lr is None:
        lr = rounded(0.01 * factor)
        absolute = {"relative_step": False, "warmup_init": False, "lr": lr}
        return absolute, f"Turn relative_step off and set lr to {lr:g}."
    if settings.step_size is not None and factor > 1 and settings.lr < 0.5:
        return {"lr": 1.0}, "Set lr to 1: for this rule it only multiplies the estimated step size."
    if "d_coef" in settings.group and 0.5 <= settings.lr <= 2:
        coefficient = rounded(settings.group["d_coef"] * min(factor, 3))
        return {"d_coef": coefficient}, f"Set d_coef to {coefficient:g}."
    lr = rounded(settings.lr * factor)
    others = ", and scale the other groups' alike" if len(set(settings.peak_lrs)) > 1 else ""
    return {"lr": lr}, f"Change the peak lr from {settings.lr:.3g} to {lr:g}{others}."


def _losses(trends: Trends) -> dict[str, float]:
    return {"first_loss": trends.loss.first, "last_loss": trends.loss.last}
