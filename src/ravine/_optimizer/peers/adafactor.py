"""transformers' Adafactor."""

import math
from collections.abc import Sequence

from torch import Tensor

from ravine._engine.state import StateDict
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.settings import Group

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

    def write_state(self, own: StateDict, param: Tensor, group: Group) -> StateDict:
        return own | {"RMS": param.float().square().mean().sqrt()}
