"""`ravine list` and `ravine memory`."""

import json
import re

import pytest
import torch
from typer.testing import CliRunner

import ravine
from ravine._cli.app import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "80"})
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("dialect", [None, "kohya", "transformers"])
def test_list_shows_every_name_whole(dialect):
    output = run("list", *(["--dialect", dialect] if dialect else []))
    assert set(ravine.names(dialect)) <= set(output.split())


def test_list_shows_sizes_defaults_and_what_stays_wider():
    output = run("list")
    assert re.search(r"^adamw +8\.00 +4\.00 +AdamW lr=0\.001 betas=0\.9,0\.999", output, re.MULTILINE)
    assert "8bit keeps p0 in 16 bits" in output
    assert "4bit keeps sum in 8 bits" in output


@pytest.mark.parametrize("name", ["adamw", "lion", "prodigy", "ademamix"])
def test_memory_equals_what_an_optimizer_allocates(name):
    rows = json.loads(run("memory", "65,536", name, "--json", "--weight-rounding", "compensated"))
    assert [row["state_format"] for row in rows] == ["fp32", "bf16", "8bit", "4bit"]
    for row in rows:
        weight = torch.ones(256, 256, dtype=torch.bfloat16, requires_grad=True)
        optimizer = ravine.create(
            name, [weight], state_format=row["state_format"], weight_rounding="compensated"
        )
        optimizer.init_state()
        state = sum(each.nbytes for each in optimizer.state[weight].values() if torch.is_tensor(each))
        assert (row["weights"], row["gradients"], row["state"]) == (weight.nbytes, weight.nbytes, state)
        assert (row["total"], row["in_backward"]) == (2 * weight.nbytes + state, weight.nbytes + state)


@pytest.mark.parametrize("count", ["1.5B", "1500m", "1.5e9", "1_500_000_000", "1,500 M"])
def test_memory_reads_a_count_as_people_write_it(count):
    output = run("memory", count, "adamw", "--dtype", "fp32")
    assert re.search(r"adamw +fp32 +6\.00 +6\.00 +12\.00 +24\.00 +18\.00", output)


def test_memory_shows_every_rule_by_default():
    assert {"adamw", "lamb", "sgd", "muon", "schedule_free_adamw"} <= set(run("memory", "7B").split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["memory", count], "not a number of parameters") for count in ["1,5B", "0", "1.5", "nan", "1e99"]),
        (["memory", "7B", "[b]loin"], "'[b]loin'. Did you mean 'lion'"),
        (["memory", "7B", "--dtype", "int8"], "Unknown dtype"),
        (["list", "--dialect", "koyha"], "Did you mean 'kohya'"),
    ],
)
def test_bad_input_gets_one_message(arguments, message):
    assert message in run(*arguments, status=2)


@pytest.mark.parametrize("targets", [None, "all-linear", ["c_attn"]])
def test_memory_of_a_models_config_equals_what_is_allocated(targets, tmp_path):
    from language_model import tiny_gpt
    from peft import LoraConfig, get_peft_model

    model = tiny_gpt().bfloat16()
    model.save_pretrained(tmp_path)
    lora = ["--lora-rank", "64"] * bool(targets) + ["--lora-targets", "c_attn"] * (targets == ["c_attn"])
    [row] = json.loads(run("memory", str(tmp_path), "adamw8bit", "--json", *lora))
    if targets:
        model = get_peft_model(model, LoraConfig(r=64, target_modules=targets, fan_in_fan_out=True))
    optimizer = ravine.create("adamw8bit", model)
    optimizer.init_state()
    saved = optimizer.state_dict()["state"].values()
    assert row["state"] == sum(each.nbytes for own in saved for each in own.values() if torch.is_tensor(each))
    assert row["weights"] == sum(param.nbytes for param in model.parameters())
    assert row["gradients"] == sum(param.nbytes for param in model.parameters() if param.requires_grad)
    assert ("adapters" in run("memory", str(tmp_path / "config.json"), *lora)) == bool(targets)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"model_type": "novel"}, [], "does not know"),
        ({"model_type": "gpt2", "n_layer": 10**9}, [], "the limit is 4,096"),
        ({"model_type": "gpt2", "n_layer": 1}, ["--lora-rank", "4", "--lora-targets", "q"], "It has c_attn"),
        ({"model_type": "gpt2", "n_layer": 1}, ["--lora-targets", "c_attn"], "needs both --lora-rank"),
    ],
)
def test_memory_refuses_a_model_that_it_cannot_size(settings, arguments, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert message in run("memory", str(tmp_path), *arguments, status=2)


def test_run_names_a_missing_program():
    assert "There is no program 'trll'" in run("run", "trll", "sft", "--help", status=2)
