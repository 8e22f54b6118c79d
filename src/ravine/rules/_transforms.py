"""Transforms that several rules have in common."""

from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import at_least, sqrt
from ravine._optimizer.declarations import option
from ravine.rules._step import Step
from ravine.rules._sums import mean


def maximize(x: Step, update: Expr, maximize: bool = option(False, "Climbs the gradient.")) -> Expr:
    """Adds torch's option of this name. It comes first."""
    x.grad = -update if maximize else update
    return x.grad


def l2_decay(x: Step, update: Expr) -> Expr:
    """Adds the weight decay to the gradient, unless `decay_scaling` or `cautious_decay` decouples it."""
    if x._options.decay_scaling == "schedule" or x._options.cautious_decay:
        return update
    x.grad, x.weight_decay = update + x.weight_decay * x.weight, 0.0
    return x.grad


def decoupled_decay(x: Step, update: Expr) -> Expr:
    """Adds the weight decay to the update here, rather than after the last transform."""
    term = x.decay(update)
    return update + term if isinstance(term, Expr) else update


def scale_by_adam(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = option(
        (0.9, 0.999), "The decay rates of the momentum and of the squares.", "[0, 1)"
    ),
    eps: Expr = option(1e-8, "Added to the root of the squares.", "[0, inf)"),
    amsgrad: bool = option(False, "Divides by the largest average of squares so far."),
) -> Expr:
    """Adam's direction: the momentum over the root of the average square, both bias-corrected."""
    m = x.average("exp_avg", update, betas[0])
    v = x.average("exp_avg_sq", update * update, betas[1], "peak" if amsgrad else "squares")
    if amsgrad:
        v = x.store("max_exp_avg_sq", at_least(v, x.state("max_exp_avg_sq", "peak")))
    # Both bias corrections are folded into host values, which leaves one division an element.
    root = sqrt(1 - betas[1] ** x.count)
    return m * (root / (1 - betas[0] ** x.count)) / (sqrt(v) + eps * root)


def cautious(
    x: Step,
    update: Expr,
    caution: bool = option(False, "Drops the elements of an update that disagree with the gradient."),
) -> Expr:
    """Adds the option `caution` (Liang et al., arXiv 2411.16085), as timm has it."""
    if not caution:
        return update
    agrees = where(update * x.grad > 0, 1, 0)
    return update * agrees * (1 / at_least(mean(agrees), 1e-3))
