"""D-Adaptation's Adam and Lion."""

import math
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr
from ravine._expressions.functions import at_least, at_most, average, sign, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, POSITIVE, Range, parse_flag, several, whole
from ravine._rules.distance import DistanceEstimator, step_size
from ravine._rules.shared import cautious, split_decay, unless_frozen


class _DAdaptation(DistanceEstimator):
    _running: ClassVar = {"d": 0.0, "numerator_weighted": 0.0, "k": 0}

    @staticmethod
    def _estimate(o: Options, numerator: Expr, denominator: Expr) -> dict[str, Expr]:
        root = sqrt(o.betas[1])
        weighted = average(o.numerator_weighted, numerator, root)
        d_hat = at_most(weighted / ((1 - root) * denominator), o.d * getattr(o, "growth_rate", math.inf))
        return {"d": at_least(o.d, d_hat), "numerator_weighted": weighted}


class DAdaptAdam(_DAdaptation):
    """Adam that finds its own step size d (Defazio and Mishchenko, arXiv 2301.07733), as dadaptation.

        m, v, s average d * lr * g, g**2 and d * lr * g;   N averages d * lr * sum(g * s / (sqrt(v) + eps))
        d <- max(d, N / ((1 - sqrt(beta2)) * sum(|s|)));   p <- p - m / (sqrt(v) + eps)

    Leave lr at 1. It is a multiplier, which may differ between groups, as may the group key
    `layer_scale`. State: three values a weight. Decay joins the gradient unless `decouple` is set.
    """

    _options: ClassVar = {
        "betas": several(2, DECAY_RATE),
        **dict.fromkeys(("eps", "d0"), POSITIVE),
        "growth_rate": Range(1, ends="[]"),
        "log_every": whole(0),
        "layer_scale": NON_NEGATIVE,
        **dict.fromkeys(("decouple", "use_bias_correction", "caution"), parse_flag),
    }
    _shared = ("betas", "d0", "growth_rate", "log_every")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        log_every: int = 0,
        decouple: bool = False,
        use_bias_correction: bool = False,
        d0: float = 1e-6,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals() | {"layer_scale": 1.0})

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        beta1, beta2 = (unless_frozen(beta, o, 1) for beta in o.betas)
        grad, decay = split_decay(x.weight, x.grad, o, o.decouple)
        size = step_size(o, o.use_bias_correction)
        s, v = x.state("s", Role.SLOW_AVERAGE), x.state("exp_avg_sq", Role.SQUARES)
        x.report("numerator", o.layer_scale * size * grad * (s / (sqrt(v) + o.eps)))
        s = x.store("s", average(s, size * grad, sqrt(beta2)))
        x.report("denominator", unless_frozen(o.layer_scale, o) * abs(s))
        m = x.store("exp_avg", average(x.state("exp_avg", Role.AVERAGE), o.layer_scale * size * grad, beta1))
        v = x.store("exp_avg_sq", average(v, grad * grad, beta2))
        update = unless_frozen(1, o) * cautious(m / (sqrt(v) + o.eps), grad, o)
        return x.weight - (update + size * decay * x.weight)


class DAdaptLion(_DAdaptation):
    """Lion that finds its own step size d, as the dadaptation package has it.

        u = sign(beta1 * m + (1 - beta1) * g);   p <- p - d * lr * (u + weight_decay * p)
        m, s average d * lr * g and d * lr * u;   N averages d * lr * sum(u * s);   d as in DAdaptAdam

    As there, m carries the factor d * lr and g does not, so u is close to sign(g). Leave lr at 1.
    State: two values a weight.
    """

    _options: ClassVar = {
        "betas": several(2, DECAY_RATE),
        "d0": POSITIVE,
        "log_every": whole(0),
        "caution": parse_flag,
    }
    _shared = ("betas", "d0", "log_every")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        log_every: int = 0,
        d0: float = 1e-6,
        fsdp_in_use: bool = False,
        *,
        caution: bool = False,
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
        beta2, size = unless_frozen(o.betas[1], o, 1), step_size(o, corrected=False)
        m, s = x.state("exp_avg", Role.AVERAGE), x.state("s", Role.SLOW_AVERAGE)
        direction = cautious(sign(average(m, x.grad, o.betas[0])), x.grad, o)
        x.store("exp_avg", average(m, size * x.grad, beta2))
        x.report("numerator", size * direction * s)
        x.report(
            "denominator", unless_frozen(1, o) * abs(x.store("s", average(s, size * direction, sqrt(beta2))))
        )
        return x.weight - size * (direction + o.weight_decay * x.weight)
