"""LAMB, and the presets for its published versions."""

import math
from typing import Any

from ravine import rules
from ravine._rules.shared import BETAS
from ravine.rules import Expr, Step, at_least, at_most, norm, option, sqrt, where

_PAPER = {
    "bias_correction": True,
    "eps": 1e-6,
    "weight_decay": 0.01,
    "max_grad_norm": None,
    "always_adapt": True,
    "outer_correction": False,
    "adam_w_mode": True,
    "max_weight_norm": None,
    "min_trust_ratio": 0.0,
    "max_trust_ratio": None,
}
_OUTER = _PAPER | {"outer_correction": True, "eps": 1e-8, "weight_decay": 0.0, "max_trust_ratio": 10.0}
VARIANTS = {
    "paper": _PAPER,
    "nvidia": _PAPER | {"max_grad_norm": 1.0, "always_adapt": False},
    "cybertronai": _PAPER | {"bias_correction": False, "weight_decay": 0.0, "max_weight_norm": 10.0},
    "deepspeed": _OUTER | {"min_trust_ratio": 0.01},
    "opennmt": _OUTER | {"adam_w_mode": False},
}


def _scale_by_moments(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr] = BETAS,
    eps: Expr = option(1e-6, "Added to the root of the second moment.", "[0, inf)"),
    bias_correction: bool = option(True, "Corrects both averages for starting at zero."),
    outer_correction: bool = option(False, "Applies the bias correction to the lr, outside the trust ratio."),
    grad_averaging: bool = option(True, "Multiplies the gradient by 1 - beta1 in the momentum."),
    adam_w_mode: bool = option(True, "Adds the weight decay to the update, rather than to the gradient."),
) -> Expr:
    grad = update if adam_w_mode else rules.l2_decay(x, update)
    m = x.store("exp_avg", betas[0] * x.state("exp_avg") + (1 - betas[0] if grad_averaging else 1) * grad)
    v = x.average("exp_avg_sq", grad * grad, betas[1], "squares")
    root = sqrt(1 - betas[1] ** x.count)
    correction = root / (1 - betas[0] ** x.count)
    if bias_correction and outer_correction:
        x.lr *= correction
    elif bias_correction:
        m, eps = m * correction, eps * root
    return m / (sqrt(v) + eps)


def _scale_by_trust_ratio(
    x: Step,
    update: Expr,
    max_weight_norm: Expr | None = option(None, "Caps the weights' norm in the trust ratio.", "(0, inf)"),
    min_trust_ratio: Expr = option(0.0, "The smallest trust ratio.", "[0, inf)"),
    max_trust_ratio: Expr | None = option(None, "The largest trust ratio.", "(0, inf)"),
    trust_clip: bool = option(False, "Caps the trust ratio at 1."),
    always_adapt: bool = option(True, "Uses the trust ratio in groups without weight decay too."),
    decays: bool = rules.switch(lambda group: not group["always_adapt"] and group["weight_decay"] != 0),
) -> Expr:
    if always_adapt or decays:
        size, length = norm(x.weight), norm(update)
        size = size if max_weight_norm is None else at_most(size, max_weight_norm)
        ratio = at_least(where((size > 0) & (length > 0), size / length, 1), min_trust_ratio)
        ratio = ratio if max_trust_ratio is None else at_most(ratio, max_trust_ratio)
        x.lr *= at_most(ratio, 1) if trust_clip else ratio
    return update


def _prepare(arguments: dict[str, Any]) -> None:
    preset = VARIANTS[arguments["variant"]]
    arguments.update({name: preset[name] for name in preset if str(arguments[name]) == "variant"})


def _check(group: dict[str, Any]) -> None:
    if group["min_trust_ratio"] > (group["max_trust_ratio"] or math.inf):
        raise ValueError("min_trust_ratio is above max_trust_ratio. Lower the one or raise the other.")


class Lamb(
    rules.Optimizer,
    transforms=[_scale_by_moments, rules.cautious, rules.decoupled_decay, _scale_by_trust_ratio],
    names="lamb",
    kind="lamb",
    signature="lr bias_correction betas eps weight_decay grad_averaging max_grad_norm trust_clip "
    "always_adapt * variant outer_correction adam_w_mode max_weight_norm min_trust_ratio max_trust_ratio "
    "caution foreach",
    presets={"variant": option("paper", "The published version whose defaults to use.", tuple(VARIANTS))},
    prepare=_prepare,
    check=_check,
    **dict[str, Any].fromkeys(_PAPER, "variant"),
):
    """LAMB: Adam's direction, scaled to each tensor's own norm (You et al., arXiv 1904.00962).

        u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p <- p - lr * (|p| / |u|) * u

    `m` and `v` are Adam's moments. The arguments are those of timm, and the defaults those of the paper's
    final version. Published implementations differ, so `variant` fills in every option that is left at
    `"variant"`.

    `lr` is the fraction by which a tensor changes in one step, so AdamW's lr does not carry over.
    `ravine.translate` converts it.

    State: 8 bytes per parameter in fp32.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Lamb([weight], lr=0.1)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.8427, -1.8411])
    """
