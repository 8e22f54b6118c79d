import ast
import json
import tomllib
from pathlib import Path

import pytest
import yaml
from language_model import tiny_gpt
from typer.testing import CliRunner

import ravine
from ravine._advice.check import check_config
from ravine._cli.app import app
from ravine._config.reading import read_config

SAMPLES = Path(__file__).parents[1] / "config" / "samples"


def translate(path, *arguments):
    result = CliRunner().invoke(app, ["translate", str(path), *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def pasted(path, output):
    """The config after doing what the output says."""
    if path.suffix == ".json":
        block = json.JSONDecoder().raw_decode(output)[0]
    else:
        block = tomllib.loads(output) if path.suffix == ".toml" else yaml.safe_load(output)
    config = read_config(path)
    section = config.document
    for key in config.path:
        if key not in ("optimizer", "optimizers", "lamb"):
            section = section[key]
    for line in output.splitlines():
        if line.startswith("# Remove: "):
            for key in line.removeprefix("# Remove: ").rstrip(".").split(", "):
                del section[key]
    section.update(block)
    return read_config(config.document, config.dialect)


@pytest.mark.parametrize("target", ["adamw", "lion", "lion8bit", "lamb", "adafactor", "prodigy", "muon"])
@pytest.mark.parametrize(
    "sample",
    [
        "ai_toolkit.yaml",
        "kohya.toml",
        "trainer.yaml",
        "llm_foundry.yaml",
        "composer.yaml",
        "torchtune.yaml",
        "deepspeed.json",
    ],
)
def test_the_block_reads_back_as_a_sound_config_of_the_target(sample, target):
    config = pasted(SAMPLES / sample, translate(SAMPLES / sample, "--to", target))
    assert config.rule.__name__.lower() == target.removesuffix("8bit")
    assert (config.values["state_format"] == "8bit") == target.endswith("8bit")
    assert [problem for problem in check_config(config) if problem.severity == "error"] == []


def test_trainer_to_lion():
    output = translate(SAMPLES / "trainer.yaml", "--to", "lion_8bit")
    config = pasted(SAMPLES / "trainer.yaml", output)
    assert config.name == "ravine_lion8bit"
    assert (config.values["lr"], config.values["weight_decay"]) == (6.88e-6, 0.145)
    assert config.values["betas"] == (0.81, 0.9)
    assert config.run.max_grad_norm == 0.1
    assert "# Remove: adam_epsilon." in output
    for line in output.splitlines():
        if line.startswith(("learning_rate", "weight_decay", "adam_beta1", "max_grad_norm")):
            assert "  # " in line


@pytest.mark.parametrize(
    ("target", "decay", "doubled"), [("adamw", 1e-6, 5.81e-4), ("muon", 3.44e-3, 5.81e-4)]
)
def test_llm_foundrys_decay_and_groups(target, decay, doubled):
    path = SAMPLES / "llm_foundry.yaml"
    config = pasted(path, translate(path, "--to", target))
    assert (config.values["lr"], config.values["weight_decay"]) == (2.91e-4, decay)
    assert config.groups[0].options == {"lr": pytest.approx(doubled, rel=0.01), "weight_decay": 0}
    assert config.frozen == ("embed",)


def test_a_larger_batch_prints_the_schedule():
    output = translate(SAMPLES / "llm_foundry.yaml", "--to", "lamb", "--batch-ratio", "8")
    assert (
        "600 steps see the same samples. Warm up linearly for 100 steps, then decay linearly to 0" in output
    )
    assert "2,048 a step in place of 256" in output
    assert "Warm up linearly for 23 steps" in translate(
        SAMPLES / "llm_foundry.yaml", "--to", "lamb", "--batch-ratio", "64"
    )


def test_lambs_lr_follows_the_weights_scale():
    path = SAMPLES / "trainer.yaml"
    small, large = (
        pasted(path, translate(path, "--to", "lamb", "--weight-rms", rms)) for rms in ("0.02", "0.2")
    )
    assert small.values["lr"] == pytest.approx(10 * large.values["lr"], rel=0.01)


def test_opennmts_lr_stays_a_factor_of_its_schedule():
    path = SAMPLES / "opennmt.yaml"
    assert pasted(path, translate(path, "--to", "lion")).values["lr"] == 0.688
    output = translate(path, "--to", "prodigy")
    assert pasted(path, output).values["lr"] == 1600
    assert pasted(path, output).values["d0"] == 0.00125


def test_json_and_the_rates_of_parts(tmp_path):
    path = tmp_path / "gui.json"
    settings = {"optimizer": "AdamW", "learning_rate": 1e-4, "unet_lr": "2e-4", "text_encoder_lr": 5e-5}
    path.write_text(json.dumps({**settings, "network_dim": 8}))
    output = translate(path, "--to", "lion")
    block = json.JSONDecoder().raw_decode(output)[0]
    assert (block["unet_lr"], block["text_encoder_lr"], block["learning_rate"]) == (6.88e-5, 1.72e-5, 3.44e-5)
    # The GUI has one text field, and kohya's own Lion would refuse `caution`.
    assert block["optimizer"] == "ravine.Lion"
    assert block["optimizer_args"] == "weight_decay=0.0291 betas=(0.81,0.9) caution=True"
    assert "# betas: momentum as short" in output


def test_a_pattern_stays_text(tmp_path):
    path = tmp_path / "train.yaml"
    pattern = 'a\\.b: "x" # [bold]\n\x1b(?:é)'
    block = {"name": "decoupled_adamw", "lr": 1e-4, "param_groups": [{"param_str_match": pattern, "lr": 0}]}
    path.write_text(yaml.safe_dump({"optimizer": block}))
    assert pasted(path, translate(path, "--to", "lion")).groups[0].pattern == pattern


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kohya_gui.json", "--to", "lion"], "only as it runs"),
        (["kohya.toml", "--to", "sgd"], "Cannot translate to 'sgd'"),
        (["kohya.toml", "--to", "lamb", "--batch-ratio", "0"], "batch_ratio"),
        (["absent.yaml", "--to", "lion"], "absent.yaml"),
    ],
)
def test_errors_are_one_message(arguments, message):
    result = CliRunner().invoke(app, ["translate", str(SAMPLES / arguments[0]), *arguments[1:]])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "target", ["adamw", "lion8bit", "Lion-32bit", "lamb", "adafactor", "prodigy4bit", "muon"]
)
def test_trainer_takes_the_output(target, tmp_path):
    from transformers import Trainer, TrainingArguments

    output = translate(SAMPLES / "trainer.yaml", "--to", target)
    block, expected = yaml.safe_load(output), pasted(SAMPLES / "trainer.yaml", output)
    assert ("ravine run" in output) == block["optim"].startswith("ravine_")
    ravine.patch_trainers()
    optimizer = Trainer(tiny_gpt(), TrainingArguments(tmp_path, use_cpu=True, **block)).create_optimizer()
    assert expected.rule.__name__ in type(optimizer).__name__
    assert optimizer.param_groups[0]["lr"] == expected.values["lr"]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("lamb8bit", "ravine.Lamb8bit"),
        ("lion_8bit", "ravine.Lion8bit"),
        ("adamw_8bit", "AdamW8bit"),
        ("muon", "ravine.Muon"),
    ],
)
def test_kohya_can_call_the_output(target, name):
    block = tomllib.loads(translate(SAMPLES / "kohya.toml", "--to", target))
    options = {
        key: ast.literal_eval(value) for key, value in (each.split("=") for each in block["optimizer_args"])
    }
    assert block["optimizer_type"] == name
    built = getattr(ravine, name.removeprefix("ravine."))(
        tiny_gpt().parameters(), lr=block["learning_rate"], **options
    )
    assert built.defaults["weight_decay"] == options["weight_decay"]
