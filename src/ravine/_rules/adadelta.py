"""Adadelta."""

from ravine._rules.shared import torchs
from ravine.rules import Expr, Optimizer, Step, l2_decay, maximize, option, sqrt


def _adadelta(
    x: Step,
    update: Expr,
    rho: Expr = option(0.9, "The decay rate of both averages.", "[0, 1]"),
    eps: Expr = option(1e-6, "Added to both averages. It sets the size of the first steps.", "[0, inf)"),
) -> Expr:
    squares = x.average("square_avg", update * update, rho, "squares")
    update = update * sqrt((x.state("acc_delta", "accumulator") + eps) / (squares + eps))
    x.average("acc_delta", update * update, rho, "accumulator")
    return update


class Adadelta(
    Optimizer,
    transforms=[maximize, l2_decay, _adadelta],
    names="adadelta",
    signature="lr rho eps weight_decay foreach * capturable maximize differentiable",
    reference=torchs("Adadelta", "rho", "square_avg acc_delta"),
    lr=1.0,
):
    """Adadelta (Zeiler, arXiv 1212.5701), with the arguments of `torch.optim.Adadelta`.

        v <- rho * v + (1 - rho) * g**2
        u = g * sqrt(a + eps) / sqrt(v + eps)
        a <- rho * a + (1 - rho) * u**2
        p <- p - lr * u

    Weight decay is added to the gradient.

    State: 8 bytes per parameter in fp32. `a` is never quantized below 8 bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adadelta([weight])
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9968, -1.9968])
    """
