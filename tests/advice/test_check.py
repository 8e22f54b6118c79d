from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from ravine._advice.check import check_config
from ravine._cli.app import app
from ravine._config.reading import read_config

SAMPLES = Path(__file__).parents[1] / "config" / "samples"


def foundry(name, warmup="100ba", clip=1.0, **options):
    clipping = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": clip}}
    return {
        "optimizer": {"name": name, **options},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": warmup},
        "algorithms": clipping if clip else {},
        "max_duration": "1000ba",
    }


def kohya(name, lr, *arguments, **keys):
    return {"optimizer_type": name, "learning_rate": lr, "optimizer_args": list(arguments), **keys}


def trainer(name, lr, **keys):
    return {"optim": name, "learning_rate": lr, "num_train_epochs": 1, **keys}


def found(config):
    return [f"{problem.severity} {problem.kind}" for problem in check_config(read_config(config))]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (foundry("decoupled_lionw", lr=1e-4, weight_decay=0.01), "error decay_too_strong"),
        (foundry("decoupled_adamw", lr="1e-4", weight_decay="1e-3"), "warning decay_too_strong"),
        (foundry("decoupled_sgdw", lr=1.0, weight_decay=2), "error decay_too_strong"),
        (foundry("adamw", lr=1e-3, weight_decay=10), "error decay_too_strong"),
        (foundry("adamw", lr=1e-4, weight_decay=1e-6), "warning decay_too_weak"),
        (foundry("decoupled_lionw", lr=1e-3), "error lr_too_high"),
        (foundry("decoupled_lionw_8b"), "error lr_too_high"),
        (foundry("decoupled_lionw", lr=5e-3, betas=[0.8, 0.9]), "warning lr_too_high"),
        (kohya("AdamW8bit", 1.0), "error lr_too_high"),
        (kohya("Lion", 1e-5, unet_lr=2e-3, lr_warmup_steps=10), "error lr_too_high"),
        ({"optim": "adam", "train_steps": 10}, "error lr_too_high"),
        (kohya("AdamW", 0), "error lr_zero"),
        (kohya("Prodigy", 1e-4), "error lr_too_low"),
        (kohya("DAdaptLion", 1.0, unet_lr=1e-4, text_encoder_lr=5e-5), "error lr_too_low"),
        (trainer("lion_8bit", 1e-5), "warning adam_betas"),
        (foundry("ravine_lamb", lr=1e-3, variant="nvidia", weight_decay=0), "error trust_ratio_off"),
        (foundry("ravine_lamb", lr=1e-3, always_adapt=False, weight_decay=0), "error trust_ratio_off"),
        (foundry("lamb", lr=1e-3, warmup="0ba"), "warning no_warmup"),
        (foundry("decoupled_lionw", lr=3e-4, warmup="0ba"), "warning no_warmup"),
        (kohya("AdamWScheduleFree", 1e-4), "warning no_warmup"),
        (foundry("decoupled_lionw", lr=1e-4, clip=None), "warning no_clipping"),
        (kohya("AdamW", 1e-4, weight_decay=0.1), "warning ignored_setting"),
        (trainer("adamw_torch", 1e-4, adam_eps=1e-5), "warning ignored_setting"),
        (kohya("Prodigy", 1.0, unet_lr=1.0, text_encoder_lr=5e-5), "error lr_too_low"),
        (kohya("Prodigy", 1e-4, unet_lr=1.0), "error lr_too_low"),
        (kohya("AdamW", 1e-5, learning_rate_te1=1e-6, learning_rate_te2=1.0), "error lr_too_high"),
        (trainer("adamw_torch", 1e-40), "error lr_too_low"),
        (trainer("sgd", 1e4), "error lr_too_high"),
        (trainer("muon", 2.0), "error lr_too_high"),
        (trainer("adamw_torch", 1e-4, adam_epsilon=1e8), "error absurd_value"),
        (trainer("adamw_torch", 1e-4, adam_beta1=0.999, adam_beta2=0.9), "warning absurd_value"),
        (trainer("adamw_torch", 1e-4, adam_beta2=0.099), "error absurd_value"),
        (trainer("adamw_torch", 1e-4, max_grad_norm=1e-9), "error absurd_value"),
        (kohya("Prodigy", 1.0, "d_coef=1000"), "error absurd_value"),
        (trainer("adamw_torch", 1e-4, warmup_ratio=10), "warning warmup_too_long"),
        (trainer("ravine_lamb", 1e-3, warmup_steps=10, lora_r=8), "warning zero_start"),
    ],
)
def test_each_fault_is_found_and_nothing_else(config, expected):
    assert found(config) == [expected]


@pytest.mark.parametrize(
    "config",
    [
        *sorted(SAMPLES.iterdir()),
        foundry("decoupled_lionw", lr=5e-7, betas=[0.9, 0.95], weight_decay=0, warmup="0ba"),
        foundry("decoupled_lionw", lr=6e-4, betas=[0.9, 0.95], weight_decay=6e-4),
        foundry("decoupled_adamw", lr=6e-4, clip=None, warmup="0ba"),
        foundry("decoupled_sgdw", lr=2.048, momentum=0.875, weight_decay=5e-4),
        foundry("ravine_lion", lr=1e-4, weight_decay=10, clip=None, max_grad_norm=1),
        foundry("ravine_lamb", lr=1e-2, variant="nvidia", weight_decay=0.01),
        foundry("ravine_lamb", lr=1e-2, weight_decay=0),
        foundry("no_op"),
        foundry("adamw", lr=0, param_groups=[{"param_str_match": "head", "lr": 1e-3}]),
        {"optimizer": {"name": "decoupled_lionw", "lr": "3e-4", "betas": [0.9, 0.99]}},
        kohya("Lion", 1e-4),
        kohya("Prodigy", 1e-4, unet_lr=1.0, text_encoder_lr=0.5),
        kohya("Prodigy", 1.0, text_encoder_lr=5e-5, network_train_unet_only=True),
        kohya("Prodigy", 1.0, sdxl=True, learning_rate_te=1e-5, learning_rate_te1=1.0, learning_rate_te2=0),
        trainer("adamw_torch", 2e-4, weight_decay=1e-6),
        trainer("ravine_lamb", 1e-3, warmup_steps=10, lora_r=8, optim_args="min_trust_ratio=0.1"),
        foundry("decoupled_sgdw", lr=1.2, momentum=0.9, weight_decay=2e-3),
        kohya("Prodigy", 1.0, "weight_decay=0.5"),
        kohya("Adafactor", 4e-7, "relative_step=False", "scale_parameter=False"),
        kohya("AdamWScheduleFree", 1e-4, "warmup_steps=100"),
        trainer("paged_adamw_8bit", 2e-4),
        trainer("lion_8bit", 1e-5, adam_beta2=0.99),
        {"optim": "sgd", "learning_rate": 1.0, "train_steps": 10},
    ],
    ids=lambda config: getattr(config, "name", None),
)
def test_sound_configs_are_quiet(config):
    assert found(config) == []


def check(tmp_path, config, *arguments):
    path = tmp_path / "train.yaml"
    path.write_text(yaml.safe_dump(config))
    return CliRunner().invoke(app, ["check", str(path), *arguments])


def test_an_error_gives_the_right_value_and_status_1(tmp_path):
    result = check(tmp_path, foundry("decoupled_lionw", lr=1e-4, weight_decay=0.01, clip=None))
    error, warning, summary = result.stdout.splitlines()
    assert summary.endswith(": 2 problems.")
    assert result.exit_code == 1
    assert "removes 1% of every weight each step, half in 69 steps" in error
    assert error.endswith("write 1e-06.")
    assert warning.startswith("warning [no_clipping]")


def test_status_and_output_otherwise(tmp_path):
    sound = check(tmp_path, trainer("adamw_torch", 1e-4))
    assert sound.exit_code == 0
    assert sound.output.startswith("Read as transformers: AdamW(lr=0.0001, betas=(0.9, 0.999), ")
    assert sound.output.endswith("clipping: no problems.\n")
    assert check(tmp_path, trainer("lion_8bit", 1e-5)).exit_code == 0
    assert check(tmp_path, trainer("lion_8bit", 1e-5), "--strict").exit_code == 1
    unreadable = check(tmp_path, foundry("decoupled_lionw", lr=3e-4, outlier_threshold=8))
    assert unreadable.exit_code == 2
    assert "clip_lion" in unreadable.stderr


def test_a_fault_in_a_group_names_it_as_text(tmp_path):
    groups = [{"param_str_match": "[/bold]x", "weight_decay": 0.1}]
    result = check(tmp_path, foundry("decoupled_adamw", lr=1e-4, param_groups=groups))
    assert result.stdout.startswith("error [decay_too_strong] In the group '[/bold]x'")
