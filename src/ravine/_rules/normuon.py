"""NorMuon."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ravine import rules
from ravine._rules import muon, routing
from ravine.rules import Expr, Step, at_least, mean, option, sqrt

_LEAST_SQUARE = 1e-12


def _in_torch(batch: Tensor, group: Mapping[str, Any], state: rules.MatrixState) -> Tensor:
    update = muon.orthogonalised(batch, group).to(batch.dtype)
    squares = update.square().mean(2, keepdim=True)
    state["exp_avg_sq_row"] = v = squares.lerp(state["exp_avg_sq_row"], group["beta2"])
    v = v.clamp(min=_LEAST_SQUARE)
    gain = squares.mean(1, keepdim=True) / (squares / v).mean(1, keepdim=True).clamp(min=1e-30)
    return update * (gain / v).sqrt()


def _normalise_rows(
    x: Step,
    update: Expr,
    use_muon: bool,
    matrices: str | None,
    beta2: Expr = option(0.95, "The decay rate of each row's mean square.", "[0, 1)"),
) -> Expr:
    if not (use_muon and x.is_matrix):
        return update
    if x.ndim > 2:  # A convolution's rows are not those of its last two dimensions.
        return x.apply(_in_torch, update, matrices, lambda rows, _: {"exp_avg_sq_row": ((rows, 1), "exact")})
    update = x.apply(muon.orthogonalised, update, matrices)
    squares = mean(update * update, "row")
    v = at_least(x.average("exp_avg_sq_row", squares, beta2, "squares", "row"), _LEAST_SQUARE)
    return update * sqrt(mean(squares, "matrix") / at_least(mean(squares / v, "matrix"), 1e-30) / v)


class NorMuon(
    routing.Routed,
    transforms=[muon.momentum_or_adam, _normalise_rows, rules.cautious],
    names="normuon",
    kind="muon",
    signature="lr weight_decay momentum beta2",
    fixed={"use_muon": True},
    route=muon.route,
    check=muon.check,
    complete=muon.complete,
    weight_decay=0.1,
    adjust_lr_fn="match_rms_adamw",
):
    """Muon with each row, or neuron, normalised to the same step size (Li et al., arXiv 2510.05491).

        o = Muon's update
        v = moving average of each row's mean of o**2
        u = o / sqrt(v)
        p <- p - lr * (u * |o| / |u| + weight_decay * p)

    It chooses a module's matrices as `Muon` does. AdamW's lr and weight_decay carry over.

    State: 4 bytes per parameter in fp32, plus one value for each row.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 10))
        >>> optimizer = ravine.NorMuon(model, lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> [(len(group["params"]), group["use_muon"]) for group in optimizer.param_groups]
        [(1, True), (3, False)]
    """
