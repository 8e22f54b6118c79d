"""Each peer beside the class that takes over from it, with options away from their defaults."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import bitsandbytes.optim as bnb
import dadaptation
import lion_pytorch
import prodigyopt
import pytest
import schedulefree
import torch
import torch_optimizer
from peers import timm_optim
from table import flat, params_of, train, weights
from transformers.optimization import Adafactor

import ravine

# A coded matrix, one whose last block of 256 is short, a vector, and a stack of matrices.
SHAPES = ((64, 96), (90, 48), (37,), (2, 17, 19))
BEFORE, AFTER = range(6), range(6, 12)


class Case(NamedTuple):
    theirs: Callable
    options: dict
    ours: Callable
    # What ravine's constructor must be told, since no checkpoint holds it.
    unsaved: dict = {}  # noqa: RUF012
    shapes: tuple = SHAPES
    tolerance: float = 1e-4
    flips: float = 0.0

    def groups(self, dtype):
        params = weights(self.shapes, dtype)
        params[-1].data.zero_()  # as LoRA starts; Prodigy then saves a 0-d p0
        return [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:]}]

    def build_theirs(self, groups=None, dtype=torch.float32):
        return ready(self.theirs(groups or self.groups(dtype), **self.options))

    def build_ours(self, like, **options):
        """Over a copy of the weights, and with defaults for all that a checkpoint should bring."""
        return self.ours(copied(like), **self.unsaved, **options)


def ready(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def copied(optimizer):
    return [{"params": copy.deepcopy(group["params"])} for group in optimizer.param_groups]


def go_on(follower, leader):
    """Both take the same steps. Returns their weights, and those that they started from."""
    start = [flat(params_of(leader))]
    return train(ready(follower), AFTER), train(ready(leader), AFTER), start


ADAM = {"lr": 3e-3, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}
LION = {"lr": 3e-3, "betas": (0.8, 0.95), "weight_decay": 0.3}
SGD = {"lr": 1e-2, "momentum": 0.8, "weight_decay": 0.3}
ADAGRAD = {"lr": 2e-2, "eps": 1e-3, "weight_decay": 0.3}
ADEMAMIX = ADAM | {"betas": (0.8, 0.95, 0.97), "alpha": 3.0, "t_alpha": 9, "t_beta3": 8}
ESTIMATOR = ADAM | {"lr": 0.8, "d0": 1e-3, "eps": 1e-5, "growth_rate": 1.5, "use_bias_correction": True}
ADAFACTOR = {"eps": (1e-6, 1e-2), "clip_threshold": 0.8, "decay_rate": -0.6, "weight_decay": 0.3}
TIMM = ADAM | {"grad_averaging": False, "max_grad_norm": 2.0, "trust_clip": True, "caution": True}
MUON = {"lr": 1e-2, "momentum": 0.8, "weight_decay": 0.3, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
SIGNS = {"flips": 1e-3}

# The references: these go both ways.
REFERENCES = {
    "Adam": Case(torch.optim.Adam, ADAM | {"amsgrad": True, "maximize": True}, ravine.Adam),
    "Adam-decoupled": Case(torch.optim.Adam, ADAM | {"decoupled_weight_decay": True}, ravine.Adam),
    "AdamW": Case(torch.optim.AdamW, ADAM, ravine.AdamW),
    "SGD": Case(torch.optim.SGD, SGD | {"dampening": 0.4}, ravine.SGD),
    "SGD-nesterov": Case(torch.optim.SGD, SGD | {"nesterov": True, "maximize": True}, ravine.SGD),
    "SGD-plain": Case(torch.optim.SGD, SGD | {"momentum": 0}, ravine.SGD),
    "Adagrad": Case(
        torch.optim.Adagrad, ADAGRAD | {"lr_decay": 0.1, "initial_accumulator_value": 0.1}, ravine.Adagrad
    ),
    # torch orthogonalises in bf16.
    "Muon": Case(torch.optim.Muon, MUON, ravine.Muon, shapes=((64, 96), (24, 16)), tolerance=0.03),
    "Lion": Case(lion_pytorch.Lion, LION, ravine.Lion, **SIGNS),
    "Lion-decoupled": Case(
        lion_pytorch.Lion,
        LION | {"weight_decay": 9e-4, "decoupled_weight_decay": True},
        ravine.Lion,
        {"lr": 3e-3, "decoupled_weight_decay": True},
        **SIGNS,
    ),
    "timm": Case(timm_optim("lamb").Lamb, TIMM, ravine.Lamb, **SIGNS),
    "torch-optimizer": Case(
        torch_optimizer.Lamb,
        ADAM | {"clamp_value": 7, "debias": True},
        ravine.Lamb,
        {"variant": "cybertronai", "max_weight_norm": 7, "bias_correction": True, "outer_correction": True},
    ),
    "Prodigy": Case(prodigyopt.Prodigy, ESTIMATOR | {"d_coef": 1.5, "beta3": 0.9}, ravine.Prodigy),
    "Prodigy-sliced": Case(
        prodigyopt.Prodigy,
        ESTIMATOR | {"slice_p": 11, "betas": (0, 0.95), "decouple": False, "safeguard_warmup": True},
        ravine.Prodigy,
    ),
    "DAdaptAdam": Case(dadaptation.DAdaptAdam, ESTIMATOR | {"decouple": True}, ravine.DAdaptAdam),
    "DAdaptLion": Case(dadaptation.DAdaptLion, LION | {"lr": 0.8, "d0": 1e-4}, ravine.DAdaptLion, **SIGNS),
    "Adafactor-relative": Case(Adafactor, ADAFACTOR, ravine.Adafactor),
    "Adafactor-fixed": Case(
        Adafactor,
        ADAFACTOR | {"lr": 3e-3, "beta1": 0.8, "relative_step": False, "scale_parameter": False},
        ravine.Adafactor,
    ),
    "schedulefree": Case(
        schedulefree.AdamWScheduleFree,
        ADAM | {"warmup_steps": 8, "r": 0.5, "weight_lr_power": 1.5},
        ravine.ScheduleFreeAdamW,
    ),
    "AdEMAMix": Case(bnb.AdEMAMix, ADEMAMIX, ravine.AdEMAMix),
}
# In 8 bits, bitsandbytes rounds its state again on each step, and we do not.
CODED = {"tolerance": 0.03}
CASES = REFERENCES | {
    "AdamW-into-Adam": Case(torch.optim.AdamW, ADAM | {"fused": True}, ravine.Adam),
    "bnb-Adam": Case(bnb.Adam32bit, ADAM, ravine.Adam),
    "bnb-AdamW8bit": Case(bnb.AdamW8bit, ADAM, ravine.AdamW, **CODED),
    "bnb-Lion": Case(bnb.Lion32bit, LION, ravine.Lion, **SIGNS),
    "bnb-Lion8bit": Case(bnb.Lion8bit, LION, ravine.Lion, flips=0.03),
    "bnb-SGD": Case(bnb.SGD32bit, SGD | {"dampening": 0.1}, ravine.SGD),
    "bnb-SGD8bit": Case(bnb.SGD8bit, SGD, ravine.SGD, **CODED),
    "bnb-Adagrad": Case(bnb.Adagrad32bit, ADAGRAD, ravine.Adagrad),
    "bnb-Adagrad8bit": Case(bnb.Adagrad8bit, ADAGRAD, ravine.Adagrad, **CODED),
    "bnb-AdEMAMix8bit": Case(bnb.AdEMAMix8bit, ADEMAMIX, ravine.AdEMAMix, **CODED),
}


def each(cases, *names):
    chosen = {name: cases[name] for name in names or cases}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def mid_run(case, dtype=torch.float32):
    theirs = case.build_theirs(dtype=dtype)
    train(theirs, BEFORE)
    return theirs
