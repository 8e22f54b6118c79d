"""Muon."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ravine import rules
from ravine._rules import newton_schulz, routing
from ravine._rules.routing import Group
from ravine.rules import Expr, Step, average, option

_USUAL = 3.4445, -4.775, 2.0315
_FACTORS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def orthogonalised(batch: Tensor, group: Mapping[str, Any]) -> Tensor:
    count, coefficients = group["ns_steps"], group["ns_coefficients"]
    steps = newton_schulz.polar_express(count) if group["polar_express"] else [coefficients] * count
    factor: float = _FACTORS[group["adjust_lr_fn"] or "original"](*batch.shape[1:])
    return newton_schulz.orthogonalised(batch, steps, group["eps"], factor)


def momentum_or_adam(
    x: Step,
    update: Expr,
    momentum: Expr = option(0.95, "The momentum's decay rate.", "[0, 1)"),
    nesterov: bool = option(True, "Uses Nesterov's momentum."),
    ns_coefficients: Any = option(_USUAL, "The coefficients of the Newton-Schulz steps."),
    eps: Expr = option(1e-7, "The least norm that a matrix is divided by.", "(0, inf)"),
    ns_steps: Expr = option(5, "The number of Newton-Schulz steps.", "[0, inf)", kind=int),
    adjust_lr_fn: str | None = option(None, "How the step depends on the shape.", tuple(_FACTORS)),
    adamw_lr: Expr | None = option(None, "The lr of groups with use_muon=False.", "[0, inf)"),
    adamw_betas: tuple[Expr, Expr] = option((0.9, 0.95), "AdamW's betas.", "[0, 1)"),
    adamw_eps: Expr = option(1e-8, "AdamW's eps.", "(0, inf)"),
    use_muon: bool = option(True, "Whether the group's matrices are orthogonalised."),
    polar_express: bool = option(
        False, "Uses Polar Express's coefficients, which converge sooner.", added_later=True
    ),
    matrices: str | None = routing.MATRICES,
) -> Expr:
    if not (use_muon and x.is_matrix):
        return rules.scale_by_adam(x, update, adamw_betas, adamw_eps, amsgrad=False)
    m = x.average("momentum_buffer", update, momentum)
    return average(m, update, momentum) if nesterov else m


def _orthogonalise(x: Step, update: Expr, use_muon: bool, matrices: str | None) -> Expr:
    return x.apply(orthogonalised, update, matrices) if use_muon and x.is_matrix else update


def route(model: nn.Module, options: Mapping[str, Any]) -> list[Group]:
    hidden = routing.hidden_matrices(model)
    return routing.groups(model, hidden, {"use_muon": True}, {"use_muon": False}, options)


def check(group: Group) -> None:
    if group["polar_express"] and tuple(group["ns_coefficients"]) != _USUAL:
        raise ValueError("polar_express=True brings its own coefficients. Leave ns_coefficients out.")


def complete(group: Group, written: Group) -> None:
    # The original package configures its AdamW groups with these keys.
    for name in written.keys() & ({"betas"} if group["use_muon"] else {"betas", "eps"}):
        if written.get(f"adamw_{name}", written[name]) != written[name]:
            raise ValueError(f"The group's {name} and adamw_{name} differ. Give one.")
        group[f"adamw_{name}"] = group.pop(name) if name == "betas" else group[name]
    if group["use_muon"]:
        routing.check_matrices(group, written)
    if group["adamw_lr"] is None or "lr" in written:
        return
    if not group["use_muon"]:
        group["lr"] = group["adamw_lr"]
        group["decay_base_lr"] = written.get("decay_base_lr", written.get("initial_lr", group["lr"]))
    elif any(param.ndim < 2 for param in group["params"]):
        remedy = "Pass the module instead."
        raise ValueError(f"adamw_lr needs the vectors in a group with use_muon=False. {remedy}")


class Muon(
    routing.Routed,
    transforms=[momentum_or_adam, _orthogonalise, rules.cautious],
    names="muon",
    kind="muon",
    signature="lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
    fixed={"use_muon": True},
    route=route,
    check=check,
    complete=complete,
    aliases={
        "betas": lambda betas, group: {"adamw_betas": betas},
        "eps": lambda eps, group: {} if group["use_muon"] else {"adamw_eps": eps},
    },
    weight_decay=0.1,
):
    """Muon: steps by the orthogonalised momentum (Jordan et al., 2024).

        m <- momentum * m + (1 - momentum) * g
        u = orthogonalise(momentum * m + (1 - momentum) * g)
        p <- p - lr * (factor * u + weight_decay * p)

    The arguments are those of `torch.optim.Muon`. `factor` depends on the matrix's shape and on
    `adjust_lr_fn`. With `adjust_lr_fn="match_rms_adamw"`, AdamW's lr and weight_decay carry over.

    Given a module, Muon takes only the hidden matrices, and splits stacked experts and fused projections
    into their own matrices. The other parameters use AdamW, in a group with `use_muon=False` and the lr
    `adamw_lr`. Given parameters rather than a module, only vectors use AdamW, and a group's `matrices`
    says how to split its tensors.

    State: 4 bytes per parameter in fp32, and 8 for those that use AdamW.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 10))
        >>> optimizer = ravine.Muon(model, lr=1e-3, adjust_lr_fn="match_rms_adamw")
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> [(len(group["params"]), group["use_muon"]) for group in optimizer.param_groups]
        [(1, True), (3, False)]
    """
