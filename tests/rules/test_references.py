"""The rules that declare a reference, through `ravine.testing.check`. An entry in the table enrols one."""

import importlib

import pytest
import torch
from peers import timm_optim
from table import RULES, assert_follows, params_of, train, weights

import ravine

SETUPS = {
    "StableAdamW": {"triton": False},
    # The package factors only wide matrices rightly, and keeps two states in bf16.
    "ProdigyPlusScheduleFree": {"shapes": ((64, 96), (40, 128), (37,)), "tolerance": 0.02},
}
# torch's SparseAdam needs sparse gradients, and has tests of its own.
REFERENCES = {
    name: rule.cls._rule.reference
    for name, rule in RULES.items()
    if rule.cls._rule.reference and name != "SparseAdam"
}
VARIANTS = [
    *((name, {}) for name in REFERENCES),
    *((name, {"maximize": True}) for name in ("RAdam", "NAdam", "Adamax", "Adadelta")),
    ("RMSprop", {"centered": True, "maximize": True, "momentum": 0}),
    ("RAdam", {"decoupled_weight_decay": False}),
    ("NAdam", {"decoupled_weight_decay": True}),
    ("StableAdamW", {"decouple_lr": True, "max_lr": 1e-2, "weight_decay": 1e-2}),
    ("Adan", {"no_prox": True, "caution": True, "weight_decay": 2.0}),
    ("Adan", {"weight_decay": 20.0}),
    ("ProdigyPlusScheduleFree", {"eps": None, "factored": False, "d_limiter": False, "beta3": None}),
    ("ProdigyPlusScheduleFree", {"use_bias_correction": True, "use_stableadamw": False, "betas": (0.8, 0.9)}),
    (
        "ProdigyPlusScheduleFree",
        {"weight_decay_by_lr": False, "weight_decay": 1e-3, "schedulefree_c": 8, "prodigy_steps": 5},
    ),
]


def reference_of(cls):
    module, _, name = cls._rule.reference.path.rpartition(".")
    return getattr(
        timm_optim(name.lower()) if module == "timm.optim" else importlib.import_module(module), name
    )


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_follows_its_reference_and_continues_its_checkpoints(name, options):
    cls = RULES[name].cls
    ravine.testing.check(cls, reference_of(cls), **SETUPS.get(name, {}), **RULES[name].options | options)


@pytest.mark.parametrize("name", [name for name, each in REFERENCES.items() if each.is_exported])
def test_the_reference_continues_an_export(name):
    rule = RULES[name]
    ours = rule.build(weights())
    start = [param.clone() for param in train(ours, 6)]
    theirs = reference_of(rule.cls)([torch.nn.Parameter(each.detach().clone()) for each in start], lr=0.5)
    theirs.load_state_dict(ours.export_state_dict())
    assert_follows(train(theirs, range(6, 12)), train(ours, range(6, 12)), start, 1e-4)


@pytest.mark.parametrize("split", [True, False])
def test_prodigy_plus_has_a_step_size_for_each_group(split):
    def run(cls):
        params = weights(((64, 96), (40, 128)))
        optimizer = cls(
            [{"params": params[:1], "lr": 0.2}, {"params": params[1:]}],
            d0=1e-3,
            split_groups=split,
            d_limiter=False,
        )
        train(optimizer, 20)
        return [group["d"] for group in optimizer.param_groups]

    cls = ravine.ProdigyPlusScheduleFree
    assert (ours := run(cls)) == pytest.approx(run(reference_of(cls)), rel=0.05)
    assert (ours[0] != ours[1]) == split


def test_came_is_also_pytorch_optimizers():
    theirs = importlib.import_module("pytorch_optimizer").CAME(weights(), weight_decay=0.1)
    ours = ravine.create("pytorch_optimizer.CAME", weights(), dialect="kohya", weight_decay=0.1, eps1="1e-30")
    assert_follows(train(ours, 8), train(theirs, 8), weights(), 1e-4)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Lion", "SGD", "RMSprop"])
def test_cautious_decay_acts_only_where_the_update_shrinks_the_weight(name):
    ours = RULES[name].build(weights(dtype=torch.float64), weight_decay=2.0, cautious_decay=True)
    plain = RULES[name].build(weights(dtype=torch.float64), weight_decay=0.0)
    for step in range(4):
        before = [param.detach().clone() for param in params_of(plain)]
        for param, old in zip(train(plain, [step]), before, strict=True):
            param.data -= plain.defaults["lr"] * 2.0 * old * ((old - param) * old >= 0)
    assert_follows(train(ours, 4), params_of(plain), weights(dtype=torch.float64), 1e-9)
