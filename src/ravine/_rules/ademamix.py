"""AdEMAMix."""

from ravine._rules.shared import EPS
from ravine.rules import Expr, Optimizer, Step, at_most, average, cautious, exp, log, option, sqrt


def _scale_by_ademamix(
    x: Step,
    update: Expr,
    betas: tuple[Expr, ...] = option((0.9, 0.999, 0.9999), "The decay rates of m1, v and m2.", "[0, 1)"),
    alpha: Expr = option(5.0, "The weight of the slow momentum.", "[0, inf)"),
    t_alpha: Expr | None = option(None, "The steps over which alpha warms up.", "[1, inf)", kind=int),
    t_beta3: Expr | None = option(None, "The steps over which beta3 warms up.", "[1, inf)", kind=int),
    eps: Expr = EPS,
) -> Expr:
    beta1, beta2, beta3 = betas
    if t_alpha is not None:
        alpha = alpha * at_most(x.count / t_alpha, 1)
    if t_beta3 is not None:  # The half-life grows evenly from beta1's.
        beta3 = exp(1 / average(1 / log(beta3), 1 / log(beta1), at_most(x.count / t_beta3, 1)))
    fast = x.average("exp_avg", update, beta1)
    slow = x.average("exp_avg_slow", update, beta3, "slow_average")
    v = x.average("exp_avg_sq", update * update, beta2, "squares")
    root = sqrt(1 - beta2**x.count)
    return (fast * (root / (1 - beta1**x.count)) + slow * (root * alpha)) / (sqrt(v) + eps * root)


class AdEMAMix(
    Optimizer,
    transforms=[_scale_by_ademamix, cautious],
    names="ademamix",
    kind="adam",
    signature="lr betas alpha t_alpha t_beta3 eps weight_decay",
    weight_decay=1e-2,
):
    """AdamW with a second, slow momentum (Pagliardini et al., arXiv 2409.03137), as in bitsandbytes.

        m1, m2, v = moving averages of g, g and g**2, with beta1, beta3 and beta2
        u = (m1 / (1 - beta1**t) + alpha * m2) / (sqrt(v / (1 - beta2**t)) + eps)
        p <- p - lr * (u + weight_decay * p)

    `t_alpha` and `t_beta3` warm alpha and beta3 up over that many steps. AdamW's settings carry over.

    State: 12 bytes per parameter in fp32. `m2` is never quantized below 8 bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.AdEMAMix([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8989, -1.8980])
    """
