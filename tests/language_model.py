"""A random two-layer GPT-2 over bytes, and arguments that train it in a moment."""

import json

import torch
from datasets import Dataset
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import ravine

TEXTS = [f"{a} times {b} is {a * b}." for a in range(11, 19) for b in range(11, 15)]
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}


def byte_tokenizer():
    vocabulary = {
        char: index for index, char in enumerate(["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def tiny_gpt():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    shape = {"vocab_size": 257, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, **ends, **no_dropout))


def token_dataset():
    tokens = byte_tokenizer()(TEXTS)["input_ids"]
    return Dataset.from_dict({"input_ids": tokens, "labels": tokens})


def weights(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def save_tiny_llama(folder):
    """For the tools that load a model by its path."""
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    LlamaForCausalLM(
        LlamaConfig(vocab_size=257, max_position_embeddings=64, **shape, **ends)
    ).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_learns_and_resumes(train, folder, rule, weights_file="adapter_model.safetensors"):
    """`train(output, checkpoint)` runs a tool that is built on Trainer for 6 steps, and saves after 3."""
    whole, resumed = folder / "whole", folder / "resumed"
    train(whole, None)
    train(resumed, whole / "checkpoint-3")
    log = json.loads((whole / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert log[-1]["loss"] < log[0]["loss"]
    assert all(each["effective_lr"] > 0 and each["grad_norm"] > 0 for each in log[:-1])
    half, end, again = (
        load_file(each / weights_file)
        for each in (whole / "checkpoint-3", whole / "checkpoint-6", resumed / "checkpoint-6")
    )
    assert not any(torch.equal(half[name], end[name]) for name in end)
    assert all(torch.equal(again[name], end[name]) for name in end)
    saved = torch.load(resumed / "checkpoint-6/optimizer.pt", weights_only=True)
    assert {group["ravine_rule"] for group in saved["param_groups"]} == {rule}
    return saved


def assert_has_the_groups_of(saved, config, lora=None):
    """The tool has made the groups of the checkpoint `saved`, and from_config makes them from the
    YAML alone."""
    model = LlamaForCausalLM.from_pretrained(config.get("base_model") or config["model_name_or_path"])
    if lora:
        from peft import get_peft_model

        model = get_peft_model(model, lora)
    optimizer = ravine.from_config(config, model)

    def summary(groups):
        keys = ("weight_decay", "betas", "state_format", "caution")
        return [
            (len(each["params"]), each.get("initial_lr", each["lr"]), *map(each.get, keys)) for each in groups
        ]

    assert summary(optimizer.param_groups) == summary(saved["param_groups"])
    optimizer.load_state_dict(saved)
