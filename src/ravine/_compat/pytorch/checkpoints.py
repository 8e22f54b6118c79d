"""torch.optim's own rules."""

from collections.abc import Sequence
from dataclasses import replace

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


_TORCH = {"foreach": None, "differentiable": False, "fused": None}
_TORCH_ADAM = TorchAdam(
    "torch's Adam",
    "torch.optim.Adam",
    rules="Adam",
    options=f"{ADAM_OPTIONS} amsgrad",
    optional="maximize decoupled_weight_decay",
    inert=_TORCH | {"capturable": False},
    off="differentiable",
    state=f"{MOMENTS} max_exp_avg_sq",
    step="tensor",
    decoupled="decoupled_weight_decay",
    is_scheduled=None,
    is_shardable=True,
)
REFERENCES = [
    _TORCH_ADAM,
    TorchAdamW(**vars(replace(_TORCH_ADAM, name="torch's AdamW", rules="AdamW Adam"))),
    Reference(
        "torch's SGD",
        "torch.optim.SGD",
        rules="SGD",
        options="lr momentum dampening weight_decay nesterov",
        optional="maximize",
        inert=_TORCH,
        off="differentiable",
        state="momentum_buffer",
        step=None,
        decoupled=False,
        is_scheduled=None,
        is_shardable=True,
    ),
    TorchAdagrad(
        "torch's Adagrad",
        "torch.optim.Adagrad",
        rules="Adagrad",
        options="lr lr_decay eps weight_decay initial_accumulator_value",
        optional="maximize",
        inert=_TORCH,
        off="differentiable",
        state="sum",
        step="tensor",
        decoupled=False,
        is_shardable=True,
    ),
    TorchMuon(
        "torch's Muon",
        "torch.optim.Muon",
        rules="Muon",
        options="lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        unsaved="adamw_lr adamw_betas adamw_eps",
        implied={"use_muon": True},
        state="momentum_buffer",
        step=None,
        is_shardable=True,
    ),
    Reference("torch's Adafactor (not transformers' rule)", options="beta2_decay d eps maximize"),
]
