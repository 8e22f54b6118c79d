"""Adagrad."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import NamedLikeTorchs
from ravine._optimizer.options import NON_NEGATIVE, parse_flag
from ravine._rules.shared import split_decay


class Adagrad(NamedLikeTorchs):
    """Adagrad (Duchi et al., JMLR 2011), with the arguments of `torch.optim.Adagrad`.

        s <- s + g**2
        p <- p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    State: one value a weight, never narrower than 8 bits. Decay joins the gradient unless
    `decay_scaling="schedule"` is set.
    """

    _options: ClassVar = {
        **dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), NON_NEGATIVE),
        "maximize": parse_flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        grad, decay = split_decay(x.weight, -x.grad if o.maximize else x.grad, o, decoupled=False)
        before = where(x.count.equals(1), o.initial_accumulator_value, x.state("sum", Role.ACCUMULATOR))
        squares = x.store("sum", before + grad * grad)
        lr: Expr = o.lr / (1 + (x.count - 1) * o.lr_decay)
        return x.weight - lr * (grad / (sqrt(squares) + o.eps) + decay * x.weight)
