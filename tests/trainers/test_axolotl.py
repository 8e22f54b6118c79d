"""Axolotl from its YAML. Run by `make test-axolotl`."""

import json

import pytest
from commands import command, yaml_file
from language_model import TEXTS, assert_has_the_groups_of, assert_learns_and_resumes, save_tiny_llama
from peft import LoraConfig

QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


def axolotl_config(folder):
    (folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return {
        "base_model": save_tiny_llama(folder / "model"),
        "plugins": ["ravine.AxolotlPlugin"],
        "optimizer": "ravine_lion8bit",
        "optim_args": {"caution": True},
        "learning_rate": 2e-3,
        "lr_scheduler": "constant",
        "datasets": [{"path": str(folder / "texts.jsonl"), "type": "completion", "ds_type": "json"}],
        "dataset_prepared_path": str(folder / "prepared"),
        "dataset_num_proc": 1,
        "sequence_len": 32,
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "bf16": False,
    }


LORA = {"adapter": "lora", "lora_r": 64, "lora_alpha": 64, "lora_dropout": 0.0, "lora_target_linear": True}
# Its own LoRA kernels need a GPU.
LORA |= dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel"], False)
PARTS = {"embedding_lr_scale": 0.5, "lr_groups": [{"name": "mlp", "modules": ["mlp"], "lr": 1e-3}]}


@pytest.mark.parametrize("settings", [LORA | {"loraplus_lr_ratio": 4}, PARTS | {"weight_decay": 0.1}])
def test_trains_and_resumes_with_the_groups_that_from_config_makes(settings, tmp_path):
    config = axolotl_config(tmp_path) | settings

    def train(output, checkpoint):
        changes = {"output_dir": str(output), "resume_from_checkpoint": checkpoint and str(checkpoint)}
        path = yaml_file(tmp_path / "axolotl.yaml", config | changes)
        words = ["axolotl", "train", path, "--launcher", "python"]
        command(*words, folder=tmp_path, HF_HOME=str(tmp_path / "cache"), **QUIET)

    is_lora = "adapter" in config
    saved = assert_learns_and_resumes(train, tmp_path, "Lion", f"{'adapter_' * is_lora}model.safetensors")
    assert_has_the_groups_of(
        saved, config, LoraConfig(r=64, target_modules="all-linear") if is_lora else None
    )
