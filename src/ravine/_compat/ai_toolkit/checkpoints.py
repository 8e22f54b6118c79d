"""ai-toolkit's own 8-bit Adam: each moment is int8 with one scale for the whole tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ravine._optimizer.reference import ADAM_OPTIONS, MOMENTS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict


def _decoded(value: Any) -> Any:
    if isinstance(value, Mapping) and value.get("_type") == "Auto8bitTensor":
        return value["state"]["quantized"].float() * value["state"]["scale"]
    return value


class Adam8bit(Reference):
    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        return {"decoupled_weight_decay": saved["decouple"]}

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        return {name: _decoded(value) for name, value in saved.items()}


REFERENCES = [
    Adam8bit(
        "ai-toolkit's Adam8bit",
        rules="Adam AdamW",
        options=f"{ADAM_OPTIONS} decouple",
        implied={"amsgrad": False, "maximize": False},
        state=MOMENTS,
        decoupled="decoupled_weight_decay",
        is_exported=False,
    ),
]
