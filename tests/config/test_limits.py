"""Patterns that would never end, and values too long to quote."""

import json

import pytest
from torch import nn
from typer.testing import CliRunner

import ravine
from ravine._cli.app import app

LONG = "x" * 800_000
NAME = "model_encoder_layers_self_attention_query_projection_of_the_first_block"


def model():
    return nn.ModuleDict({NAME: nn.Linear(4, 4)})


def foundry(**options):
    return ravine.from_config({"optimizer": {"name": "decoupled_adamw", "lr": 0.1, **options}}, model())


@pytest.mark.parametrize(
    "pattern", [r"(\w+_?)+\.bais", r"((\w|[a-z_])+_?)+\.(?=bais)", r"((((a{999}){999})){999})?"]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda pattern: ravine.create("adamw", model(), groups={pattern: {"lr": 0.1}}),
        lambda pattern: ravine.create("galore", model(), target_modules=pattern),
        lambda pattern: foundry(param_groups=[{"param_str_match": pattern, "lr": 0.2}]),
        lambda pattern: foundry(disable_grad=pattern),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_pattern_that_backtracks_without_end_gets_an_answer(build, pattern):
    with pytest.raises((ValueError, UserWarning), match=r"too long|takes no param|matches no|Shorten it"):
        build(pattern)


CONFIGS = [
    *({"optimizer_type": "AdamW", key: LONG} for key in ("learning_rate", "optimizer_args", "unet_lr")),
    *({"optim": "adamw_torch", "output_dir": "o", key: LONG} for key in ("adam_beta1", "optim_args")),
    *(
        {"optimizer": {"name": "decoupled_adamw", key: LONG}}
        for key in ("betas", "state_format", "disable_grad")
    ),
    {"optimizer": {"name": "decoupled_adamw", LONG: 1}},
    {"optimizer": {"name": "decoupled_adamw", "param_groups": [LONG]}},
    {"optimizer": {"_target_": "torch.optim.AdamW", "amsgrad": LONG}},
    {"optimizer_type": "AdamW", "learning_rate": "${" + LONG + "}"},
    {"optimizer_type": LONG},
]


@pytest.mark.parametrize("config", CONFIGS)
def test_an_error_quotes_only_the_ends_of_a_long_value(config, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="xxxx") as caught:
        ravine.from_config(path, model())
    assert len(str(caught.value)) < 2000
    assert len(CliRunner().invoke(app, ["check", str(path)]).output) < 2500


@pytest.mark.parametrize("key", ["lr", "betas", "state_format", LONG], ids=lambda key: key[:12])
@pytest.mark.parametrize(
    "build", [ravine.AdamW, ravine.AdamW8bit, lambda *x, **y: ravine.create("lion", *x, **y)]
)
def test_so_does_a_constructors(build, key):
    with pytest.raises((ValueError, TypeError), match="xxxx") as caught:
        build(model().parameters(), **{key: LONG})
    assert len(str(caught.value)) < 2000
