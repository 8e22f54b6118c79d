"""torch.optim's own rules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ravine._engine.state import StateDict
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.settings import Group


class TorchAdam(Reference):
    """Older versions do not save `decoupled_weight_decay`. Then the class that loads decides."""

    def matches(self, groups: Sequence[Group]) -> bool:
        return not all(group.get("decoupled_weight_decay") for group in groups)


class TorchAdamW(Reference):
    def matches(self, groups: Sequence[Group]) -> bool:
        return all(group.get("decoupled_weight_decay", True) or not group["weight_decay"] for group in groups)

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        return {"decoupled_weight_decay": True}


class TorchAdagrad(Reference):
    def fresh_state(self, param: Tensor, group: Group) -> StateDict:
        return {"step": torch.tensor(0.0), "sum": torch.full_like(param, group["initial_accumulator_value"])}


class TorchMuon(Reference):
    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        if not group["use_muon"] or any(param.ndim != 2 for param in group["params"]):
            raise ValueError(
                "it takes only matrices, and has no AdamW for the other parameters. For a run that is to "
                "move to torch, give those to a separate ravine.AdamW."
            )
        return {}
