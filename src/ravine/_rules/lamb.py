"""LAMB, and the presets for its published versions."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import at_least, at_most, average, norm, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import (
    DECAY_RATE,
    NON_NEGATIVE,
    POSITIVE,
    one_of,
    optional,
    parse_flag,
    several,
)
from ravine._optimizer.settings import Group
from ravine._rules.shared import cautious, split_decay

BY_VARIANT: Any = "variant"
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
_FLAGS = (
    "bias_correction",
    "grad_averaging",
    "trust_clip",
    "always_adapt",
    "outer_correction",
    "adam_w_mode",
)


def _trust_ratio(weight: Expr, direction: Expr, o: Options) -> Expr:
    size, length = norm(weight), norm(direction)
    if o.max_weight_norm is not None:
        size = at_most(size, o.max_weight_norm)
    ratio = at_least(where((size > 0) & (length > 0), size / length, 1), o.min_trust_ratio)
    if o.max_trust_ratio is not None:
        ratio = at_most(ratio, o.max_trust_ratio)
    return at_most(ratio, 1) if o.trust_clip else ratio


class Lamb(RuleOptimizer):
    """Adam's direction, scaled for each tensor to its own norm (You et al., arXiv 1904.00962).

        u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        p <- p - lr * (|p| / |u|) * u

    The arguments are timm's; the defaults are the final paper's. Published versions differ, and
    `variant` ("paper", "nvidia", "cybertronai", "deepspeed", "opennmt") fills in each option that
    is left at "variant". State: two values a weight. lr is the share by which a tensor changes in
    a step, so AdamW's does not carry over: ask `ravine.translate`.
    """

    _options: ClassVar = {
        "betas": several(2, DECAY_RATE),
        "eps": NON_NEGATIVE,
        "max_weight_norm": optional(POSITIVE),
        "min_trust_ratio": NON_NEGATIVE,
        "max_trust_ratio": optional(POSITIVE),
        **dict.fromkeys((*_FLAGS, "caution"), parse_flag),
    }
    _presets = ("variant",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = BY_VARIANT,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = BY_VARIANT,
        weight_decay: float = BY_VARIANT,
        grad_averaging: bool = True,
        max_grad_norm: float | None = BY_VARIANT,
        trust_clip: bool = False,
        always_adapt: bool = BY_VARIANT,
        *,
        variant: str = "paper",
        outer_correction: bool = BY_VARIANT,
        adam_w_mode: bool = BY_VARIANT,
        max_weight_norm: float | None = BY_VARIANT,
        min_trust_ratio: float = BY_VARIANT,
        max_trust_ratio: float | None = BY_VARIANT,
        caution: bool = False,
        foreach: bool | None = None,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        given = dict(locals())
        preset = VARIANTS[one_of(*VARIANTS)("variant", variant)]
        super().__init__(given | {name: preset[name] for name in preset if str(given[name]) == BY_VARIANT})

    def _check_group(self, group: Group) -> None:
        if group["min_trust_ratio"] > (group["max_trust_ratio"] or math.inf):
            raise ValueError("min_trust_ratio is above max_trust_ratio. Lower the one or raise the other.")

    @staticmethod
    def _switches(group: Group) -> dict[str, Any]:
        return {"adapts": group["always_adapt"] or group["weight_decay"] != 0}

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        beta1, beta2 = o.betas
        grad, decay = split_decay(x.weight, x.grad, o, o.adam_w_mode)
        gain = 1 - beta1 if o.grad_averaging else 1
        m = x.store("exp_avg", beta1 * x.state("exp_avg", Role.AVERAGE) + gain * grad)
        v = x.store("exp_avg_sq", average(x.state("exp_avg_sq", Role.SQUARES), grad * grad, beta2))
        root = sqrt(1 - beta2**x.count)
        correction, lr, eps = root / (1 - beta1**x.count), o.lr, o.eps
        if o.bias_correction and o.outer_correction:
            lr = lr * correction
        elif o.bias_correction:
            m, eps = m * correction, eps * root
        direction = cautious(m / (sqrt(v) + eps), grad, o) + decay * x.weight
        if o.adapts:
            lr = lr * _trust_ratio(x.weight, direction, o)
        return x.weight - lr * direction
