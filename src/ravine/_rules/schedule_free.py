"""Schedule-free AdamW."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine._engine.trace import Options, Step
from ravine._expressions.expr import Expr, where
from ravine._expressions.functions import at_least, at_most, average, sqrt
from ravine._formats.roles import Role
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.kohya import kohyas_call
from ravine._optimizer.options import FINITE, NON_NEGATIVE, Range, several, whole
from ravine._optimizer.settings import Group


def _warmed_lr(group: Group) -> float:
    return float(group["lr"]) * min(1.0, float(group["k"] + 1) / max(int(group["warmup_steps"]), 1))


class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW that averages its weights in place of a schedule (Defazio et al., arXiv 2405.15682).

        u = g / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p;   c = this step's share of the average
        p <- (1 - c) * p + c * z + lr * (beta1 * (1 - c) - 1) * u;   z <- z - lr * u

    The arguments are those of the schedulefree package. Call `eval()` before evaluating, which puts
    the average into the weights, and `train()` before the next step; it starts ready to train.
    State: two values a weight, of which z is never narrower than the weights.
    """

    _options: ClassVar = {
        "betas": several(2, Range(0, 1, "()")),
        "eps": NON_NEGATIVE,
        "warmup_steps": whole(0),
        "r": FINITE,
        "weight_lr_power": NON_NEGATIVE,
    }
    _running: ClassVar = {"k": 0, "train_mode": True, "weight_sum": 0.0, "lr_max": 0.0, "scheduled_lr": 0.0}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        state_format: str = "auto",
        weight_rounding: str = "stochastic",
        decay_scaling: str = "lr",
        max_grad_norm: float | None = None,
        backend: str = "auto",
        capturable: bool = False,
    ) -> None:
        super().__init__(locals())
        if (call := kohyas_call()) and not call["args"].optimizer_type.lower().endswith("schedulefree"):
            call["args"].optimizer_type += "ScheduleFree"  # Only then does kohya call eval() before it saves.

    @staticmethod
    def _rule(x: Step, o: Options) -> Expr:
        beta1, beta2 = o.betas
        lr: Expr = o.next.scheduled_lr
        share = where(o.next.weight_sum > 0, 1 - o.weight_sum / o.next.weight_sum, 0)
        v = x.store("exp_avg_sq", average(x.state("exp_avg_sq", Role.SQUARES), x.grad * x.grad, beta2))
        root = sqrt(1 - beta2**o.next.k)
        direction = x.grad * root / (sqrt(v) + o.eps * root) + o.weight_decay * x.weight
        z = x.state("z", Role.WEIGHTS)
        x.store("z", z - lr * direction)
        return x.weight + (share * (z - x.weight) + lr * (beta1 * (1 - share) - 1) * direction)

    @staticmethod
    def _advance(o: Options, total: Callable[[str], Expr]) -> Mapping[str, Expr]:
        k = o.k + 1
        lr = o.lr * at_most(k / at_least(o.warmup_steps, 1), 1)
        lr_max = at_least(lr, o.lr_max)
        weight = where(lr > 0, k**o.r * lr_max**o.weight_lr_power, 0)
        return {"k": k, "scheduled_lr": lr, "lr_max": lr_max, "weight_sum": o.weight_sum + weight}

    def _check_step(self, groups: Iterable[Group]) -> None:
        if any(not group["train_mode"] and group["lr"] > 0 for group in groups):
            raise RuntimeError(
                "The weights hold their average, for evaluation. Call optimizer.train() before a step."
            )

    def effective_lr(self) -> list[float]:
        return [_warmed_lr(group) for group in self.param_groups]

    def train(self) -> None:
        """Puts the point at which gradients are taken into the weights."""
        self._set_mode(True)

    def eval(self) -> None:
        """Puts the average into the weights."""
        self._set_mode(False)

    @torch.no_grad()
    def _set_mode(self, training: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] != training:
                beta1 = float(group["betas"][0])
                for param in group["params"]:
                    if self.state.get(param, {}).get("step"):
                        wide = torch.promote_types(param.dtype, torch.float32)
                        z = self.state[param]["z"].to(wide)
                        param.copy_(param.to(wide).lerp(z, 1 - beta1 if training else 1 - 1 / beta1))
                group["train_mode"] = training
