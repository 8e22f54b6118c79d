"""RMSprop."""

from ravine._rules.shared import EPS, torchs
from ravine.rules import Expr, Optimizer, Step, at_least, l2_decay, maximize, option, sqrt, switch


def _rmsprop(
    x: Step,
    update: Expr,
    alpha: Expr = option(0.99, "The decay rate of the second moment.", "[0, 1]"),
    eps: Expr = EPS,
    momentum: Expr = option(0.0, "The decay rate of a momentum of the updates.", "[0, inf)"),
    centered: bool = option(False, "Divides by the gradient's standard deviation instead."),
    has_momentum: bool = switch(lambda group: group["momentum"] > 0),
) -> Expr:
    # A variance is the small difference of two averages, so neither may be rounded.
    squares = x.average("square_avg", update * update, alpha, "exact" if centered else "squares")
    if centered:
        squares = at_least(squares - x.average("grad_avg", update, alpha, "exact") ** 2, 0)
    update = update / (sqrt(squares) + eps)
    if has_momentum:
        return x.store("momentum_buffer", momentum * x.state("momentum_buffer") + update)
    return update


class RMSprop(
    Optimizer,
    transforms=[maximize, l2_decay, _rmsprop],
    names="rmsprop",
    kind="rmsprop",
    signature="lr alpha eps weight_decay momentum centered capturable foreach maximize differentiable",
    reference=torchs("RMSprop", "alpha momentum centered", "square_avg grad_avg momentum_buffer"),
    lr=1e-2,
):
    """RMSprop (Tieleman and Hinton, 2012), with the arguments of `torch.optim.RMSprop`.

        v <- alpha * v + (1 - alpha) * g**2
        p <- p - lr * g / (sqrt(v) + eps)

    Weight decay is added to the gradient.

    State: 4 bytes per parameter in fp32. `momentum` and `centered` add 4 each. With `centered`, both
    averages stay in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.RMSprop([weight], lr=0.01)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """
