"""transformers' Adafactor."""

import math
from collections.abc import Sequence

from torch import Tensor

from ravine._optimizer.reference import MOMENTS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict

_PEAK_RELATIVE_STEP = 1e-2


class TransformersAdafactor(Reference):
    """With `relative_step` it ignores lr, which holds None or what a scheduler wrote there for loggers."""

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        changes: Group = {}
        if isinstance(saved["eps"], float):  # ai-toolkit's copy takes one number too
            changes["eps"] = saved["eps"], live["eps"][1]
        if saved["relative_step"]:
            changes |= dict.fromkeys(saved.keys() & {"lr", "initial_lr"}, _PEAK_RELATIVE_STEP)
        return changes

    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        if not group["relative_step"]:
            return {}
        if not math.isclose(group["lr"], _PEAK_RELATIVE_STEP):
            raise ValueError(
                f"its relative step always peaks at {_PEAK_RELATIVE_STEP}, and lr is {group['lr']:g}. "
                f"To accept that, set each group's lr to {_PEAK_RELATIVE_STEP} first."
            )
        return {"lr": None}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        return state | {"RMS": param.float().square().mean().sqrt()}


REFERENCES = [
    TransformersAdafactor(
        "transformers' Adafactor",
        rules="Adafactor",
        options="lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step "
        "warmup_init",
        state=f"{MOMENTS} exp_avg_sq_row exp_avg_sq_col RMS",
        is_wide=True,
    ),
]
