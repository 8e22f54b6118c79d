"""Adamax."""

from ravine._rules.shared import BETAS, torchs
from ravine.rules import Expr, Optimizer, Step, at_least, l2_decay, maximize, option


def _adamax(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = BETAS,
    eps: Expr = option(1e-8, "Added to the gradient's size.", "[0, inf)"),
) -> Expr:
    m = x.average("exp_avg", update, betas[0])
    peak = x.store("exp_inf", at_least(abs(update) + eps, betas[1] * x.state("exp_inf", "peak")))
    return m * (1 / (1 - betas[0] ** x.count)) / peak


class Adamax(
    Optimizer,
    transforms=[maximize, l2_decay, _adamax],
    names="adamax",
    kind="adam",
    signature="lr betas eps weight_decay foreach * maximize differentiable capturable",
    reference=torchs("Adamax", "betas", "exp_avg exp_inf"),
    lr=2e-3,
):
    """Adamax (Kingma and Ba, arXiv 1412.6980), with the arguments of `torch.optim.Adamax`.

        m <- beta1 * m + (1 - beta1) * g
        u <- max(beta2 * u, |g| + eps)
        p <- p - lr * m / (1 - beta1**t) / u

    Weight decay is added to the gradient.

    State: 8 bytes per parameter in fp32. `u` is kept in at least 16 bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adamax([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """
