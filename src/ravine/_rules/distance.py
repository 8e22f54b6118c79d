"""What Prodigy and D-Adaptation share: one estimate `d` of the distance to the solution."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from ravine.rules import Expr, Optimizer, option, running, sqrt, where

Total = Callable[..., Expr]
D = running("d0", for_all_groups=True, is_signed=False, multiplies_lr=True)
COUNT = running(0, for_all_groups=True)
D0 = option(1e-6, "The first estimate of the distance.", "(0, inf)", for_all_groups=True)
GROWTH_RATE = option(float("inf"), "The most by which a step multiplies d.", "[1, inf]", for_all_groups=True)
_SMALLEST_USUAL_LR = 0.1
_STEPS_UNTIL_STUCK = 200


def sums_decay(beta3: Expr | None, betas: tuple[Expr, Expr]) -> Expr:
    return sqrt(betas[1]) if beta3 is None else beta3


def unless_idle(total: Total, **old_and_new: tuple[Expr, Expr]) -> dict[str, Expr]:
    """With no gradient yet, or lr 0, the step does not count."""
    return {name: where(total("denominator") == 0, *pair) for name, pair in old_and_new.items()}


def warn_of_small_lr(optimizer: Optimizer) -> None:
    if 0 < (lr := max(float(group["lr"]) for group in optimizer.param_groups)) < _SMALLEST_USUAL_LR:
        warnings.warn(
            f"{type(optimizer).__name__} finds its own step size and lr only multiplies it, so at lr={lr:g} "
            "it may barely move. Use lr=1.",
            stacklevel=3,
        )


def watch(group: dict[str, Any], before: dict[str, Any]) -> bool:
    name, k, d = group["ravine_rule"], int(group["k"]), group["d"]
    last = int(before.get("k", max(k - 1, 0)))
    if last < _STEPS_UNTIL_STUCK <= k and d < min(2 * group["d0"], 1e-5):
        warnings.warn(
            f"{name}'s step size d is still {d:.2g} after {k} steps. "
            'Raise d0, lower eps, or give 16-bit weights weight_rounding="stochastic".',
            stacklevel=2,
        )
    if (every := group.get("log_every")) and (k - 1) // every > (last - 1) // every:
        logging.getLogger("ravine").info("%s step %d: d = %g", name, k, d)
    return k >= _STEPS_UNTIL_STUCK and "log_every" not in group
