"""`optim: ravine_...` in Trainer and TRL, after `ravine.patch_trainers()` or under `ravine run`."""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
import pytorch_optimizer
import torch
from commands import command, yaml_file
from datasets import Dataset
from language_model import (
    ON_CPU,
    TEXTS,
    assert_learns_and_resumes,
    byte_tokenizer,
    logged,
    save_tiny_llama,
    tiny_gpt,
    token_dataset,
    weights,
)
from lion_pytorch import Lion
from peft import LoraConfig
from safetensors.torch import load_file
from table import assert_follows
from transformers import GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import ravine

SHORT = ON_CPU | {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 2e-3}


@pytest.fixture(autouse=True)
def _patched():
    ravine.patch_trainers()


def trained(folder, model=None, resume=None, optimizer=None, **settings):
    data, args = token_dataset(), TrainingArguments(folder, **SHORT | settings)
    model = model or tiny_gpt()
    trainer = Trainer(
        model,
        args,
        train_dataset=data,
        eval_dataset=data,
        optimizers=(optimizer and optimizer(model, args), None),
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def test_lion_has_its_own_betas_and_trains_as_lion_pytorch(tmp_path):
    def peer(model, args):
        groups = (
            Trainer(model, TrainingArguments(tmp_path, weight_decay=0.3, **ON_CPU))
            .create_optimizer()
            .param_groups
        )
        return Lion([{key: group[key] for key in ("params", "weight_decay")} for group in groups], lr=2e-3)

    ours = trained(tmp_path, tiny_gpt().double(), optim="ravine_lion", optim_args="weight_decay=0.3")
    theirs = trained(tmp_path, tiny_gpt().double(), optimizer=peer)
    # The key's bias has only rounding noise for a gradient, and Lion steps by its sign.
    for (name, ours_), theirs_ in zip(ours.model.named_parameters(), theirs.model.parameters(), strict=True):
        assert "c_attn.bias" in name or torch.allclose(ours_, theirs_, atol=1e-7), name


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"adam_beta2": 0.999}, {"betas": (0.9, 0.999)}),
        ({"adam_beta1": 0.8}, {"betas": (0.8, 0.99)}),
        (
            {"optim_args": "betas=0.7,0.8, caution=true,lr=0.5"},
            {"betas": (0.7, 0.8), "caution": True, "lr": 0.5},
        ),
        ({"optim": "ravine_lamb"}, {"eps": 1e-6, "weight_decay": 0}),
        ({"optim": "ravine_paged_adamw_8bit"}, {"state_format": "8bit", "lr": 5e-5}),
        ({"optim": "ravine_adamw_torch_4bit"}, {"state_format": "4bit"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not paged")
def test_options_reach_the_rule_also_after_pickling(settings, expected, tmp_path):
    args = TrainingArguments(tmp_path, **ON_CPU | {"optim": "ravine_lion"} | settings)
    group = Trainer(tiny_gpt(), pickle.loads(pickle.dumps(args))).create_optimizer().param_groups[0]
    assert {key: group[key] for key in expected} == expected


def test_the_command_line_takes_the_name_and_other_names_stay_trainers(tmp_path):
    def parse(name, *more):
        words = ["--output_dir", str(tmp_path), "--use_cpu", "--optim", name, *more]
        return HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)[0]

    assert json.loads(parse("ravine_lion8bit").to_json_string())["optim"] == "ravine_lion8bit"
    assert type(Trainer(tiny_gpt(), parse("adamw_torch")).create_optimizer()) is torch.optim.AdamW
    with pytest.raises(ValueError, match="not a valid OptimizerNames"):
        parse("lion8bit")
    with pytest.raises(ValueError, match="Did you mean 'lion'"):
        parse("ravine_loin")
    with pytest.raises(ValueError, match="no option 'rank'"):
        parse("ravine_lion", "--optim_args", "rank=8")


def test_muon_gets_the_models_routing(tmp_path):
    model = tiny_gpt()
    optimizer = Trainer(model, TrainingArguments(tmp_path, optim="ravine_muon", **ON_CPU)).create_optimizer()
    by_muon = {param for group in optimizer.param_groups if group["use_muon"] for param in group["params"]}
    assert model.transformer.h[0].mlp.c_fc.weight in by_muon
    assert model.transformer.wte.weight not in by_muon


def test_another_optimizer_in_its_place_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has put an optimizer in its place"):
        trained(tmp_path, optim="ravine_lion", optimizer=lambda model, _: torch.optim.SGD(model.parameters()))


def test_prodigys_step_size_is_logged_and_the_doctor_reports(tmp_path, capsys):
    page = tmp_path / "doctor.html"
    settings = {"learning_rate": 0.5, "lr_scheduler_type": "constant", "optim_args": f"d0=1e-3,doctor={page}"}
    trainer = trained(tmp_path, optim="ravine_prodigy", **settings)
    assert logged(trainer, "effective_lr")[-1] == 0.5 * trainer.optimizer.param_groups[0]["d"]
    assert "Prodigy, 6 steps" in capsys.readouterr().out
    assert "Prodigy, 6 steps" in page.read_text()


BY_NAME = {"optim": "ravine_schedule_free_adamw"}
BY_CALL = {"optimizer": lambda model, args: ravine.for_trainer("schedule_free_adamw", model, args)}


@pytest.mark.parametrize("way", [BY_NAME, BY_CALL], ids=["name", "for_trainer"])
def test_schedule_free_saves_the_average(way, tmp_path):
    from schedulefree import AdamWScheduleFree

    def peer(model, args):
        return AdamWScheduleFree(model.parameters(), lr=2e-3)

    theirs = trained(tmp_path / "peer", tiny_gpt().double(), optimizer=peer, save_strategy="no")
    unaveraged = weights(theirs.model)
    theirs.optimizer.eval()
    ours = trained(tmp_path, tiny_gpt().double(), **way)
    saved = weights(GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-6", dtype=torch.float64))
    assert (saved - weights(theirs.model)).norm() < 1e-3 * (unaveraged - weights(theirs.model)).norm()
    resumed = trained(tmp_path / "resumed", tiny_gpt().double(), tmp_path / "checkpoint-3", **way)
    assert torch.equal(weights(resumed.model), weights(ours.model))
    assert torch.equal(weights(pickle.loads(pickle.dumps(copy.deepcopy(ours.model)))), saved)


@pytest.mark.parametrize("name", ["lion8bit", "muon"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_adapters_that_trl_adds_are_trained_either_way(name, tmp_path):
    def adapters(folder, by_name, resume=None):
        model, optim = tiny_gpt(), f"ravine_{name}" if by_name else "adamw_torch"
        args = SFTConfig(
            str(folder), optim=optim, adam_beta2=0.99, gradient_checkpointing=False, max_length=32, **SHORT
        )
        SFTTrainer(
            model,
            args,
            train_dataset=Dataset.from_dict({"text": TEXTS}),
            processing_class=byte_tokenizer(),
            peft_config=LoraConfig(r=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True),
            optimizers=(None if by_name else ravine.for_trainer(name, model, args), None),
        ).train(resume_from_checkpoint=resume)
        return load_file(folder / "checkpoint-6/adapter_model.safetensors")

    named, called = adapters(tmp_path / "name", True), adapters(tmp_path / "call", False)
    resumed = adapters(tmp_path / "resumed", False, str(tmp_path / "call/checkpoint-3"))
    assert all(each.any() for each in called.values())
    assert all(
        torch.equal(named[key], each) and torch.equal(resumed[key], each) for key, each in called.items()
    )


def test_a_layer_that_is_unfrozen_too_late_is_reported(tmp_path):
    model = tiny_gpt()
    model.transformer.wpe.requires_grad_(False)
    model.register_forward_pre_hook(lambda *_: model.transformer.wpe.requires_grad_(True) and None)
    with pytest.warns(RuntimeWarning, match="1 trainable parameter.*transformer.wpe.weight"):
        trained(tmp_path, model, optim="ravine_lion")


def test_importing_ravine_patches_nothing_and_the_launcher_loads_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs too')")
    light = "import sys; print('torch' in sys.modules, 'wrapt' in sys.modules)"
    output = command("ravine", "run", sys.executable, "-c", light, folder=tmp_path, PYTHONPATH=str(tmp_path))
    assert output.splitlines()[-2:] == ["theirs too", "False True"]
    plain = "import sys, ravine; print('wrapt' in sys.modules, 'transformers' in sys.modules)"
    assert command(sys.executable, "-c", plain, folder=tmp_path).split() == ["False", "False"]


def sft_config(folder):
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return SHORT | {
        "model_name_or_path": save_tiny_llama(folder / "model"),
        "dataset_name": str(folder / "data"),
        "optim": "ravine_lion8bit",
        "optim_args": "caution=true",
        "gradient_checkpointing": False,
    }


@pytest.mark.exhaustive
def test_trl_sft_from_its_yaml(tmp_path):
    config = sft_config(tmp_path) | {"use_peft": True, "lora_r": 64, "lora_dropout": 0.0}

    def train(output, checkpoint):
        resume = {"resume_from_checkpoint": str(checkpoint)} if checkpoint else {}
        path = yaml_file(tmp_path / "sft.yaml", config | resume | {"output_dir": str(output)})
        command(
            "ravine", "run", "trl", "sft", "--config", path, folder=tmp_path, HF_HOME=str(tmp_path / "cache")
        )

    group = assert_learns_and_resumes(train, tmp_path, "Lion")["param_groups"][0]
    assert (group["state_format"], group["caution"], group["betas"]) == ("8bit", True, (0.9, 0.99))


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [pytest.param("ddp", marks=pytest.mark.exhaustive), "fsdp2"])
def test_two_processes_train_as_one_and_resume(mode, tmp_path):
    script = Path(__file__).with_name("train_on_ranks.py")
    launcher = [
        "torchrun",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command("ravine", "run", *launcher, script, mode, folder=tmp_path, PYTHONPATH=str(script.parents[1]))
    import train_on_ranks

    alone = train_on_ranks.train(tmp_path / "alone", "alone")
    whole, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole", "resumed"))
    assert torch.equal(resumed, whole)
    assert (whole - alone).norm() < 0.02 * (alone - weights(tiny_gpt())).norm()


def test_another_packages_optimizer_is_fused_from_the_config_and_resumes(tmp_path):
    def peer(model, args):
        return pytorch_optimizer.DiffGrad(model.parameters(), lr=2e-3, betas=(0.8, 0.9))

    named = {"optim": "ravine_fused", "optim_args": "optimizer=pytorch_optimizer.DiffGrad,betas=0.8,0.9"}
    ours, theirs = trained(tmp_path / "ours", **named), trained(tmp_path / "theirs", optimizer=peer)
    resumed = trained(tmp_path / "resumed", resume=tmp_path / "ours/checkpoint-3", **named)
    assert ours.optimizer.optimizer._fusion.store.clock.steps == 6
    assert_follows([weights(ours.model)], [weights(theirs.model)], [weights(tiny_gpt())], 1e-3, flips=0.01)
    assert torch.equal(weights(resumed.model), weights(ours.model))
    assert logged(ours, "effective_lr")
