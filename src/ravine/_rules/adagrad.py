"""Adagrad."""

from ravine.rules import Expr, Optimizer, Step, l2_decay, maximize, option, sqrt


def _scale_by_sum_of_squares(
    x: Step,
    update: Expr,
    lr_decay: Expr = option(0.0, "Divides the lr by 1 + (t - 1) * lr_decay.", "[0, inf)"),
    initial_accumulator_value: Expr = option(0.0, "Where the sum of squares starts.", "[0, inf)"),
    eps: Expr = option(1e-10, "Added to the root of the sum.", "[0, inf)"),
) -> Expr:
    squares = x.store("sum", x.state("sum", "accumulator", start=initial_accumulator_value) + update * update)
    x.lr /= 1 + (x.count - 1) * lr_decay
    return update / (sqrt(squares) + eps)


class Adagrad(
    Optimizer,
    transforms=[maximize, l2_decay, _scale_by_sum_of_squares],
    names="adagrad",
    kind="adagrad",
    signature="lr lr_decay weight_decay initial_accumulator_value eps foreach * maximize differentiable "
    "fused",
    sparse=lambda group: None if group["weight_decay"] else "same",
    lr=1e-2,
):
    """Adagrad (Duchi et al., JMLR 2011), with the arguments of `torch.optim.Adagrad`.

        s <- s + g**2
        p <- p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Weight decay is added to the gradient, unless `decay_scaling="schedule"`. Without weight decay, a
    sparse gradient updates only its own rows.

    State: 4 bytes per parameter in fp32. It is never quantized below 8 bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adagrad([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """
