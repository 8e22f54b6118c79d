"""CAME."""

from ravine._rules.adafactor import flattened, over_factored_root, over_root
from ravine.rules import Expr, Optimizer, Reference, Step, at_least, option, rms


def _came(
    x: Step,
    update: Expr,
    eps: tuple[Expr, Expr] = option((1e-30, 1e-16), "Added to the squares of g and of u - m.", "[0, inf)"),
    clip_threshold: Expr = option(1.0, "The largest root mean square of u.", "(0, inf)"),
    betas: tuple[Expr, ...] = option((0.9, 0.999, 0.9999), "The decay rates of m, V and S.", "[0, 1]"),
) -> Expr:
    update = over_root(x, update, update * update + eps[0], betas[1])
    update = update * (1 / at_least(rms(update) / clip_threshold, 1))
    m = x.average("exp_avg", update, betas[0])
    return over_factored_root(x, m, "exp_avg_res", (update - m) ** 2 + eps[1], betas[2]) if x.is_matrix else m


class CAME(
    Optimizer,
    transforms=[flattened, _came],
    names="came",
    signature="lr eps clip_threshold betas weight_decay",
    reference=Reference(
        "came-pytorch's CAME",
        "came_pytorch.CAME",
        options="lr eps clip_threshold betas weight_decay",
        state="exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col exp_avg_res_row exp_avg_res_col RMS",
        is_wide=True,
    ),
    lr=2e-4,
):
    """Adafactor with a momentum that is scaled by its confidence (Luo et al., arXiv 2307.02047).

        u = g / sqrt(V), clipped as in Adafactor
        m, S = moving averages of u and (u - m)**2
        p <- p - lr * (m / sqrt(S) + weight_decay * p)      (without S for vectors)

    The arguments are those of came-pytorch. `V` and `S` are factored into rows and columns.

    State: 4 bytes per parameter in fp32, plus two rows and two columns for each matrix. Each filter of a
    convolution counts as a matrix, unless you set `flatten`.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.CAME([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9900, -1.9900])
    """
