"""The groups that `create` makes by name, and the parameters that end up in none."""

import warnings

import pytest
import torch
from config_support import assert_trains_alike, small_model, train
from language_model import tiny_gpt
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from torch import nn

import ravine


def by_name(model, optimizer, key="lr"):
    values = {param: group[key] for group in optimizer.param_groups for param in group["params"]}
    return {name: values[param] for name, param in model.named_parameters() if param in values}


def test_options_by_pattern_train_as_groups_by_hand():
    def by_hand(model):
        groups = [
            {"params": [model.embed.weight]},
            {"params": [model.hidden.weight], "betas": (0.5, 0.6)},
            {"params": [model.head.weight], "lr": 0.1},
            {"params": [model.head.bias], "lr": 0.1, "weight_decay": 0},
            {"params": [model.hidden.bias], "betas": (0.5, 0.6), "weight_decay": 0},
            {"params": model.norm.parameters(), "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5)

    patterns = {"^head": {"lr": "0.1"}, "hidden|head": {"betas": "0.5,0.6"}}
    assert_trains_alike(
        lambda model: ravine.create(
            "adamw", model, lr=0.01, weight_decay=0.5, no_decay=True, groups=patterns
        ),
        by_hand,
    )


def test_layer_decay_counts_blocks_from_the_output():
    model = tiny_gpt()
    rates = by_name(model, ravine.create("lion", model, lr=1, layer_decay=0.5, groups={"wpe": {"lr": 2}}))
    expected = {"wte": 1 / 8, "wpe": 2 / 8, "h.0": 1 / 4, "h.1": 1 / 2, "ln_f": 1}
    assert rates == {name: next(lr for part, lr in expected.items() if f".{part}." in name) for name in rates}


def test_layer_decay_scales_each_of_muons_rates():
    model = tiny_gpt()
    rates = by_name(model, ravine.create("muon", model, lr=1, adamw_lr=8, layer_decay=0.5))
    names = ("wte.weight", "h.1.mlp.c_fc.weight", "h.1.mlp.c_fc.bias", "ln_f.weight")
    assert [rates[f"transformer.{name}"] for name in names] == [1, 0.5, 4, 8]


def test_loraplus_equals_pefts():
    model = get_peft_model(tiny_gpt(), LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    theirs = by_name(
        model, create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-4, loraplus_lr_ratio=16)
    )
    assert (
        theirs.items() <= by_name(model, ravine.create("adamw", model, lr=1e-4, loraplus_lr_ratio=16)).items()
    )
    assert set(theirs.values()) == {1e-4, 16e-4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"haed": {"lr": 1}}}, "'haed' in groups takes no parameter.*embed.weight"),
        ({"groups": {"head": {}, "head.bias": {"lr": 1}}}, "only those of an earlier pattern"),
        ({"groups": {"*.bias": {"lr": 1}}}, "not a regular expression"),
        ({"groups": {"head": {"rl": 1}}}, "no option 'rl'"),
        ({"groups": [{"params": []}]}, "groups maps name patterns to options"),
        ({"layer_decay": 0.9}, "needs a stack of layers"),
        ({"layer_decay": 2}, "layer_decay must lie in"),
        ({"loraplus_lr_ratio": 16}, "finds no parameter named like lora_B"),
        ({"doctor": True}, "ravine.Doctor"),
    ],
)
def test_grouping_that_cannot_act_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ravine.create("adamw", small_model(), **options)


@pytest.mark.parametrize("has_an_optimizer", [False, True])
def test_a_layer_that_is_added_later_is_reported_once_unless_another_optimizer_has_it(has_an_optimizer):
    model = small_model()
    optimizer = ravine.create("adamw", model)
    train(model, optimizer, 5)
    model.append(nn.Linear(8, 8, bias=False).double())
    if has_an_optimizer:
        other = torch.optim.SGD(model[4].parameters())
        optimizer.register_step_post_hook(lambda *_: other.step())
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model, optimizer, 40)
    assert ["'4.weight', get gradients but are in none" in str(each.message) for each in caught] == [True] * (
        not has_an_optimizer
    )
