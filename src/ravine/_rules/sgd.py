"""Stochastic gradient descent."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, where
from ravine._formats.roles import Role
from ravine._optimizer.base import NamedLikeTorchs
from ravine._optimizer.options import FINITE, NON_NEGATIVE, parse_flag
from ravine._optimizer.settings import Group
from ravine._rules.shared import cautious, split_decay


class SGD(NamedLikeTorchs):
    """SGD with momentum, with the arguments of `torch.optim.SGD`.

        b <- momentum * b + (1 - dampening) * g      (b = g on the first step)
        p <- p - lr * b                              (g + momentum * b with nesterov)

    State: one value a weight, or none without momentum. Decay joins the gradient, unless
    `decay_scaling="schedule"` makes this Composer's DecoupledSGDW.
    """

    _options: ClassVar = {
        "momentum": NON_NEGATIVE,
        "dampening": FINITE,
        **dict.fromkeys(("nesterov", "maximize", "caution"), parse_flag),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())

    def _check_group(self, group: Group) -> None:
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a momentum above 0 and dampening=0.")

    @staticmethod
    def _switches(group: Group) -> dict[str, Any]:
        return {"has_momentum": group["momentum"] != 0}

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        grad, decay = split_decay(x.weight, -x.grad if o.maximize else x.grad, o, decoupled=False)
        direction = grad
        if o.has_momentum:
            gain = where(x.count.equals(1), 1, 1 - o.dampening)
            buffer = x.store(
                "momentum_buffer", o.momentum * x.state("momentum_buffer", Role.AVERAGE) + gain * grad
            )
            direction = cautious(grad + o.momentum * buffer if o.nesterov else buffer, grad, o)
        return x.weight - o.lr * (direction + decay * x.weight)
