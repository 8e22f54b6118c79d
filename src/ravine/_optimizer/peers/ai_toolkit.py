"""ai-toolkit's own 8-bit Adam: each moment is int8 with one scale for the whole tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ravine._engine.state import StateDict
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.settings import Group


def _decoded(value: Any) -> Any:
    if isinstance(value, Mapping) and value.get("_type") == "Auto8bitTensor":
        return value["state"]["quantized"].float() * value["state"]["scale"]
    return value


class Adam8bit(Reference):
    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        return {"decoupled_weight_decay": saved["decouple"]}

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        return {name: _decoded(value) for name, value in saved.items()}
