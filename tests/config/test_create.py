import warnings

import pytest
import torch
from config_support import assert_trains_alike, names_by_group, small_model, train
from lion_pytorch import Lion
from torch import nn

import ravine

CLASSES = [
    each
    for each in map(vars(ravine).get, ravine.__all__)
    if isinstance(each, type) and issubclass(each, torch.optim.Optimizer)
]


@pytest.mark.parametrize("rule", [each for each in CLASSES if each is not ravine.Fused])
def test_every_class_name_is_a_name(rule):
    assert type(ravine.create(rule.__name__, small_model())) is rule


@pytest.mark.parametrize("name", ravine.names())
def test_every_name_builds_alike_in_any_spelling_and_trains(name):
    model = small_model(torch.float32)
    spellings = [name, name.upper(), name.title().replace("_", "-"), name.replace("_", "")]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        built = [ravine.create(spelling, model) for spelling in spellings]
    assert all(type(each) is type(built[0]) and each.defaults == built[0].defaults for each in built)
    if name.endswith("bit"):
        assert built[0].defaults["state_format"] == name[-4:]
    else:
        before = model.hidden.weight.clone()
        assert train(model, built[0], steps=2).isfinite().all()
        assert torch.equal(model.hidden.weight, before) == (name == "no_op")


@pytest.mark.parametrize(
    ("name", "rule", "state_format"),
    [
        ("lamb8bit", ravine.Lamb, "8bit"),
        ("prodigy_8bit", ravine.Prodigy, "8bit"),
        ("AdamW-4-bit", ravine.AdamW, "4bit"),
        (" lion_32bit ", ravine.Lion, "fp32"),
        ("adam_bf16", ravine.Adam, "bf16"),
        ("ravine.Lion8bit", ravine.Lion, "8bit"),
    ],
)
def test_a_suffix_picks_the_format(name, rule, state_format):
    optimizer = ravine.create(name, small_model())
    assert type(optimizer) is rule
    assert optimizer.param_groups[0]["state_format"] == state_format


def test_a_suffix_and_an_option_may_not_disagree():
    assert ravine.create("lion8bit", small_model(), state_format="8bit").defaults["state_format"] == "8bit"
    with pytest.raises(ValueError, match=r"asks for 8bit state.*'fp32'"):
        ravine.create("lion8bit", small_model(), state_format="fp32")


@pytest.mark.parametrize(
    "params",
    [
        lambda model: model,
        lambda model: model.parameters(),
        lambda model: model.named_parameters(),
        lambda model: ({"params": layer.parameters()} for layer in model),
    ],
)
def test_takes_a_module_parameters_or_groups_and_numbers_as_text(params):
    assert_trains_alike(
        lambda model: ravine.create("lion", params(model), lr="3e-3", betas="0.8,0.9", weight_decay="0.5"),
        lambda model: Lion(model.parameters(), lr=3e-3, betas=(0.8, 0.9), weight_decay=0.5),
    )


def test_a_recipe_sets_defaults_that_the_user_overrides():
    defaults = ravine.create("decoupled_adamw", small_model(), weight_decay=1e-4).defaults
    assert (defaults["betas"], defaults["weight_decay"]) == ((0.9, 0.95), 1e-4)
    defaults = ravine.create("adafactor", small_model(), lr=1e-3).defaults
    assert (defaults["relative_step"], defaults["scale_parameter"]) == (False, False)


@pytest.mark.parametrize("lr", [{}, {"lr": 0.01}])
def test_adafactor_takes_relative_steps_with_or_without_an_lr(lr):
    from transformers.optimization import Adafactor

    assert_trains_alike(
        lambda model: ravine.create("adafactor", model, relative_step=True, scale_parameter=True, **lr),
        lambda model: Adafactor(model.parameters()),
    )


def test_no_decay_spares_biases_and_norms():
    model = small_model()
    model.append(nn.LayerNorm((2, 4)))
    optimizer = ravine.create("adamw", model, weight_decay=0.3, no_decay=True)
    assert names_by_group(model, optimizer) == [
        ["embed.weight", "hidden.weight", "head.weight"],
        ["hidden.bias", "norm.weight", "norm.bias", "head.bias", "4.weight", "4.bias"],
    ]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3, 0.0]


def test_no_decay_needs_a_module():
    with pytest.raises(TypeError, match="no_decay needs the model"):
        ravine.create("adamw", small_model().parameters(), no_decay=True)


@pytest.mark.parametrize("no_decay", [False, True])
def test_muon_routes_layers_itself(no_decay):
    model = small_model()
    optimizer = ravine.create("muon", model, weight_decay=0.3, no_decay=no_decay)
    names = zip(names_by_group(model, optimizer), optimizer.param_groups, strict=True)
    group_of = {name: group for members, group in names for name in members}
    assert [name for name, group in group_of.items() if group["use_muon"]] == ["hidden.weight"]
    assert len(group_of) == 7
    assert group_of["embed.weight"]["weight_decay"] == 0.3
    if no_decay:
        assert group_of["norm.weight"]["weight_decay"] == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("loin", {}, "Did you mean 'lion'.*Choose from: .*lamb"),
        ("adamw8bti", {}, "Did you mean 'adamw8bit'"),
        ("adamw8bit4bit", {}, "Unknown optimizer"),
        ("asgd", {}, "does not have .*nearest is 'sgd'"),
        ("adamw_torch", {}, "dialect='transformers'"),
        ("lion", {"dialect": "khoya"}, "Did you mean 'kohya'"),
        ("lion", {"weight_deacy": 0.1}, "Did you mean 'weight_decay'.*betas"),
        ("lion", {"learning_rate": 0.1}, "Did you mean 'lr'"),
        ("adamw", {"d_coef": 2}, "belongs to prodigy"),
        ("no_op", {"lr": 0.1}, "no_op has no option 'lr'"),
        ("lion", {"lr": "fast"}, "lr must be"),
        ("lion", {"lr": "nan"}, "lr must be"),
        (ravine.Lion, {}, "name is text"),
    ],
)
def test_errors_say_what_to_use_instead(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ravine.create(name, small_model(), **options)
