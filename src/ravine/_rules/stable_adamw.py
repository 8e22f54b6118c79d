"""StableAdamW."""

from collections.abc import Sequence
from typing import Any

from ravine._rules.shared import BETAS, EPS, moments
from ravine.rules import Expr, Optimizer, Reference, Step, at_least, at_most, mean, option, sqrt


def _stable_adam(x: Step, update: Expr, betas: tuple[Expr, Expr] = BETAS, eps: Expr = EPS) -> Expr:
    # These rates keep the averages themselves free of bias.
    m, v = moments(x, update, [(beta - beta**x.count) / (1 - beta**x.count) for beta in betas])
    squares = at_most(update * update, 1e38)  # One overflow is not to spoil the mean.
    x.lr /= at_least(sqrt(mean(squares / at_least(v, eps * eps))), 1)
    return m / (sqrt(v) + eps)


def _scaling(decouple_lr: bool, group: dict[str, Any]) -> dict[str, Any]:
    base = group.get("max_lr") or group.get("decay_base_lr", group["lr"])
    return {"decay_scaling": "schedule", "decay_base_lr": base} if decouple_lr else {"decay_scaling": "lr"}


def _prepare(arguments: dict[str, Any]) -> None:
    if arguments["decouple_lr"]:
        arguments.update(_scaling(True, arguments))
    if arguments["kahan_sum"]:
        arguments["weight_rounding"] = "compensated"


class _Optimi(Reference):
    def read_options(
        self, saved: dict[str, Any], states: Sequence[Any], live: dict[str, Any]
    ) -> dict[str, Any]:
        return {"betas": (saved["beta1"], saved["beta2"]), **_scaling(saved["decouple_lr"], saved)}


class StableAdamW(
    Optimizer,
    transforms=[_stable_adam],
    names="stable_adamw",
    kind="adam",
    signature="lr betas weight_decay eps decouple_lr max_lr kahan_sum foreach triton",
    presets={
        "decouple_lr": option(False, "Divides weight_decay by max_lr."),
        "max_lr": option(None, "For decouple_lr; by default the constructor's lr.", "(0, inf)"),
        "kahan_sum": option(False, 'Means weight_rounding="compensated".', may_be_none=True),
    },
    prepare=_prepare,
    aliases={
        "beta1": lambda beta, group: {"betas": (beta, group["betas"][1])},
        "beta2": lambda beta, group: {"betas": (group["betas"][0], beta)},
        "max_lr": lambda lr, group: {"decay_base_lr": lr} if lr else {},
        "decouple_lr": _scaling,
        "kahan_sum": lambda is_on, group: {"weight_rounding": "compensated" if is_on else "stochastic"},
    },
    reference=_Optimi(
        "optimi's StableAdamW",
        "optimi.StableAdamW",
        options="lr beta1 beta2 eps weight_decay decouple_lr max_lr",
        inert=dict.fromkeys(["kahan_sum", "foreach", "triton", "gradient_release", "setup"]),
        state="exp_avg exp_avg_sq kahan_comp mean_square",
        marks="eps_sq",
        step="group",
        is_exported=False,
    ),
    betas=(0.9, 0.99),
    weight_decay=1e-2,
    eps=1e-6,
):
    """AdamW that lowers a tensor's lr when its second moment is out of date (Wortsman et al., arXiv
    2304.13013).

        a = lr / max(1, sqrt(mean(g**2 / max(v, eps**2))))
        p <- p - a * (m / (sqrt(v) + eps) + weight_decay * p)

    `m` and `v` are Adam's bias-corrected moments. The arguments are those of optimi, and AdamW's settings
    carry over.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.StableAdamW([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8990, -1.8980])
    """
