"""torch.optim's own rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ravine._optimizer.reference import ADAM_OPTIONS, MOMENTS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict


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


def _torchs(cls: type[Reference], name: str, **fields: Any) -> Reference:
    return cls(f"torch's {name}", f"torch.optim.{name}", **{"rules": name, "is_shardable": True, **fields})


_FLAGS = {"foreach": None, "differentiable": False, "fused": None}
_USUAL: Group = {"optional": "maximize", "inert": _FLAGS, "off": "differentiable", "decoupled": False}
_ADAM = _USUAL | {
    "options": f"{ADAM_OPTIONS} amsgrad",
    "optional": "maximize decoupled_weight_decay",
    "inert": _FLAGS | {"capturable": False},
    "state": f"{MOMENTS} max_exp_avg_sq",
    "step": "tensor",
    "decoupled": "decoupled_weight_decay",
    "is_scheduled": None,
}
_SGD = "lr momentum dampening weight_decay nesterov"
_ADAGRAD = "lr lr_decay eps weight_decay initial_accumulator_value"
REFERENCES = [
    _torchs(TorchAdam, "Adam", **_ADAM),
    _torchs(TorchAdamW, "AdamW", rules="AdamW Adam", **_ADAM),
    _torchs(Reference, "SGD", options=_SGD, state="momentum_buffer", step=None, is_scheduled=None, **_USUAL),
    _torchs(TorchAdagrad, "Adagrad", options=_ADAGRAD, state="sum", step="tensor", **_USUAL),
    _torchs(
        TorchMuon,
        "Muon",
        options="lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        unsaved="adamw_lr adamw_betas adamw_eps",
        implied={"use_muon": True},
        state="momentum_buffer",
        step=None,
    ),
    Reference("torch's Adafactor (not transformers' rule)", options="beta2_decay d eps maximize"),
]
