"""What an optimizer's settings mean, whichever library it comes from."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ravine._advice.kinds import decays_by_schedule, kind_of

Group = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """The settings at the peak of the schedule, from the group with the largest lr unless one is named.

    Attributes:
        lr: None for Adafactor's relative step.
        momentum: The share of the momentum buffer that outlives a step.
        square_decay: The same for the average of squared gradients.
        step_size: The `d` that Prodigy and D-Adaptation estimate.
        shrink_rates: For each group, the share of a weight that decay removes in a step; 0 if unknown.
        protected: For each group, whether small updates to 16-bit weights are known to be kept.
    """

    group: Group
    lr: float | None
    is_lion: bool
    is_lamb: bool
    momentum: float
    square_decay: float
    step_size: float | None
    clip: float | None
    peak_lrs: tuple[float, ...]
    weight_decays: tuple[float, ...]
    decays_by_schedule: tuple[bool, ...]
    shrink_rates: tuple[float, ...]
    protected: tuple[bool, ...]


def read_settings(optimizer: Optimizer, peak_lrs: list[float]) -> Settings:
    """`peak_lrs` has the largest lr seen in each group."""
    groups = optimizer.param_groups
    peak_lrs = peak_lrs + [float(group.get("lr") or 0) for group in groups[len(peak_lrs) :]]
    lead = max(range(len(groups)), key=lambda index: (bool(groups[index]["params"]), peak_lrs[index]))
    group = groups[lead]
    kind = kind_of(type(optimizer))
    is_lion = kind in ("lion", "dadapt_lion")
    betas = group.get("betas") or (group.get("beta1") or group.get("momentum"), group.get("beta2"))
    first, second = (float(beta or 0) for beta in (*betas, 0)[:2])
    compensated = any(
        isinstance(state, dict) and state.get("kahan_comp") is not None for state in optimizer.state.values()
    )
    return Settings(
        group={key: value for key, value in group.items() if key != "params"},
        lr=None if group.get("lr") is None else peak_lrs[lead],
        is_lion=is_lion,
        is_lamb=kind == "lamb",
        momentum=second if is_lion else first,
        square_decay=0.0 if is_lion else second,
        step_size=float(group["d"]) if "k" in group and "d" in group else None,
        clip=group.get("max_grad_norm") or None,
        peak_lrs=tuple(peak_lrs),
        weight_decays=tuple(float(each.get("weight_decay") or 0) for each in groups),
        decays_by_schedule=tuple(decays_by_schedule(optimizer, each) for each in groups),
        shrink_rates=tuple(_shrink_rate(optimizer, *pair) for pair in zip(groups, peak_lrs, strict=True)),
        protected=tuple(
            compensated or each.get("weight_rounding", "nearest") != "nearest" for each in groups
        ),
    )


def _shrink_rate(optimizer: Optimizer, group: Group, lr: float) -> float:
    decay, kind = float(group.get("weight_decay") or 0), kind_of(type(optimizer))
    if decays_by_schedule(optimizer, group):
        return decay
    if kind == "lamb" or group.get("scale_parameter") or group.get("lr") is None:
        return 0.0  # scaled by a ratio that is not among the settings
    if kind == "sgd":
        return lr * decay / max(1 - float(group.get("momentum") or 0), 1e-3)
    if kind in ("adagrad", "rmsprop") or not group.get("decoupled_weight_decay", group.get("decouple", True)):
        return 0.0  # L2 decay, which is divided by the size of the gradient
    return lr * decay * (float(group["d"]) if "k" in group and "d" in group else 1.0)
