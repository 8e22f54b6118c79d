"""Adan."""

from ravine._rules.shared import CAUTION, EPS
from ravine.rules import Expr, Optimizer, Reference, Step, cautious, option, sqrt


def _adan(
    x: Step,
    update: Expr,
    betas: tuple[Expr, ...] = option((0.98, 0.92, 0.99), "The decay rates of m, d and v.", "[0, 1)"),
    eps: Expr = EPS,
    no_prox: bool = option(False, "Decays as AdamW does, rather than by dividing the new weight."),
    caution: bool = CAUTION,
) -> Expr:
    change = update + x.state("neg_pre_grad", "gradient", start=-update)
    x.store("neg_pre_grad", -update)
    m = cautious(x, x.average("exp_avg", update, betas[0]), caution)
    d = x.average("exp_avg_diff", change, betas[1])
    v = x.average("exp_avg_sq", (update + betas[1] * change) ** 2, betas[2], "squares")
    first, second, third = (1 - beta**x.count for beta in betas)
    if not no_prox:
        x.lr /= 1 + x.lr * x.weight_decay
    root = sqrt(third)
    return (m * (root / first) + d * (root * betas[1] / second)) / (sqrt(v) + eps * root)


class Adan(
    Optimizer,
    transforms=[_adan],
    names="adan",
    kind="adam",
    signature="lr betas eps weight_decay no_prox caution foreach",
    reference=Reference(
        "timm's Adan",
        "timm.optim.Adan",
        options="lr betas eps weight_decay no_prox",
        optional="caution",
        inert={"foreach": None},
        state="exp_avg exp_avg_sq exp_avg_diff neg_pre_grad",
        step="group",
    ),
):
    """Adam with a momentum of the gradient's changes (Xie et al., arXiv 2208.06677), as in timm.

        c = g - (the previous step's g)
        m, d, v = bias-corrected moving averages of g, c and (g + beta2 * c)**2
        p <- (p - lr * (m + beta2 * d) / (sqrt(v) + eps)) / (1 + lr * weight_decay)

    State: 16 bytes per parameter in fp32. The previous gradient is kept in at least 16 bits.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adan([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """
