"""What Prodigy and D-Adaptation share: one estimate `d` of the distance to the solution."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ravine._engine.trace import Options
from ravine._expressions.expr import Expr
from ravine._expressions.functions import sqrt
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.settings import Group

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

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        if 0 < (lr := max(group["lr"] for group in self.param_groups)) < _SMALLEST_USUAL_LR:
            warnings.warn(
                f"{self._name} finds its own step size and lr only multiplies it, so at lr={lr:g} it may "
                "barely move. Use lr=1.",
                stacklevel=3,
            )

    def _estimate(self, group: Group, numerator: float, denominator: float) -> Group:
        raise NotImplementedError

    def _start(self, group: Group) -> Group:
        if self.param_groups:
            return {name: self.param_groups[0][name] for name in self._running}
        return {
            name: group["d0"] if name in ("d", "d_max") else value for name, value in self._running.items()
        }

    def _combine(self, groups: Sequence[Group], totals: Mapping[str, float]) -> Sequence[Group]:
        if totals["denominator"] == 0:  # No gradient yet, or lr is 0: the step does not count.
            return [{} for _ in groups]
        first = groups[0]
        changes = self._estimate(first, totals["numerator"], totals["denominator"]) | {"k": first["k"] + 1}
        if changes["k"] == _STEPS_UNTIL_STUCK and changes["d"] < min(2 * first["d0"], 1e-5):
            warnings.warn(
                f"{self._name}'s step size d is still {changes['d']:.2g} after {_STEPS_UNTIL_STUCK} steps. "
                'Raise d0, lower eps, or give 16-bit weights weight_rounding="stochastic".',
                stacklevel=2,
            )
        if first.get("log_every") and first["k"] % first["log_every"] == 0:
            logging.getLogger("ravine").info("%s step %d: d = %g", self._name, changes["k"], changes["d"])
        return [changes for _ in groups]
