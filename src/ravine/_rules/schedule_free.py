"""Schedule-free AdamW."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ravine import rules
from ravine._rules.shared import EPS
from ravine.rules import Expr, Step, at_least, at_most, option, running, sqrt, where

BETAS_HELP = "The average's share of the weights; the second moment's decay rate."


class Averaging(rules.Optimizer):
    """The weights lie between the state `z` and an average of it, at the share `betas[0]`."""

    def train(self) -> None:
        """Switches the weights back to the point at which gradients are taken. Call it after `eval()`."""
        self._set_mode(True)

    def eval(self) -> None:
        """Switches the weights to their average. Call it before you evaluate or save the model."""
        self._set_mode(False)

    @torch.no_grad()
    def _set_mode(self, training: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] != training:
                for param in group["params"]:
                    if self.state.get(param, {}).get("step"):
                        _move(param, self.state[param], float(group["betas"][0]), training)
                group["train_mode"] = training


def _move(param: Tensor, state: dict[str, Any], beta1: float, training: bool) -> None:
    """16-bit weights would come back from the average rounded, so until then the state keeps the
    difference."""
    wide = torch.promote_types(param.dtype, torch.float32)
    z = state["z"].to(param.device, wide)

    def for_training(weights: Tensor) -> Tensor:
        return weights.to(wide).lerp(z, 1 - beta1).to(param.dtype)

    if training:
        param.copy_(for_training(param) + state.pop("eval_residual", 0))
        return
    average = param.to(wide).lerp(z, 1 - 1 / beta1).to(param.dtype)
    if param.dtype.itemsize == 2:
        state["eval_residual"] = param - for_training(average)
    param.copy_(average)


def check_training(groups: Iterable[dict[str, Any]]) -> None:
    if any(not group["train_mode"] and group["lr"] > 0 for group in groups):
        remedy = "Call optimizer.train() before a step."
        raise RuntimeError(f"The weights hold their average, for evaluation. {remedy}")


def towards_average(x: Step, direction: Expr, size: Expr, beta1: Expr, share: Expr) -> Expr:
    """Steps z, gives it this share of the average, and returns the whole change of the weights."""
    direction, z, x.lr = rules.decoupled_decay(x, direction), x.state("z", "weights"), 1
    x.store("z", z - size * direction)
    return share * (x.weight - z) + size * (1 - beta1 * (1 - share)) * direction


def _schedule_free(
    x: Step,
    update: Expr,
    weight_sum: Expr,
    betas: tuple[Expr, Expr] = option((0.9, 0.999), BETAS_HELP, "(0, 1)"),
    eps: Expr = EPS,
) -> Expr:
    v = x.average("exp_avg_sq", update * update, betas[1], "squares")
    root = sqrt(1 - betas[1] ** x.next.k)
    share = where(x.next.weight_sum > 0, 1 - weight_sum / x.next.weight_sum, 0)
    return towards_average(x, update * root / (sqrt(v) + eps * root), x.next.scheduled_lr, betas[0], share)


def _advance(
    total: Callable[..., Expr],
    lr: Expr,
    warmup_steps: Expr = option(0, "The steps over which the lr warms up.", "[0, inf)", kind=int),
    r: Expr = option(0.0, "Weights step t by t**r in the average."),
    weight_lr_power: Expr = option(
        2.0, "Also weights each step by this power of the largest lr so far.", "[0, inf)"
    ),
    k: Expr = running(0),
    train_mode: bool = running(True),
    weight_sum: Expr = running(0.0, is_signed=False),
    lr_max: Expr = running(0.0),
    scheduled_lr: Expr = running(0.0),
) -> dict[str, Expr]:
    lr = lr * at_most((k + 1) / at_least(warmup_steps, 1), 1)
    lr_max = at_least(lr, lr_max)
    weight = where(lr > 0, (k + 1) ** r * lr_max**weight_lr_power, 0)
    return {"k": k + 1, "scheduled_lr": lr, "lr_max": lr_max, "weight_sum": weight_sum + weight}


class ScheduleFreeAdamW(
    Averaging,
    transforms=[_schedule_free],
    advance=_advance,
    names="schedule_free_adamw",
    kind="adam",
    signature="lr betas eps weight_decay warmup_steps r weight_lr_power foreach",
    before_step=check_training,
    lr=0.0025,
):
    """AdamW that averages its weights instead of following a schedule (Defazio et al., arXiv 2405.15682).

        u = g / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        c = this step's share of the average
        p <- (1 - c) * p + c * z + lr * (beta1 * (1 - c) - 1) * u
        z <- z - lr * u

    The arguments are those of the schedulefree package. Use `warmup_steps` in place of a scheduler. Call
    `eval()` before you evaluate or save the model, and `train()` before the next step. A new optimizer is
    in training mode.

    State: 8 bytes per parameter in fp32. `z` is at least as precise as the weights.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.ScheduleFreeAdamW([weight], lr=0.1)
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> optimizer.eval()  # before validating or saving the model
        >>> weight.detach()
        tensor([ 0.8061, -1.8029])
    """

    def effective_lr(self) -> list[float]:
        return [
            float(group["lr"]) * min(1.0, float(group["k"] + 1) / max(int(group["warmup_steps"]), 1))
            for group in self.param_groups
        ]
