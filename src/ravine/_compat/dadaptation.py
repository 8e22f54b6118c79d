"""prodigyopt and dadaptation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ravine._optimizer.reference import ADAM_OPTIONS, LION_OPTIONS, MOMENTS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict


class Estimator(Reference):
    """These step every group with the largest lr, so lr 0 does not freeze a group as it does here."""

    def _moves_at_lr_0(self, group: Group, states: Sequence[StateDict]) -> bool:
        decays = group["decouple"] and group["weight_decay"]
        return decays or any("exp_avg" not in state or state["exp_avg"].any() for state in states)

    def divergence(self, groups: Sequence[Group], states: Sequence[Sequence[StateDict]]) -> str:
        rates = {float(group["lr"]) for group in groups} - {0}
        if len(rates) > 1:
            return f"it takes one lr for all groups, not {sorted(rates)}. Give them the same lr."
        for index, (group, its_states) in enumerate(zip(groups, states, strict=True)):
            if rates and group["params"] and not group["lr"] and self._moves_at_lr_0(group, its_states):
                return (
                    f"it goes on moving group {index}, whose lr is 0, and ravine freezes that group. "
                    "To train the group, give it the others' lr."
                )
        return ""


class OriginalDAdaptLion(Estimator):
    def _moves_at_lr_0(self, group: Group, states: Sequence[StateDict]) -> bool:
        return True


class OriginalProdigy(Estimator):
    """`s` and `p0` are flat and hold every `slice_p`-th element; `p0` is one zero if the weights were 0."""

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        stride, result = group["slice_p"], dict(saved)
        for name in saved.keys() & {"s", "p0"}:
            sample, needed = saved[name], math.ceil(param.numel() / stride)
            if not isinstance(sample, Tensor) or (sample.ndim and sample.numel() != needed):
                raise ValueError(
                    f"The state {name!r} is not a tensor of the {needed} values that a parameter of shape "
                    f"{tuple(param.shape)} has with slice_p={stride}. Use this model's checkpoint."
                )
            result[name] = sample.new_zeros(param.shape)  # The rule never reads the other elements.
            result[name].view(-1)[::stride] = sample.flatten()
        return result

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        s, p0 = (
            state[name].flatten()[:: group["slice_p"]].clone(memory_format=torch.contiguous_format)
            for name in ("s", "p0")
        )
        return state | {"s": s, "p0": p0 if p0.any() else p0.new_zeros(())}


REFERENCES = [
    OriginalProdigy(
        "prodigyopt's Prodigy",
        rules="Prodigy",
        options=f"{ADAM_OPTIONS} beta3 d d0 d_max d_numerator d_coef k growth_rate decouple safeguard_warmup",
        optional="use_bias_correction slice_p d_denom d_hat",
        shared="betas beta3 d d_max d_numerator d_coef k growth_rate use_bias_correction decouple",
        implied={"slice_p": 1},
        inert={"fsdp_in_use": False},
        state=f"{MOMENTS} s p0",
        decoupled="decouple",
    ),
    Estimator(
        "dadaptation's DAdaptAdam",
        rules="DAdaptAdam",
        options=f"{ADAM_OPTIONS} d k numerator_weighted log_every growth_rate decouple",
        optional="layer_scale use_bias_correction",
        unsaved="d0",
        shared="betas d k numerator_weighted log_every growth_rate use_bias_correction decouple",
        inert={"fsdp_in_use": False},
        state=f"{MOMENTS} s",
        decoupled="decouple",
    ),
    OriginalDAdaptLion(
        "dadaptation's DAdaptLion",
        rules="DAdaptLion",
        options=f"{LION_OPTIONS} d k numerator_weighted log_every",
        unsaved="d0",
        shared="betas d k numerator_weighted log_every",
        inert={"fsdp_in_use": False},
        state="exp_avg s",
        step=None,
    ),
]
