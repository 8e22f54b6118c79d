"""Transforms that several rules have in common."""

from ravine._compiler.expr import Expr, where
from ravine._compiler.functions import at_least, sqrt
from ravine._optimizer.declarations import option
from ravine._optimizer.language.step import Step
from ravine._optimizer.language.sums import mean


def maximize(x: Step, update: Expr, maximize: bool = option(False, "Climbs the gradient.")) -> Expr:
    """A transform that adds torch's option `maximize`. Put it first.

    Args:
        x: The parameter's step.
        update: The update so far.
        maximize: Negates the gradient.

    Example:
        >>> Mine = rules.optimizer("Mine", rules.maximize, rules.scale_by_adam)
    """
    x.grad = -update if maximize else update
    return x.grad


def l2_decay(x: Step, update: Expr) -> Expr:
    """A transform that adds the weight decay to the gradient, as in Adam and SGD.

    It does nothing if `decay_scaling` or `cautious_decay` asks for decoupled decay.

    Args:
        x: The parameter's step.
        update: The update so far.

    Example:
        >>> Mine = rules.optimizer("Mine", rules.l2_decay, rules.scale_by_adam)
    """
    if x._options.decay_scaling == "schedule" or x._options.cautious_decay:
        return update
    x.grad, x.weight_decay = update + x.weight_decay * x.weight, 0.0
    return x.grad


def decoupled_decay(x: Step, update: Expr) -> Expr:
    """A transform that adds the weight decay to the update here, rather than after the last transform.

    Args:
        x: The parameter's step.
        update: The update so far.

    Example:
        >>> Mine = rules.optimizer("Mine", rules.scale_by_adam, rules.decoupled_decay)
    """
    term = x.decay(update)
    return update + term if isinstance(term, Expr) else update


def scale_by_adam(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = option(
        (0.9, 0.999), "The decay rates of the first and second moments.", "[0, 1)"
    ),
    eps: Expr = option(1e-8, "Added to the root of the second moment.", "[0, inf)"),
    amsgrad: bool = option(False, "Divides by the largest second moment so far."),
) -> Expr:
    """A transform that gives Adam's direction, `m / (sqrt(v) + eps)`, with both moments bias-corrected.

    Args:
        x: The parameter's step.
        update: The update so far.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the second moment.
        amsgrad: Divides by the largest second moment so far.

    Example:
        >>> Mine = rules.optimizer("Mine", rules.scale_by_adam)
    """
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
    """A transform that adds the option `caution` (Liang et al., arXiv 2411.16085), as in timm.

    Args:
        x: The parameter's step.
        update: The update so far.
        caution: Zeroes the elements whose sign differs from the gradient's, and scales up the rest.

    Example:
        >>> Mine = rules.optimizer("Mine", rules.scale_by_adam, rules.cautious)
    """
    if not caution:
        return update
    agrees = where(update * x.grad > 0, 1, 0)
    return update * agrees * (1 / at_least(mean(agrees), 1e-3))
