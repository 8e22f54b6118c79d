"""RAdam."""

from ravine._rules.shared import BETAS, EPS, moments, torchs, torchs_decay
from ravine.rules import Expr, Optimizer, Step, maximize, sqrt, where


def _rectified(x: Step, update: Expr, betas: tuple[Expr, Expr] = BETAS, eps: Expr = EPS) -> Expr:
    m, v = moments(x, update, betas)
    m = m * (1 / (1 - betas[0] ** x.count))
    limit, correction = 2 / (1 - betas[1]) - 1, 1 - betas[1] ** x.count
    rho = limit - 2 * x.count * betas[1] ** x.count / correction
    factor = sqrt(correction * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return where(rho > 5, m * factor / (sqrt(v) + eps), m)


class RAdam(
    Optimizer,
    transforms=[maximize, torchs_decay, _rectified],
    names="radam",
    kind="adam",
    signature="lr betas eps weight_decay decoupled_weight_decay * foreach maximize capturable differentiable",
    reference=torchs(
        "RAdam", "betas decoupled_weight_decay", "exp_avg exp_avg_sq", decoupled="decoupled_weight_decay"
    ),
):
    """Adam with a built-in warm-up (Liu et al., arXiv 1908.03265), with the arguments of `torch.optim.RAdam`.

        p <- p - lr * m / (1 - beta1**t)       (in about the first five steps)
        p <- p - lr * r(t) * (Adam's update)   (after those)

    `r(t)` rises towards 1 as the second moment becomes reliable.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.RAdam([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8000, -1.6000])
    """
