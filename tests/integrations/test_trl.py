"""TRL's SFT and GRPO trainers, through save and resume."""

import pytest
import torch
from datasets import Dataset
from language_model import ON_CPU, TEXTS, byte_tokenizer, logged, tiny_gpt, weights
from peft import LoraConfig, get_peft_model
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import ravine

COMMON = ON_CPU | {"gradient_checkpointing": False, "adam_beta2": 0.99, "lr_scheduler_type": "constant"}


def run_sft(folder, resume=None):
    model = get_peft_model(
        tiny_gpt(), LoraConfig(r=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    )
    args = SFTConfig(folder, max_steps=8, save_steps=4, learning_rate=3e-3, max_length=32, **COMMON)
    trainer = SFTTrainer(
        model,
        args,
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        processing_class=byte_tokenizer(),
        optimizers=(ravine.for_trainer("lion8bit", model, args), None),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_sft_of_a_lora_learns_and_resumes(tmp_path):
    whole = run_sft(str(tmp_path / "whole"))
    resumed = run_sft(str(tmp_path / "resumed"), str(tmp_path / "whole/checkpoint-4"))
    assert logged(whole, "loss")[-1] < logged(whole, "loss")[0] - 0.1
    assert torch.equal(weights(resumed.model), weights(whole.model))


def share_of_letters(completions, **_):
    return [sum(char.isascii() and char.isalpha() for char in text) / 8 for text in completions]


def run_grpo(folder, resume=None):
    model = tiny_gpt()
    sampling = {"per_device_train_batch_size": 32, "num_generations": 16, "max_completion_length": 8}
    args = GRPOConfig(folder, max_steps=16, save_steps=12, learning_rate=3e-3, **sampling, **COMMON)
    trainer = GRPOTrainer(
        model,
        share_of_letters,
        args,
        train_dataset=Dataset.from_dict({"prompt": [text[:2] for text in TEXTS]}),
        processing_class=byte_tokenizer(),
        optimizers=(ravine.for_trainer("lion", model, args), None),
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_grpo_raises_the_reward_and_resumes(tmp_path):
    whole = run_grpo(str(tmp_path / "whole"))
    resumed = run_grpo(str(tmp_path / "resumed"), str(tmp_path / "whole/checkpoint-12"))
    assert logged(whole, "reward")[-1] > logged(whole, "reward")[0] + 0.1
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("arguments", [SFTConfig, GRPOConfig])
def test_saved_arguments_are_a_config(arguments, tmp_path):
    args = arguments(str(tmp_path), optim="lion_8bit", learning_rate=3e-6, weight_decay=0.2, **COMMON)
    (tmp_path / "args.json").write_text(args.to_json_string())
    for source in (tmp_path / "args.json", vars(args)):
        optimizer = ravine.from_config(source, tiny_gpt())
        assert type(optimizer) is ravine.Lion
        settings = [(group["lr"], group["betas"], group["weight_decay"]) for group in optimizer.param_groups]
        assert settings == [(3e-6, (0.9, 0.99), 0.2), (3e-6, (0.9, 0.99), 0)]
