"""Prodigy."""

from ravine import rules
from ravine._rules import distance
from ravine._rules.shared import bias_correction, unless_frozen
from ravine.rules import Expr, Step, at_least, at_most, option, running, sqrt, where


def _prodigy(
    x: Step,
    update: Expr,
    lr: Expr,
    betas: tuple[Expr, Expr] = option(
        (0.9, 0.999), "The decay rates of m and v.", "[0, 1)", for_all_groups=True
    ),
    beta3: Expr | None = option(
        None, "The decay rate of s and N; by default sqrt(beta2).", "[0, 1]", for_all_groups=True
    ),
    eps: Expr = option(1e-8, "Multiplied by d and added to the root of the second moment.", "(0, inf)"),
    decouple: bool = option(True, "Shrinks the weights, rather than adding the decay to the gradient."),
    use_bias_correction: bool = option(False, "Corrects both averages for starting at zero."),
    safeguard_warmup: bool = option(False, "Leaves the lr out of s, so that a warm-up does not inflate d."),
    slice_p: Expr = option(1, "Only one in so many elements counts towards d.", "[1, inf)", kind=int),
    has_momentum: bool = rules.switch(lambda group: bool(group["betas"][0] > 0)),
    stride: int = rules.switch(lambda group: group["slice_p"]),
    d0: Expr = distance.D0,
    d: Expr = distance.D,
    k: Expr = distance.COUNT,
) -> Expr:
    rates = *betas, distance.sums_decay(beta3, betas)
    beta1, beta2, beta3 = (unless_frozen(rate, lr, 1) for rate in rates)
    grad = update if decouple else rules.l2_decay(x, update)
    x.lr = size = d * lr * (bias_correction(betas, k + 1) if use_bias_correction else 1)

    sampled = where(x.index() % stride == 0, grad, 0) if stride > 1 else grad
    gain = unless_frozen(d / d0 * (d if safeguard_warmup else size), lr)
    s = x.store("s", beta3 * x.state("s", "slow_average") + gain * sampled)
    x.report("numerator", d / d0 * size * sampled * (x.state("p0", "weights") - x.weight))
    x.report("denominator", unless_frozen(1, lr) * abs(s))

    v = x.average("exp_avg_sq", (d * grad) * (d * grad), beta2, "squares")
    next_d: Expr = x.next.d
    m = x.average("exp_avg", d * grad, beta1) if has_momentum else next_d * grad
    return m / (sqrt(v) + eps * next_d)


def _estimate(
    total: distance.Total,
    betas: tuple[Expr, Expr],
    beta3: Expr | None,
    d0: Expr,
    d: Expr,
    k: Expr,
    d_coef: Expr = option(1.0, "Multiplies the estimate.", "(0, inf)", for_all_groups=True),
    growth_rate: Expr = distance.GROWTH_RATE,
    d_max: Expr = running("d0", is_signed=False),
    d_numerator: Expr = running(0.0),
    d_denom: Expr = running(0.0, is_signed=False),
    d_hat: Expr = running(0.0),
) -> dict[str, Expr]:
    numerator = total("numerator") + distance.sums_decay(beta3, betas) * d_numerator
    estimate = d_coef * numerator / total("denominator")
    base = where(d == d0, at_least(d, estimate), d)  # The first rise has no limit.
    return distance.unless_idle(
        total,
        d=(d, at_most(at_least(d_max, estimate), base * growth_rate)),
        d_max=(d_max, at_least(d_max, estimate)),
        d_numerator=(d_numerator, numerator),
        d_denom=(d_denom, total("denominator")),
        d_hat=(d_hat, estimate),
        k=(k, k + 1),
    )


class Prodigy(
    rules.Optimizer,
    transforms=[_prodigy, rules.cautious],
    advance=_estimate,
    names="prodigy",
    kind="prodigy",
    signature="lr betas beta3 eps weight_decay decouple use_bias_correction safeguard_warmup d0 d_coef "
    "growth_rate fsdp_in_use slice_p",
    after_init=distance.warn_of_small_lr,
    observe=distance.watch,
    lr=1.0,
):
    """Adam that estimates its own step size `d` (Mishchenko and Defazio, arXiv 2306.06101).

        m, v = moving averages of d * g and (d * g)**2
        s <- beta3 * s + (d / d0) * d * lr * g
        N <- beta3 * N + (d / d0) * d * lr * sum(g * (p0 - p))
        d <- max(d, d_coef * N / sum(|s|))
        p <- p - d * lr * (m / (sqrt(v) + d * eps) + weight_decay * p)

    The arguments are those of prodigyopt. Leave `lr` at 1: it multiplies `d`, and may differ between
    groups. An lr of 0 freezes a group. `slice_p` estimates `d` from fewer elements, as in prodigyopt, but
    saves no memory here; use `state_format` for that.

    State: 16 bytes per parameter in fp32. The initial weights `p0` are at least as precise as the weights.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Prodigy([weight])
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> print(f"{optimizer.effective_lr()[0]:.1g}")  # it started at 1e-06
        0.004
    """
