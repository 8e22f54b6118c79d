"""SparseAdam."""

from ravine._rules.shared import BETAS, POSITIVE_EPS, bias_correction, moments
from ravine.rules import Expr, Optimizer, Reference, Step, maximize, sqrt


def _adam(x: Step, update: Expr, betas: tuple[Expr, Expr] = BETAS, eps: Expr = POSITIVE_EPS) -> Expr:
    m, v = moments(x, update, betas)
    return m * bias_correction(betas, x.count) / (sqrt(v) + eps)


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
