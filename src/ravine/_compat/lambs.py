"""LAMB as timm, apex and torch-optimizer save it. The last two keep some options out of their checkpoints."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ravine._optimizer.reference import ADAM_OPTIONS, MOMENTS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict

_DEFAULT_CLAMP = 10.0


class Timm(Reference):
    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        counts = {state["step"] for state in states}
        if not counts:
            return {}
        beta1, beta2 = group["betas"]
        corrections = [math.sqrt(1 - beta2**count) / (1 - beta1**count) for count in counts]
        if group["bias_correction"] and max(corrections) > 1.01 * min(corrections):
            raise ValueError(
                f"it keeps one step count a group, and these parameters have taken {min(counts)} to "
                f"{max(counts)} steps. To accept that, set each one's state['step'] to {max(counts)} first."
            )
        return {"step": torch.tensor(float(max(counts)))}


class Apex(Reference):
    """`adam_w_mode` and `use_nvlamb` (our `always_adapt`) are not saved."""

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        if live["max_grad_norm"] is not None or not live["always_adapt"]:
            return {}  # built as apex's, which always clips, so it says what those were
        if not saved["weight_decay"]:
            warnings.warn(
                f"{self.name} does not save use_nvlamb, which is taken to have been False. If it was True, "
                'build Lamb with variant="nvidia" and always_adapt=True.',
                stacklevel=2,
            )
        return {"always_adapt": False}


def _is_torch_optimizers(group: Group) -> bool:
    """Whether some `clamp_value`, `adam` and `debias` give this group's rule."""
    has_inner_correction = group["bias_correction"] and not group["outer_correction"]
    bounds = group["min_trust_ratio"], group["max_trust_ratio"]
    return not has_inner_correction and bounds in ((0, None), (1, 1))


class TorchOptimizer(Reference):
    """`clamp_value`, `adam` and `debias` are not saved."""

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        assumed: Group = {}
        if not _is_torch_optimizers(live):
            assumed = {"bias_correction": False, "max_weight_norm": _DEFAULT_CLAMP}
            assumed |= {"min_trust_ratio": 0.0, "max_trust_ratio": None}
        clamp = (live | assumed)["max_weight_norm"] or math.inf
        largest = max((float(state.get("weight_norm", 0)) for state in states), default=0)
        if largest > 1.01 * clamp:  # The margin is for norms in bf16.
            raise ValueError(
                f"{self.name} ran with a clamp_value of {largest:.3g} or more, not {clamp:g}. Build Lamb "
                'with variant="cybertronai" and that run\'s clamp_value as max_weight_norm.'
            )
        if assumed:
            warnings.warn(
                f"{self.name} does not save clamp_value, adam or debias, so its defaults are assumed. To "
                'state them, build Lamb with variant="cybertronai".',
                stacklevel=2,
            )
        return assumed

    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        if not _is_torch_optimizers(group):
            raise ValueError("it has no bounds on the trust ratio, and only an outer bias correction.")
        return {}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        """It keeps three numbers for loggers."""
        direction = (
            state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["eps"]) + group["weight_decay"] * param
        )
        size, length = param.norm().clamp(max=group["max_weight_norm"] or math.inf), direction.norm()
        ratio = size / length if size and length else 1
        return state | {"weight_norm": size, "adam_norm": length, "trust_ratio": ratio}


_APEX = f"{ADAM_OPTIONS} bias_correction grad_averaging max_grad_norm"
_UNBOUNDED = {
    "outer_correction": False,
    "max_weight_norm": None,
    "min_trust_ratio": 0,
    "max_trust_ratio": None,
}
REFERENCES = [
    Timm(
        "timm's Lamb",
        rules="Lamb",
        options=f"{_APEX} trust_clip always_adapt",
        optional="caution",
        shared="max_grad_norm",
        implied=_UNBOUNDED | {"adam_w_mode": True},
        inert={"decoupled_decay": False, "corrected_weight_decay": False}
        | {"max_lr_snapshot": None, "foreach": None},
        off="decoupled_decay",
        state=MOMENTS,
        step="group",
        decoupled="adam_w_mode",
        is_shardable=True,
    ),
    Apex(
        "apex's FusedLAMB",
        rules="Lamb",
        options=_APEX,
        shared="max_grad_norm",
        implied=_UNBOUNDED | {"trust_clip": False},
        state=MOMENTS,
        step="group",
        is_exported=False,
    ),
    TorchOptimizer(
        "torch-optimizer's Lamb",
        rules="Lamb",
        options=ADAM_OPTIONS,
        unsaved=f"bias_correction {' '.join(_UNBOUNDED)}",
        implied={"grad_averaging": True, "always_adapt": True, "adam_w_mode": True, "trust_clip": False},
        state=f"{MOMENTS} weight_norm adam_norm",
        marks="trust_ratio",
        decoupled="adam_w_mode",
    ),
]
