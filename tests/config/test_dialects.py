"""Each ecosystem's names against the optimizer that the ecosystem itself builds."""

import pytest
import torch
import torch_optimizer
from config_support import assert_trains_alike, small_model
from dadaptation import DAdaptAdam, DAdaptLion
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch.optim import SGD, Adagrad, Adam, AdamW
from transformers.optimization import Adafactor
from transformers.training_args import OptimizerNames

import ravine
from ravine._config.dialects import TOOLS

DIALECTS = list(TOOLS)
FIXED_LR = {"relative_step": False, "scale_parameter": False}
COMPOSER_LAMB = {"weight_decay": 0.1, "clamp_value": 5, "debias": True, "adam": False}

# dialect, name, options given, the peer, and the options that the ecosystem gives the peer besides lr
MEANINGS = [
    ("ai-toolkit", "adam", {"weight_decay": 0.1}, Adam, {"eps": 1e-6, "weight_decay": 0.1}),
    ("ai-toolkit", "adamw", {}, AdamW, {"eps": 1e-6}),
    ("ai-toolkit", "adamw", {"eps": 1e-3}, AdamW, {"eps": 1e-3}),
    ("ai-toolkit", "adam8bit", {"weight_decay": 0.1}, AdamW, {"eps": 1e-6, "weight_decay": 0.1}),
    ("ai-toolkit", "adamw8", {}, AdamW, {"eps": 1e-6, "weight_decay": 0}),
    ("ai-toolkit", "adagrad", {}, Adagrad, {}),
    ("ai-toolkit", "lion", {}, Lion, {}),
    ("ai-toolkit", "adafactor", {"eps": 1e-6}, Adafactor, {"eps": (1e-6, 1e-3), **FIXED_LR}),
    ("ai-toolkit", "prodigy", {"lr": 1}, Prodigy, {"eps": 1e-6}),
    ("ai-toolkit", "dadaptationadam", {"lr": 1}, DAdaptAdam, {"eps": 1e-6}),
    ("ai-toolkit", "dadaptation_lion", {"lr": 1}, DAdaptLion, {}),
    ("kohya", "AdamW", {}, AdamW, {}),
    ("kohya", "SGDNesterov", {}, SGD, {"momentum": 0.9, "nesterov": True}),
    ("kohya", "Adafactor", FIXED_LR, Adafactor, FIXED_LR),
    ("kohya", "prodigyopt.Prodigy", {"lr": 1, "d_coef": 2}, Prodigy, {"d_coef": 2}),
    ("kohya", "AdamWScheduleFree", {}, AdamWScheduleFree, {}),
    ("transformers", "adamw_torch", {}, AdamW, {"weight_decay": 0}),
    ("transformers", "lion_32bit", {}, Lion, {"betas": (0.9, 0.999)}),
    ("llm-foundry", "decoupled_adamw", {}, AdamW, {"betas": (0.9, 0.95), "weight_decay": 1e-5 / 1e-2}),
    ("llm-foundry", "decoupled_lionw", {"weight_decay": 1e-3}, Lion, {"weight_decay": 0.1}),
    ("llm-foundry", "lamb", {}, torch_optimizer.Lamb, {}),
    ("llm-foundry", "lamb", COMPOSER_LAMB, torch_optimizer.Lamb, COMPOSER_LAMB),
    ("opennmt", "fusedadam", {"beta2": 0.9}, Adam, {"betas": (0.9, 0.9)}),
]


@pytest.mark.parametrize(("dialect", "name", "given", "peer", "peer_options"), MEANINGS)
def test_a_name_means_what_its_ecosystem_builds(dialect, name, given, peer, peer_options):
    given = {"lr": 1e-2, **given}

    def build(model):
        optimizer = ravine.create(name, model, dialect=dialect, **given)
        # The rule and its settings are under test here, not the rounding of narrow state.
        optimizer.param_groups[0]["state_format"] = "auto"
        return optimizer

    assert_trains_alike(build, lambda model: peer(model.parameters(), lr=given["lr"], **peer_options))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_listed_name_builds(dialect):
    model = small_model()
    built = {name: ravine.create(name.swapcase(), model, dialect=dialect) for name in ravine.names(dialect)}
    assert {ravine.Prodigy, ravine.ScheduleFreeAdamW, ravine.AdEMAMix, ravine.Lamb} <= set(
        map(type, built.values())
    )
    for name, optimizer in built.items():
        if name.endswith(("8bit", "4bit")):
            assert optimizer.defaults["state_format"] == name[-4:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [each.value for each in OptimizerNames])
def test_each_of_trainers_names_is_built_or_refused_with_the_nearest(name):
    if name in ravine.names("transformers"):
        assert ravine.create(name, small_model(), dialect="transformers").defaults["weight_decay"] == 0
    else:
        with pytest.raises(ValueError, match="The nearest is"):
            ravine.create(name, small_model(), dialect="transformers")


@pytest.mark.parametrize(
    ("dialect", "name", "nearest"),
    [
        ("ai-toolkit", "automagic", "adafactor"),
        ("kohya", "DAdaptation", "DAdaptAdam"),
        ("kohya", "torch.optim.Adafactor", "Adafactor"),
        ("llm-foundry", "lars", "lamb"),
        ("opennmt", "adafactor", "ravine_adafactor"),
        ("opennmt", "sparseadam", "ravine_sparse_adam"),
    ],
)
def test_a_missing_rule_is_refused_with_a_nearest_that_builds(dialect, name, nearest):
    with pytest.raises(ValueError, match=f"nearest is '{nearest}'"):
        ravine.create(name, small_model(), dialect=dialect)
    ravine.create(nearest, small_model(), dialect=dialect)


def test_a_dotted_name_is_never_imported():
    with pytest.raises(ValueError, match=r"Unknown optimizer 'this\.Lion'. Did you mean 'Lion'"):
        ravine.create("this.Lion", small_model(), dialect="kohya")


def test_paged_names_offload_the_state():
    first = ravine.create("paged_adamw_8bit", small_model(), dialect="transformers")
    second = ravine.create("paged_lion_32bit", small_model())
    assert (first.defaults["state_format"], type(second)) == ("8bit", ravine.Lion)
    assert (first.defaults["offload"], second.defaults["offload"]) == (True, True)


def test_other_packages_options_are_translated_or_refused():
    def build(name, dialect, **options):
        return ravine.create(name, small_model(), dialect=dialect, **options).defaults

    assert build("decoupled_lionw_8b", None, quantize=False)["state_format"] == "auto"
    assert build("decoupled_lionw_8b", None, error_correction=True)["weight_rounding"] == "compensated"
    assert build("adafactor", "ai-toolkit", stochastic_rounding=False)["weight_rounding"] == "nearest"
    assert build("AdamW8bit", "kohya", min_8bit_size=16384, percentile_clipping=100)["state_format"] == "8bit"
    with pytest.raises(ValueError, match=r"percentile_clipping=5.*max_grad_norm"):
        build("AdamW8bit", "kohya", percentile_clipping=5)
    with pytest.raises(ValueError, match="momentum_dtype and variance_dtype"):
        build("adamw_anyprecision", "transformers", momentum_dtype="float32", variance_dtype="bfloat16")


def test_get_optimizer_has_ai_toolkits_defaults():
    optimizer = ravine.get_optimizer(small_model().parameters())
    assert (type(optimizer), optimizer.defaults["lr"], optimizer.defaults["eps"]) == (ravine.Adam, 1e-6, 1e-6)


def test_get_optimizer_leaves_its_arguments_alone_and_lets_eps_win():
    options = {"eps": "1e-9", "betas": [0.8, 0.9]}
    optimizer = ravine.get_optimizer(small_model().parameters(), "Prodigy8bit", 1.0, options)
    assert options == {"eps": "1e-9", "betas": [0.8, 0.9]}
    assert (optimizer.defaults["eps"], optimizer.defaults["state_format"]) == (1e-9, "8bit")


@pytest.mark.parametrize("name", ["prodigy", "prodigyopt", "dadaptationadam", "dadaptationlion"])
def test_get_optimizer_replaces_a_small_multiplier(name):
    with pytest.warns(UserWarning, match="0.0001 is replaced by 1.0") as caught:
        optimizer = ravine.get_optimizer(small_model().parameters(), name, "1e-4")
    assert (optimizer.param_groups[0]["lr"], len(caught)) == (1.0, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("given", "used"), [([1e-4, 5e-5, 0], [1, 1, 0]), ([1, 0.05, 0], [1, 0.05, 0])])
def test_get_optimizer_replaces_small_multipliers_in_groups(given, used):
    groups = [
        {"params": layer.parameters(), "lr": lr} for layer, lr in zip(small_model(), given, strict=False)
    ]
    assert [group["lr"] for group in ravine.get_optimizer(groups, "prodigy", given[0]).param_groups] == used


def test_elsewhere_a_small_multiplier_is_only_warned_about():
    with pytest.warns(UserWarning, match="lr"):
        assert ravine.create("Prodigy", small_model(), dialect="kohya", lr=1e-4).param_groups[0]["lr"] == 1e-4


def test_bare_dadaptation_is_deprecated():
    with pytest.warns(FutureWarning, match="deprecated"):
        assert type(ravine.get_optimizer(small_model().parameters(), "dadaptation", 1.0)) is ravine.DAdaptAdam


def test_kohyas_adafactor_drops_the_lr_for_relative_steps():
    with pytest.warns(UserWarning, match="ignores the learning rates"):
        assert_trains_alike(
            lambda model: ravine.create("Adafactor", model, dialect="kohya", lr=1e-4),
            lambda model: Adafactor(model.parameters()),
        )


def test_fp32_names_keep_wide_state_for_bf16_weights():
    model = small_model(torch.bfloat16)
    optimizer = ravine.create("lion_32bit", model, dialect="transformers")
    optimizer.init_state()
    assert optimizer.state[model.hidden.weight]["exp_avg"].dtype == torch.float32
