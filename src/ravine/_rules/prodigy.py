"""Prodigy."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import at_least, at_most, average, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.options import (
    DECAY_RATE,
    FRACTION,
    POSITIVE,
    Range,
    optional,
    parse_flag,
    several,
    whole,
)
from ravine._optimizer.settings import Group
from ravine._rules.distance import DistanceEstimator, step_size
from ravine._rules.shared import cautious, split_decay, unless_frozen


def _beta3(o: Options) -> Expr:
    return sqrt(o.betas[1]) if o.beta3 is None else o.beta3


class Prodigy(DistanceEstimator):
    """Adam that finds its own step size d (Mishchenko and Defazio, arXiv 2306.06101), as prodigyopt.

        m, v average d * g and (d * g)**2;   s <- beta3 * s + (d / d0) * d * lr * g
        N <- beta3 * N + (d / d0) * d * lr * sum(g * (p0 - p));   d <- max(d, d_coef * N / sum(|s|))
        p <- p - d * lr * (m / (sqrt(v) + d * eps) + weight_decay * p)

    Leave lr at 1. It is a multiplier, which may differ between groups; 0 freezes one. State: four
    values a weight, of which `p0` is never narrower than the weights. `slice_p` thins the estimate
    as in prodigyopt but saves no memory: `state_format` does that.
    """

    _options: ClassVar = {
        "betas": several(2, DECAY_RATE),
        "beta3": optional(FRACTION),
        **dict.fromkeys(("eps", "d0", "d_coef"), POSITIVE),
        "growth_rate": Range(1, ends="[]"),
        "slice_p": whole(1),
        **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup", "caution"), parse_flag),
    }
    _running: ClassVar = {"d": 0.0, "d_max": 0.0, "d_numerator": 0.0, "d_denom": 0.0, "d_hat": 0.0, "k": 0}
    _shared = ("betas", "beta3", "d0", "d_coef", "growth_rate")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Sequence[float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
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
    def _switches(group: Group) -> dict[str, Any]:
        return {"has_momentum": bool(group["betas"][0] > 0), "stride": group["slice_p"]}

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        beta1, beta2, beta3 = (unless_frozen(beta, o, 1) for beta in (*o.betas, _beta3(o)))
        grad, decay = split_decay(x.weight, x.grad, o, o.decouple)
        size = step_size(o, o.use_bias_correction)

        sampled = where((x.index() % o.stride).equals(0), grad, 0) if o.stride > 1 else grad
        gain = unless_frozen(o.d / o.d0 * (o.d if o.safeguard_warmup else size), o)
        s = x.store("s", beta3 * x.state("s", Role.SLOW_AVERAGE) + gain * sampled)
        x.report("numerator", o.d / o.d0 * size * sampled * (x.state("p0", Role.WEIGHTS) - x.weight))
        x.report("denominator", unless_frozen(1, o) * abs(s))

        scaled = o.d * grad
        v = x.store("exp_avg_sq", average(x.state("exp_avg_sq", Role.SQUARES), scaled * scaled, beta2))
        m = o.next.d * grad
        if o.has_momentum:
            m = x.store("exp_avg", average(x.state("exp_avg", Role.AVERAGE), scaled, beta1))
        return x.weight - size * (cautious(m / (sqrt(v) + o.next.d * o.eps), grad, o) + decay * x.weight)

    @staticmethod
    def _estimate(o: Options, numerator: Expr, denominator: Expr) -> dict[str, Expr]:
        numerator = numerator + _beta3(o) * o.d_numerator
        d_hat = o.d_coef * numerator / denominator
        d = where(o.d.equals(o.d0), at_least(o.d, d_hat), o.d)  # The first rise has no limit.
        d_max = at_least(o.d_max, d_hat)
        d = at_most(d_max, d * o.growth_rate)
        return {"d": d, "d_max": d_max, "d_numerator": numerator, "d_denom": denominator, "d_hat": d_hat}
