"""D-Adaptation's Adam and Lion."""

import math

from ravine import rules
from ravine._rules import distance
from ravine._rules.shared import POSITIVE_EPS, bias_correction, unless_frozen
from ravine.rules import Expr, Step, at_least, at_most, average, option, running, sign, sqrt

_BETAS = option((0.9, 0.999), "The decay rates of the averages.", "[0, 1)", for_all_groups=True)


def _estimate(
    total: distance.Total,
    betas: tuple[Expr, Expr],
    d0: Expr = distance.D0,
    log_every: Expr = option(0, "Logs d once in so many steps.", "[0, inf)", kind=int, for_all_groups=True),
    d: Expr = distance.D,
    k: Expr = distance.COUNT,
    numerator_weighted: Expr = running(0.0),
    limit: float = rules.switch(lambda group: group.get("growth_rate", math.inf)),
) -> dict[str, Expr]:
    root = sqrt(betas[1])
    weighted = average(numerator_weighted, total("numerator"), root)
    estimate = at_most(weighted / ((1 - root) * total("denominator")), d * limit)
    return distance.unless_idle(
        total, d=(d, at_least(d, estimate)), numerator_weighted=(numerator_weighted, weighted), k=(k, k + 1)
    )


def _adam(
    x: Step,
    update: Expr,
    lr: Expr,
    d: Expr,
    k: Expr,
    betas: tuple[Expr, Expr] = _BETAS,
    eps: Expr = POSITIVE_EPS,
    decouple: bool = option(False, "Shrinks the weights, rather than adding the decay to the gradient."),
    use_bias_correction: bool = option(False, "Corrects both averages for starting at zero."),
    growth_rate: Expr = distance.GROWTH_RATE,
    layer_scale: Expr = option(1.0, "Multiplies a group's step.", "[0, inf)"),
) -> Expr:
    beta1, beta2 = (unless_frozen(beta, lr, 1) for beta in betas)
    grad = update if decouple else rules.l2_decay(x, update)
    size = d * lr * (bias_correction(betas, k + 1) if use_bias_correction else 1)
    x.lr, x.weight_decay = 1, size * x.weight_decay
    s, v = x.state("s", "slow_average"), x.state("exp_avg_sq", "squares")
    x.report("numerator", layer_scale * size * grad * (s / (sqrt(v) + eps)))
    s = x.store("s", average(s, size * grad, sqrt(beta2)))
    x.report("denominator", unless_frozen(layer_scale, lr) * abs(s))
    m = x.average("exp_avg", layer_scale * size * grad, beta1)
    return unless_frozen(1, lr) * (m / (sqrt(x.store("exp_avg_sq", average(v, grad * grad, beta2))) + eps))


def _lion(
    x: Step,
    update: Expr,
    lr: Expr,
    d: Expr,
    betas: tuple[Expr, Expr] = _BETAS,
    caution: bool = option(False, "Drops the elements of an update that disagree with the gradient."),
) -> Expr:
    beta2, x.lr = unless_frozen(betas[1], lr, 1), d * lr
    m, s = x.state("exp_avg"), x.state("s", "slow_average")
    direction = rules.cautious(x, sign(average(m, update, betas[0])), caution)
    x.store("exp_avg", average(m, x.lr * update, beta2))
    x.report("numerator", x.lr * direction * s)
    s = x.store("s", average(s, x.lr * direction, sqrt(beta2)))
    x.report("denominator", unless_frozen(1, lr) * abs(s))
    return direction


class DAdaptAdam(
    rules.Optimizer,
    transforms=[_adam, rules.cautious],
    advance=_estimate,
    names="dadapt_adam",
    kind="dadapt_adam",
    signature="lr betas eps weight_decay log_every decouple use_bias_correction d0 growth_rate fsdp_in_use",
    fixed={"layer_scale": 1.0},
    after_init=distance.warn_of_small_lr,
    observe=distance.watch,
    lr=1.0,
):
    """Adam that estimates its own step size `d` (Defazio and Mishchenko, arXiv 2301.07733).

        m, v, s = moving averages of d * lr * g, g**2 and d * lr * g
        N = moving average of d * lr * sum(g * s / (sqrt(v) + eps))
        d <- max(d, N / ((1 - sqrt(beta2)) * sum(|s|)))
        p <- p - m / (sqrt(v) + eps)

    The arguments are those of the dadaptation package. Leave `lr` at 1: it multiplies `d`, and may differ
    between groups, as may the group key `layer_scale`. Weight decay is added to the gradient unless
    `decouple` is set.

    State: 12 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.DAdaptAdam([weight])
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> print(f"{optimizer.effective_lr()[0]:.1g}")  # it started at 1e-06
        0.5
    """


class DAdaptLion(
    rules.Optimizer,
    transforms=[_lion],
    advance=_estimate,
    names="dadapt_lion",
    kind="dadapt_lion",
    signature="lr betas weight_decay log_every d0 fsdp_in_use",
    after_init=distance.warn_of_small_lr,
    observe=distance.watch,
    lr=1.0,
    betas=(0.9, 0.99),
):
    """Lion that estimates its own step size `d`, with the arguments of `dadaptation.DAdaptLion`.

        u = sign(beta1 * m + (1 - beta1) * g)
        p <- p - d * lr * (u + weight_decay * p)
        m, s, N = moving averages of d * lr * g, d * lr * u and d * lr * sum(u * s)
        d <- max(d, N / ((1 - sqrt(beta2)) * sum(|s|)))

    As in that package, `m` includes the factor `d * lr` and `g` does not, so `u` is close to `sign(g)`.
    Leave `lr` at 1.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.DAdaptLion([weight])
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> print(f"{optimizer.effective_lr()[0]:.1g}")  # it started at 1e-06
        1e-05
    """
