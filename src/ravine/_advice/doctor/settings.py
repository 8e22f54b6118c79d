"""What an optimizer's settings mean, whichever library it comes from."""

from typing import Any

from torch.optim import Optimizer

from ravine._advice.kinds import decays_by_schedule, kind_of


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

    def __init__(self, optimizer: Optimizer, peak_lrs: list[float]) -> None:
        """`peak_lrs` has the largest lr seen in each group."""
        groups, kind = optimizer.param_groups, kind_of(type(optimizer))
        self.peak_lrs = lrs = peak_lrs + [float(group.get("lr") or 0) for group in groups[len(peak_lrs) :]]
        lead = max(range(len(groups)), key=lambda index: (bool(groups[index]["params"]), lrs[index]))
        self.group = group = groups[lead]
        self.lr = None if group.get("lr") is None else lrs[lead]
        self.is_lion, self.is_lamb = kind in ("lion", "dadapt_lion"), kind == "lamb"
        betas = group.get("betas") or (group.get("beta1") or group.get("momentum"), group.get("beta2"))
        first, second = (float(beta or 0) for beta in (*betas, 0)[:2])
        self.momentum, self.square_decay = (second, 0.0) if self.is_lion else (first, second)
        self.step_size = float(group["d"]) if "k" in group and "d" in group else None
        self.clip = group.get("max_grad_norm")
        self.weight_decays = [float(group.get("weight_decay") or 0) for group in groups]
        self.decays_by_schedule = [decays_by_schedule(optimizer, group) for group in groups]
        self.shrink_rates = [_shrink_rate(optimizer, *pair) for pair in zip(groups, lrs, strict=True)]
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        kahan = any(state.get("kahan_comp") is not None for state in states)
        self.protected = [kahan or group.get("weight_rounding", "nearest") != "nearest" for group in groups]


def _shrink_rate(optimizer: Optimizer, group: dict[str, Any], lr: float) -> float:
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
