"""LLaMA-Factory from its YAML. Run by `make test-llamafactory`."""

import json

import pytest
import torch
from commands import command, yaml_file
from language_model import (
    TEXTS,
    assert_has_the_groups_of,
    assert_learns_and_resumes,
    save_tiny_llama,
    weights,
)
from peft import LoraConfig
from transformers import LlamaForCausalLM

import ravine


@pytest.fixture
def config(tmp_path):
    (tmp_path / "data").mkdir()
    rows = [{"instruction": text.partition(" is")[0], "input": "", "output": text} for text in TEXTS]
    (tmp_path / "data/sums.json").write_text(json.dumps(rows))
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"sums": {"file_name": "sums.json"}}))
    # It imports torchaudio, which text does not need and which does not load beside a CPU build of torch.
    (tmp_path / "torchaudio.py").write_text("")
    return {
        "model_name_or_path": save_tiny_llama(tmp_path / "model"),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "sums",
        "template": "empty",
        "cutoff_len": 64,
        "per_device_train_batch_size": 4,
        "learning_rate": 2e-3,
        "weight_decay": 0.1,
        "lr_scheduler_type": "constant",
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "use_cpu": True,
        "report_to": "none",
    }


def train(folder, config, *launcher):
    path = yaml_file(folder / "sft.yaml", config)
    command(
        *launcher,
        "llamafactory-cli",
        "train",
        path,
        folder=folder,
        PYTHONPATH=str(folder),
        HF_HOME=str(folder / "cache"),
    )


@pytest.mark.parametrize("lora", [{}, {"finetuning_type": "lora", "lora_rank": 64, "loraplus_lr_ratio": 4.0}])
def test_trains_and_resumes_with_the_groups_that_from_config_makes(lora, config, tmp_path):
    config |= {"optim": "ravine_lion8bit", "optim_args": "caution=true"} | lora

    def run(output, checkpoint):
        changes = {"output_dir": str(output), "resume_from_checkpoint": checkpoint and str(checkpoint)}
        train(tmp_path, config | changes, "ravine", "run")

    saved = assert_learns_and_resumes(run, tmp_path, "Lion", f"{'adapter_' * bool(lora)}model.safetensors")
    assert_has_the_groups_of(saved, config, LoraConfig(r=64, target_modules="all-linear") if lora else None)


def test_use_muon_is_read_as_the_rule_that_it_builds(config):
    from llamafactory.third_party.muon import Muon

    models = [LlamaForCausalLM.from_pretrained(config["model_name_or_path"]) for _ in range(2)]
    start, named = weights(models[0]), dict(models[1].named_parameters())
    hidden = [named.pop(name) for name in list(named) if "proj" in name]
    theirs = Muon(2e-3, 0.1, hidden, adamw_params=list(named.values()), adamw_betas=(0.9, 0.999))
    for model, optimizer in zip(
        models, (ravine.from_config(config | {"use_muon": True}, models[0]), theirs), strict=True
    ):
        torch.manual_seed(0)
        for _ in range(3):
            for param in model.parameters():
                param.grad = torch.randn_like(param)
            optimizer.step()
    # Its matrix products are in bf16.
    assert (weights(models[0]) - weights(models[1])).norm() < 0.03 * (weights(models[1]) - start).norm()
