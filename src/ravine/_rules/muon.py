"""Muon."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ravine import rules
from ravine._rules.muon_groups import muon_groups
from ravine.rules import Expr, Step, average, option


def _orthogonalised(update: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Newton-Schulz steps towards the nearest orthogonal matrix, times the factor for its shape."""
    if not update.numel():
        return update
    x = update.flatten(1)
    rows, columns = x.shape
    x = x.float() if x.is_cpu else x  # Few CPUs multiply bf16 matrices quickly.
    x = x.T if rows > columns else x
    x = x / x.norm(dim=1).norm().clamp(min=group["eps"])  # by rows: the same sum on any number of threads
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
    factor = 0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / columns))
    return (factor * (x.T if rows > columns else x)).reshape(update.shape)


def _muon(
    x: Step,
    update: Expr,
    momentum: Expr = option(0.95, "The momentum's decay rate.", "[0, 1)"),
    nesterov: bool = option(True, "Uses Nesterov's momentum."),
    ns_coefficients: Any = option((3.4445, -4.775, 2.0315), "The coefficients of the Newton-Schulz steps."),
    eps: Expr = option(1e-7, "The least norm that a matrix is divided by.", "(0, inf)"),
    ns_steps: Expr = option(5, "The number of Newton-Schulz steps.", "[0, inf)", kind=int),
    adjust_lr_fn: str | None = option(
        None, "How the step depends on the shape.", ("original", "match_rms_adamw")
    ),
    adamw_lr: Expr | None = option(None, "The lr of groups with use_muon=False.", "[0, inf)"),
    adamw_betas: tuple[Expr, Expr] = option((0.9, 0.95), "AdamW's betas.", "[0, 1)"),
    adamw_eps: Expr = option(1e-8, "AdamW's eps.", "(0, inf)"),
    use_muon: bool = option(True, "Whether the group's matrices are orthogonalised."),
) -> Expr:
    if not (use_muon and x.is_matrix):
        return rules.scale_by_adam(x, update, adamw_betas, adamw_eps, amsgrad=False)
    m = x.average("momentum_buffer", update, momentum)
    return x.apply(_orthogonalised, average(m, update, momentum) if nesterov else m)


def _complete(group: dict[str, Any], written: dict[str, Any]) -> None:
    if group["adamw_lr"] is None:
        return
    if group["use_muon"] and any(param.ndim < 2 for param in group["params"]):
        raise ValueError(
            "adamw_lr needs the vectors in a group with use_muon=False. Pass the module instead."
        )
    if not group["use_muon"] and "lr" not in written:
        group["lr"] = group["adamw_lr"]
        group["decay_base_lr"] = written.get("decay_base_lr", written.get("initial_lr", group["lr"]))


class Muon(
    rules.Optimizer,
    transforms=[_muon, rules.cautious],
    names="muon",
    kind="muon",
    signature="lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
    fixed={"use_muon": True},
    route=muon_groups,
    complete=_complete,
    weight_decay=0.1,
):
    """Steps by the orthogonalised momentum (Jordan et al., 2024), with the arguments of `torch.optim.Muon`.

        m <- momentum * m + (1 - momentum) * g
        p <- p - lr * (factor * orthogonalise(momentum * m + (1 - momentum) * g) + weight_decay * p)

    Given a module, it sends biases, norms, embeddings and the output layer to AdamW, in a group with
    `use_muon=False` and lr `adamw_lr`. Given parameters, it can tell only vectors, and sends those.
    A convolution is a matrix with a row for each output channel. State: one value a weight. With
    `adjust_lr_fn="match_rms_adamw"`, AdamW's lr and weight_decay carry over.
    """
