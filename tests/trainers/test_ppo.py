"""TRL 1.12, the last with PPO. Run by `make test-ppo`. Its trainer saves, but cannot resume."""

import torch
from datasets import Dataset
from language_model import ON_CPU, TEXTS, byte_tokenizer, tiny_gpt, weights
from transformers import GPT2ForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer

import ravine


def scorer():
    config = tiny_gpt().config
    config.num_labels = 1
    return GPT2ForSequenceClassification(config)


def test_policy_and_value_model_train_by_name(tmp_path):
    ravine.patch_trainers()
    sizes = {
        "total_episodes": 16,
        "per_device_train_batch_size": 8,
        "response_length": 4,
        "num_ppo_epochs": 2,
    }
    args = PPOConfig(
        str(tmp_path),
        optim="ravine_lion8bit",
        learning_rate=1e-3,
        num_sample_generations=0,
        gradient_checkpointing=False,
        save_steps=2,
        **sizes | ON_CPU,
    )
    tokenizer, policy, value = byte_tokenizer(), tiny_gpt(), scorer()
    prompts = Dataset.from_dict({"input_ids": tokenizer([text[:6] for text in TEXTS])["input_ids"]})
    before = weights(policy), weights(value)
    trainer = PPOTrainer(args, tokenizer, policy, tiny_gpt(), scorer(), prompts, value, eval_dataset=prompts)
    trainer.train()
    assert not torch.equal(weights(policy), before[0])
    assert not torch.equal(weights(value), before[1])
    assert "effective_lr" in trainer.state.log_history[-1]
    saved = torch.load(tmp_path / "checkpoint-2/optimizer.pt", weights_only=True)
    assert (saved["param_groups"][0]["ravine_rule"], saved["param_groups"][0]["state_format"]) == (
        "Lion",
        "8bit",
    )
    trainer.optimizer.load_state_dict(saved)
