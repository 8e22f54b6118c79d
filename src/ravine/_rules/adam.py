"""Adam and AdamW."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._expressions.functions import at_least, average, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import NamedLikeTorchs, RuleOptimizer
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, parse_flag, several
from ravine._rules.shared import cautious, split_decay


def adam_direction(x: Step, grad: Expr, betas: Sequence[Expr], eps: Expr, amsgrad: bool = False) -> Expr:
    beta1, beta2 = betas
    m = x.store("exp_avg", average(x.state("exp_avg", Role.AVERAGE), grad, beta1))
    v = x.state("exp_avg_sq", Role.PEAK if amsgrad else Role.SQUARES)
    v = x.store("exp_avg_sq", average(v, grad * grad, beta2))
    if amsgrad:
        v = x.store("max_exp_avg_sq", at_least(v, x.state("max_exp_avg_sq", Role.PEAK)))
    # Both bias corrections are folded into host values, which leaves one division a weight.
    root = sqrt(1 - beta2**x.count)
    return m * (root / (1 - beta1**x.count)) / (sqrt(v) + eps * root)


class Adam(NamedLikeTorchs):
    """Adam (Kingma and Ba, arXiv 1412.6980), with the arguments of `torch.optim.Adam`.

        m <- beta1 * m + (1 - beta1) * g
        v <- beta2 * v + (1 - beta2) * g**2
        p <- p - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    State: two values a weight; three with `amsgrad`, whose squares are never narrower than bf16.
    Decay joins the gradient unless `decoupled_weight_decay` or `decay_scaling="schedule"` is set.
    """

    _options: ClassVar = {
        "betas": several(2, DECAY_RATE),
        "eps": NON_NEGATIVE,
        **dict.fromkeys(("amsgrad", "maximize", "decoupled_weight_decay", "caution"), parse_flag),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        grad, decay = split_decay(x.weight, -x.grad if o.maximize else x.grad, o, o.decoupled_weight_decay)
        direction = cautious(adam_direction(x, grad, o.betas, o.eps, o.amsgrad), grad, o)
        return x.weight - o.lr * (direction + decay * x.weight)


class AdamW(Adam):
    """Adam with decoupled decay (Loshchilov and Hutter, arXiv 1711.05101), as `torch.optim.AdamW`.

    Each step also takes `lr * weight_decay * p` from the weight.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
    ) -> None:
        RuleOptimizer.__init__(self, locals() | {"decoupled_weight_decay": True})
