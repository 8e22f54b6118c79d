"""SparseAdam."""

from ravine._rules.shared import BETAS
from ravine.rules import Expr, Optimizer, Reference, Step, maximize, option, sqrt


def _adam(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = BETAS,
    eps: Expr = option(1e-8, "Added to the root of the second moment.", "(0, inf)"),
) -> Expr:
    m, v = x.average("exp_avg", update, betas[0]), x.average("exp_avg_sq", update**2, betas[1], "squares")
    return m * (sqrt(1 - betas[1] ** x.count) / (1 - betas[0] ** x.count)) / (sqrt(v) + eps)


class SparseAdam(
    Optimizer,
    transforms=[maximize, _adam],
    names="sparse_adam",
    kind="adam",
    signature="lr betas eps maximize",
    sparse=lambda group: "lazy",
    reference=Reference(
        "torch's SparseAdam",
        "torch.optim.SparseAdam",
        options="lr betas eps maximize",
        implied={"weight_decay": 0.0},
        state="exp_avg exp_avg_sq",
    ),
):
    """Adam on only the rows that a sparse gradient has, with the arguments of `torch.optim.SparseAdam`.

        p <- p - lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)

    `m` and `v` are Adam's moments. The other rows keep their weights and their moments, and get no weight
    decay. A dense gradient updates every row.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = ravine.SparseAdam(table.parameters(), lr=0.1)
        >>> table(torch.tensor([1])).sum().backward()
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([1.0000, 0.9000, 1.0000])
    """
