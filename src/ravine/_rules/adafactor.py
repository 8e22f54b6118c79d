"""Adafactor."""

import math
from collections.abc import Sequence
from typing import ClassVar, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, Space
from ravine._expressions.functions import at_least, at_most, average, mean, rms, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import NamedLikeTorchs
from ravine._optimizer.kohya import kohyas_call
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, POSITIVE, Range, optional, parse_flag, several
from ravine._optimizer.settings import Group
from ravine._rules.shared import cautious, unless_frozen

_PEAK_RELATIVE_STEP = 1e-2


def _normalised(x: Step, squares: Expr, beta: Expr) -> Expr:
    """The gradient over the root of its average square, which for a matrix has rank one."""
    if not x.is_matrix:
        return x.grad / sqrt(
            x.store("exp_avg_sq", average(x.state("exp_avg_sq", Role.SQUARES), squares, beta))
        )
    rows, columns = (
        x.store(name, average(x.statistic(name, space), mean(squares, space), beta))
        for name, space in (("exp_avg_sq_row", Space.ROWS), ("exp_avg_sq_col", Space.COLUMNS))
    )
    # Two roots, not the root of a ratio: an unused row's 1e-30 over a large mean would underflow.
    return x.grad * (sqrt(mean(rows, Space.MATRICES)) / sqrt(rows)) * (1 / sqrt(columns))


class Adafactor(NamedLikeTorchs):
    """Adafactor (Shazeer and Stern, arXiv 1804.04235) as transformers has it, which torch's is not.

        u = g / sqrt(V), where V_ij = R_i * C_j / mean(R) averages g**2 + eps[0] by row and column
        a = lr * max(eps[1], rms(p)), or lr without scale_parameter
        p <- p - a * (u / max(1, rms(u) / clip_threshold) + weight_decay * p)

    With `relative_step`, lr is the peak of the rule's own schedule min(0.01, 1 / sqrt(t)): None
    means 0.01, and another value or a scheduler scales the whole of it. State: a row and a column
    a matrix; one value a weight for vectors, and one more with `beta1`.
    """

    _options: ClassVar = {
        "eps": several(2, NON_NEGATIVE),
        "clip_threshold": POSITIVE,
        "decay_rate": Range(-math.inf, 0, "(]"),
        "beta1": optional(DECAY_RATE),
        **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init", "caution"), parse_flag),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        caution: bool = False,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        if lr is not None and (call := kohyas_call()):
            stated = call["optimizer_kwargs"]
            # kohya's lr is a step size, at which a relative step scaled by the weights would stand still.
            relative_step = stated.get("relative_step", stated.get("warmup_init", False))
            scale_parameter = stated.get("scale_parameter", False)
        if optional(NON_NEGATIVE)("lr", lr) is None:
            if not parse_flag("relative_step", relative_step):
                raise ValueError("relative_step=False needs an lr, such as 1e-3.")
            lr = _PEAK_RELATIVE_STEP
        super().__init__({name: value for name, value in locals().items() if name not in ("call", "stated")})

    def _check_group(self, group: Group) -> None:
        if group["warmup_init"] and not group["relative_step"]:
            raise ValueError("warmup_init=True needs relative_step=True. With a fixed lr, use a scheduler.")
        if group["caution"] and group["beta1"] is None:
            raise ValueError("caution=True acts on a momentum. Set beta1 too.")

    def effective_lr(self) -> list[float]:
        """Each group's step size, before `scale_parameter` multiplies it by a tensor's own size."""
        rates = super().effective_lr()
        for index, group in enumerate(self.param_groups):
            if group["relative_step"]:
                t = 1 + max((int(self.state.get(p, {}).get("step", 0)) for p in group["params"]), default=0)
                ceiling = 1e-6 * t if group["warmup_init"] else _PEAK_RELATIVE_STEP
                rates[index] *= min(ceiling, t**-0.5) / _PEAK_RELATIVE_STEP
        return rates

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        lr, (tiny, smallest_scale) = o.lr, cast(tuple[Expr, Expr], o.eps)
        if o.relative_step:
            ceiling = 1e-6 * x.count if o.warmup_init else _PEAK_RELATIVE_STEP
            lr = lr / _PEAK_RELATIVE_STEP * at_most(1 / sqrt(x.count), ceiling)
        if o.scale_parameter:
            lr = lr * at_least(rms(x.weight), smallest_scale)
        direction = _normalised(x, x.grad * x.grad + tiny, 1 - x.count**o.decay_rate)
        update = direction * (lr / at_least(rms(direction) / o.clip_threshold, 1))
        if o.beta1 is not None:
            update = x.store("exp_avg", average(x.state("exp_avg", Role.AVERAGE), update, o.beta1))
            update = cautious(update, x.grad, o) * unless_frozen(1, o)
        return x.weight - (update + lr * o.weight_decay * x.weight)
