"""llm-foundry's two Lions that react to outliers, each tensor to its own."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, Space, where
from ravine._expressions.functions import at_least, at_most, average, norm, to_float, to_int, total
from ravine._formats.roles import Role
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.options import FRACTION, POSITIVE, parse_flag, several, whole
from ravine._optimizer.settings import Group
from ravine._rules.lion import lion_step

_HISTORY, _DELAY = 1000, 500


def _ages(x: Step, length: int) -> Expr:
    """How many steps ago each entry of a ring was written; 0 for the one that this step takes."""
    age = (x.count - 1) % length - to_float(x.history(length))
    return where(age < 0, age + length, age)


def _limit(x: Step, o: Options, name: str, observed: Expr, age: Expr) -> Expr:
    """Records an observation, and returns the size above which it is an outlier: the threshold times
    the mean of those from 500 to 999 steps ago."""
    history = x.statistic(name, Space.HISTORY)
    x.store(name, where(age.equals(0), observed, history))
    baseline = total(where((age >= _DELAY) & (age < _HISTORY), history, 0))
    scale = o.outlier_threshold / at_most(x.count - _DELAY, _HISTORY - _DELAY)
    return where(x.count > _DELAY, baseline * scale, math.inf)


def _power(base: Expr, exponent: Expr, bits: int) -> Expr:
    """By squaring: only host values have `**`."""
    factors = (
        where(((to_int(exponent) >> bit) & 1).equals(1), base ** (2**bit), 1) for bit in range(1, bits)
    )
    return math.prod(factors, start=where((to_int(exponent) & 1).equals(1), base, 1))


class ClipLion(RuleOptimizer):
    """Lion that scales a tensor's gradient down to the outlier limit when its norm is above that.

    State: one value a weight, and 1,000 norms a tensor. Decay is in Composer's convention.
    """

    _options: ClassVar = {"betas": several(2, FRACTION), "outlier_threshold": POSITIVE, "caution": parse_flag}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        outlier_threshold: float = 5.0,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "schedule",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        size = norm(x.grad)
        limit = _limit(x, o, "grad_norms", size, _ages(x, _HISTORY))
        x.store("clipped_batches", x.statistic("clipped_batches", Space.TENSOR) + where(size > limit, 1, 0))
        grad = x.grad * where(size > limit, limit / size, 1)
        return lion_step(x, o, x.state("exp_avg", Role.AVERAGE), grad, o.lr)


class AdaLRLion(RuleOptimizer):
    """Lion that multiplies a tensor's lr by `lr_penalty` for each outlier in its momentum's norm during
    the last `timeout` steps, down to `min_scale`.

    State: one value a weight, and 2,000 a tensor. Decay is in Composer's convention.
    """

    _options: ClassVar = {
        "betas": several(2, FRACTION),
        "outlier_threshold": POSITIVE,
        "timeout": whole(0),
        **dict.fromkeys(("lr_penalty", "min_scale"), FRACTION),
        "caution": parse_flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        outlier_threshold: float = 10.0,
        timeout: int = 100,
        lr_penalty: float = 0.707,
        min_scale: float = 1e-4,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "schedule",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _switches(group: Group) -> dict[str, Any]:
        return {"ring": max(_HISTORY, group["timeout"] + 1)}

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        momentum, age = x.state("exp_avg", Role.AVERAGE), _ages(x, o.ring)
        size = norm(average(momentum, x.grad, o.betas[1]))
        is_outlier = where(size > _limit(x, o, "moment_norms", size, age), 1, 0)
        outliers = x.statistic("outliers", Space.HISTORY)
        x.store("outliers", where(age.equals(0), is_outlier, outliers))
        recent = is_outlier + total(where((age > 0) & (age <= o.timeout), outliers, 0))
        x.statistic("lr_scale", Space.TENSOR)  # kept for loggers
        scale = x.store("lr_scale", at_least(_power(o.lr_penalty, recent, o.ring.bit_length()), o.min_scale))
        return lion_step(x, o, momentum, x.grad, o.lr * scale)
