"""The table that enrols every rule, format and back end in the tests, and what they all need."""

import io
import itertools
from typing import NamedTuple

import torch

from ravine import _rules as rules


class Rule(NamedTuple):
    cls: type
    options: dict  # away from the defaults
    takes_sums: bool = False  # so the order of addition shows in the last bits
    signs: bool = False  # so a last bit can flip a whole step

    @property
    def uses_torch_code(self):
        """On whole matrices, where a last bit of the input grows."""
        return self.cls._rule.route is not None

    def build(self, params, **overrides):
        return self.cls(params, **{**self.options, **overrides})


_MOMENTS = {"betas": (0.8, 0.95), "eps": 1e-7, "weight_decay": 0.05}
_LION = {"lr": 3e-3, "betas": (0.8, 0.95), "weight_decay": 0.05}
_OUTLIERS = _LION | {"weight_decay": 1e-4, "outlier_threshold": 3}
_ADAFACTOR = {"lr": 3e-3, "eps": (1e-20, 1e-2), "clip_threshold": 0.8, "decay_rate": -0.7, "beta1": 0.8}
RULES = {
    "Lion": Rule(rules.Lion, _LION, signs=True),
    "Adam": Rule(rules.Adam, _MOMENTS | {"lr": 3e-3, "amsgrad": True}),
    "AdamW": Rule(rules.AdamW, _MOMENTS | {"lr": 3e-3}),
    "Lamb": Rule(rules.Lamb, _MOMENTS | {"lr": 1e-2, "max_trust_ratio": 5.0}, takes_sums=True),
    "SGD": Rule(rules.SGD, {"lr": 3e-3, "momentum": 0.8, "dampening": 0.1, "weight_decay": 0.05}),
    "Adagrad": Rule(
        rules.Adagrad,
        {"lr": 2e-2, "lr_decay": 0.01, "weight_decay": 0.05, "initial_accumulator_value": 0.1, "eps": 1e-7},
    ),
    "Adafactor": Rule(
        rules.Adafactor, _ADAFACTOR | {"weight_decay": 0.05, "relative_step": False}, takes_sums=True
    ),
    "Prodigy": Rule(rules.Prodigy, _MOMENTS | {"lr": 0.8, "d0": 1e-3, "d_coef": 1.5}, takes_sums=True),
    "DAdaptAdam": Rule(
        rules.DAdaptAdam, _MOMENTS | {"lr": 0.8, "d0": 1e-3, "decouple": True}, takes_sums=True
    ),
    "DAdaptLion": Rule(rules.DAdaptLion, _LION | {"lr": 0.8, "d0": 1e-3}, takes_sums=True, signs=True),
    "ClipLion": Rule(rules.ClipLion, _OUTLIERS, takes_sums=True, signs=True),
    "AdaLRLion": Rule(rules.AdaLRLion, _OUTLIERS | {"timeout": 20}, takes_sums=True, signs=True),
    "Muon": Rule(rules.Muon, {"lr": 1e-2, "momentum": 0.8, "weight_decay": 0.05, "ns_steps": 4}),
    "ScheduleFreeAdamW": Rule(rules.ScheduleFreeAdamW, _MOMENTS | {"lr": 1e-2, "warmup_steps": 3, "r": 0.5}),
    "AdEMAMix": Rule(
        rules.AdEMAMix,
        _MOMENTS | {"lr": 3e-3, "betas": (0.8, 0.95, 0.99), "alpha": 3.0, "t_alpha": 6, "t_beta3": 8},
    ),
    "NorMuon": Rule(
        rules.NorMuon,
        {"lr": 1e-2, "momentum": 0.8, "beta2": 0.7, "weight_decay": 0.05, "polar_express": True},
        takes_sums=True,
    ),
    # With a small eps, rounding errors in the null space of the first factors would steer whole steps.
    "SOAP": Rule(
        rules.SOAP,
        _MOMENTS
        | {"lr": 1e-2, "eps": 3e-2, "shampoo_beta": 0.8, "precondition_frequency": 3, "max_precond_dim": 64},
    ),
    "GaLore": Rule(rules.GaLore, _MOMENTS | {"lr": 3e-3, "rank": 48, "update_proj_gap": 100, "scale": 0.8}),
    "APOLLO": Rule(rules.APOLLO, _MOMENTS | {"lr": 3e-3, "rank": 48, "update_proj_gap": 4, "scale": 2.0}),
    "RMSprop": Rule(
        rules.RMSprop, {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7, "weight_decay": 0.05, "momentum": 0.5}
    ),
    "SparseAdam": Rule(rules.SparseAdam, _MOMENTS | {"lr": 3e-3}),
    "RAdam": Rule(rules.RAdam, _MOMENTS | {"lr": 1e-2, "decoupled_weight_decay": True}),
    "NAdam": Rule(rules.NAdam, _MOMENTS | {"lr": 3e-3, "momentum_decay": 0.1}, takes_sums=True),
    "Adamax": Rule(rules.Adamax, _MOMENTS | {"lr": 3e-3}),
    "Adadelta": Rule(rules.Adadelta, {"lr": 0.8, "rho": 0.8, "eps": 1e-5, "weight_decay": 0.05}),
    "StableAdamW": Rule(rules.StableAdamW, _MOMENTS | {"lr": 3e-3}, takes_sums=True),
    "Adan": Rule(rules.Adan, _MOMENTS | {"lr": 3e-3, "betas": (0.8, 0.7, 0.95)}),
    "CAME": Rule(
        rules.CAME,
        {
            "lr": 1e-3,
            "eps": (1e-20, 1e-10),
            "clip_threshold": 0.8,
            "betas": (0.8, 0.9, 0.95),
            "weight_decay": 0.05,
        },
        takes_sums=True,
    ),
    "ProdigyPlusScheduleFree": Rule(
        rules.ProdigyPlusScheduleFree,
        _MOMENTS | {"lr": 0.8, "d0": 1e-3, "d_coef": 1.5, "beta3": 0.9},
        takes_sums=True,
    ),
}
# Their torch code keeps state and counts steps on the host; NorMuon's only for a stack of matrices.
NOT_CAPTURABLE = ("NorMuon", "SOAP", "GaLore", "APOLLO")
FORMATS = ("auto", "fp32", "bf16", "8bit", "4bit")
BACKENDS = ("llvm", "eager")
# Every state format, weight dtype and weight rounding at least once: (dtype, options).
STORAGES = {
    "fp32": (torch.float32, {}),
    "fp32-bf16": (torch.float32, {"state_format": "bf16"}),
    "bf16-fp32": (torch.bfloat16, {"state_format": "fp32", "weight_rounding": "nearest"}),
    "bf16-8bit": (torch.bfloat16, {"state_format": "8bit"}),
    "bf16-4bit": (torch.bfloat16, {"state_format": "4bit", "weight_rounding": "compensated"}),
    "fp16": (torch.float16, {}),
}
# Blocks of 32 and of 16, a vector with a tail, a stack of matrices, and a scalar.
SHAPES = ((64, 96), (96, 48), (37,), (2, 17, 19), ())


def weights(shapes=SHAPES, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter((0.1 * torch.randn(s, generator=generator)).to(dtype)) for s in shapes]


def on(device, shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(weight.detach().to(device)) for weight in weights(shapes, dtype)]


def gradient(shape, step, index=0):
    """A fixed direction plus noise, so that the rules that estimate a distance have one to find."""
    drift, noise = (
        torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        for seed in (1 + index, 1000 * (step + 1) + index)
    )
    return 0.1 * (drift + noise)


def params_of(optimizer):
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def train(optimizer, steps):
    """Takes these steps (a count or a range) on gradients that depend only on step and position."""
    params = params_of(optimizer)
    for step in range(steps) if isinstance(steps, int) else steps:
        for index, param in enumerate(params):
            param.grad = gradient(param.shape, step, index).to(param.device, param.dtype)
        optimizer.step()
    return params


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def assert_equal(actual, expected):
    torch.testing.assert_close(flat(actual), flat(expected), rtol=0, atol=0)


def assert_follows(actual, expected, start, tolerance, flips=0.0):
    """The error is a small share of the distance moved, a share `flips` of the weights aside."""
    error, moved = (flat(actual) - flat(expected)).abs(), flat(expected) - flat(start)
    assert moved.norm() > 0
    kept = error.sort().values[: len(error) - int(flips * len(error))]
    assert kept.norm() <= tolerance * moved.norm(), f"off by {kept.norm() / moved.norm():.2g} of the way"


def through_a_file(state_dict):
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)
