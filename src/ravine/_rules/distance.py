"""What Prodigy and D-Adaptation share: one estimate `d` of the distance to the solution."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ravine._backends.devices import Download, is_capturing
from ravine._engine.plan import Totals
from ravine._engine.trace import Options
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import sqrt
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.settings import Group, Settings

_SMALLEST_USUAL_LR = 0.1
_STEPS_UNTIL_STUCK = 200


def step_size(o: Options, corrected: bool) -> Expr:
    """Made with the `d` from before this step's estimate."""
    beta1, beta2 = o.betas
    correction = sqrt(1 - beta2 ** (o.k + 1)) / (1 - beta1 ** (o.k + 1)) if corrected else 1
    size: Expr = o.d * o.lr * correction
    return size


class DistanceEstimator(RuleOptimizer):
    """The rule reports a "numerator" and a "denominator", from which `_estimate` moves `d` on."""

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._download: Download | None = None
        self._watched: int | None = None

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        if 0 < (lr := max(float(group["lr"]) for group in self.param_groups)) < _SMALLEST_USUAL_LR:
            warnings.warn(
                f"{self._name} finds its own step size and lr only multiplies it, so at lr={lr:g} it may "
                "barely move. Use lr=1.",
                stacklevel=3,
            )

    @staticmethod
    def _estimate(o: Options, numerator: Expr, denominator: Expr) -> dict[str, Expr]:
        raise NotImplementedError

    def _start(self, group: Group) -> Group:
        if self.param_groups:
            return {name: self.param_groups[0][name] for name in self._running}
        return {
            name: group["d0"] if name in ("d", "d_max") else value for name, value in self._running.items()
        }

    @classmethod
    def _advance(cls, o: Options, total: Callable[[str], Expr]) -> Mapping[str, Expr]:
        changes = cls._estimate(o, total("numerator"), total("denominator")) | {"k": o.k + 1}
        is_idle = total("denominator").equals(0)  # No gradient yet, or lr is 0: the step does not count.
        return {name: where(is_idle, getattr(o, name), value) for name, value in changes.items()}

    def _combine(self, settings: Mapping[int, Settings], totals: Totals) -> Mapping[int, Group]:
        first = min(settings)
        if not totals:
            return {index: {} for index in settings}
        return dict.fromkeys(settings, super()._combine({first: settings[first]}, totals)[first])

    def _after_step(self) -> None:
        group = self.param_groups[0]
        if not isinstance(group["d"], Tensor):
            self._watch(group["k"], group["d"], group)
        elif not is_capturing(group["d"].device.type):
            # The numbers come a few steps late, so that the host never waits for them.
            if self._download and (numbers := self._download.arrived()):
                self._download = None
                self._watch(int(numbers[0]), numbers[1], group)
            if not self._download and ((self._watched or 0) < _STEPS_UNTIL_STUCK or group.get("log_every")):
                self._download = Download(torch.stack([group["k"], group["d"]]))

    def _watch(self, k: int, d: float, group: Group) -> None:
        last, self._watched = max(k - 1, 0) if self._watched is None else self._watched, k
        if last < _STEPS_UNTIL_STUCK <= k and d < min(2 * group["d0"], 1e-5):
            warnings.warn(
                f"{self._name}'s step size d is still {d:.2g} after {k} steps. "
                'Raise d0, lower eps, or give 16-bit weights weight_rounding="stochastic".',
                stacklevel=2,
            )
        if (every := group.get("log_every")) and (k - 1) // every > (last - 1) // every:
            logging.getLogger("ravine").info("%s step %d: d = %g", self._name, k, d)
