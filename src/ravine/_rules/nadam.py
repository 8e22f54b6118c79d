"""NAdam."""

from ravine._rules.shared import BETAS, EPS, moments, torchs, torchs_decay
from ravine.rules import Expr, Optimizer, Step, maximize, option, sqrt

_DECOUPLED = "decoupled_weight_decay"


def _nesterov_adam(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = BETAS,
    eps: Expr = EPS,
    momentum_decay: Expr = option(4e-3, "How fast the momentum's share rises to beta1.", "[0, inf)"),
) -> Expr:
    mu, next_mu = (betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (x.count, x.count + 1))
    product = x.store("mu_product", mu * x.state("mu_product", "squares", "tensor", start=1))
    m, v = moments(x, update, betas)
    root = sqrt(1 - betas[1] ** x.count)
    ahead = update * (root * (1 - mu) / (1 - product)) + m * (root * next_mu / (1 - product * next_mu))
    return ahead / (sqrt(v) + eps * root)


class NAdam(
    Optimizer,
    transforms=[maximize, torchs_decay, _nesterov_adam],
    names="nadam",
    kind="adam",
    signature="lr betas eps weight_decay momentum_decay decoupled_weight_decay * foreach maximize capturable "
    "differentiable",
    reference=torchs(
        "NAdam", "betas momentum_decay", "mu_product exp_avg exp_avg_sq", _DECOUPLED, decoupled=_DECOUPLED
    ),
    lr=2e-3,
):
    """Adam with Nesterov momentum (Dozat, 2016), with the arguments of `torch.optim.NAdam`.

        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        P(t) = mu(1) * ... * mu(t)
        u = (1 - mu(t)) / (1 - P(t)) * g + mu(t + 1) / (1 - P(t + 1)) * m
        p <- p - lr * u / (sqrt(v / (1 - beta2**t)) + eps)

    `m` and `v` are Adam's moments.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.NAdam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8944, -1.8944])
    """
