"""Lion."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._expressions.functions import average, sign
from ravine._formats.roles import Role
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import FRACTION, parse_flag, several
from ravine._rules.shared import cautious


def lion_step(x: Step, o: Options, momentum: Expr, grad: Expr, lr: Expr) -> Expr:
    beta1, beta2 = o.betas
    direction = cautious(sign(average(momentum, grad, beta1)), grad, o)
    x.store("exp_avg", average(momentum, grad, beta2))
    return x.weight - lr * (direction + o.weight_decay * x.weight)


class Lion(RuleOptimizer):
    """Steps by the sign of a momentum (Chen et al., arXiv 2302.06675), with lion-pytorch's arguments.

        p <- p - lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m <- beta2 * m + (1 - beta2) * g

    State: one value a weight. From AdamW, divide lr by 3 or more and multiply weight_decay by as
    much, or ask `ravine.translate`. `decoupled_weight_decay=True` is `decay_scaling="schedule"`
    with the constructor's lr as every group's starting one.
    """

    _options: ClassVar = {"betas": several(2, FRACTION), "caution": parse_flag}
    _presets = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        if parse_flag("decoupled_weight_decay", decoupled_weight_decay):
            super().__init__(locals() | {"decay_scaling": "schedule", "decay_base_lr": lr})
        else:
            super().__init__(locals())

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        return lion_step(x, o, x.state("exp_avg", Role.AVERAGE), x.grad, o.lr)
