"""What each tool would build from a config, and the files that are no tool's."""

import pytest
import yaml
from config_support import names_by_group
from torch import nn

import ravine
from ravine._config.reading import read_config

SDXL_LORA = ["lora_te1_mlp", "lora_te2_mlp", "lora_unet_mid"]
SDXL = ["text_encoder", "text_encoder_2", "unet"]


def rates(text, parts):
    """The lr of each part of a model, where a LoRA's is that of its down and its up matrix."""
    model = nn.ModuleDict(
        {
            part: nn.ModuleDict(
                {
                    name: nn.Linear(2, 2, bias=False)
                    for name in (["lora_down", "lora_up"] if "lora" in part else ["w"])
                }
            )
            for part in parts
        }
    )
    optimizer = ravine.from_config(yaml.safe_load(text), model)
    found = {
        name: group["lr"]
        for names, group in zip(names_by_group(model, optimizer), optimizer.param_groups, strict=True)
        for name in names
    }
    return [found.get(name) for name, _ in model.named_parameters()]


@pytest.mark.parametrize(
    ("text", "parts", "expected"),
    [
        ("learning_rate_te1: 3, learning_rate_te2: 2", SDXL, [3, 2, 1]),
        ("learning_rate_te: 5, learning_rate_te1: 3, learning_rate_te2: 0", SDXL, [3, None, 1]),
        ("learning_rate_te: 5, learning_rate_te1: 3, learning_rate_te2: 2", ["text_encoder", "unet"], [5, 1]),
        ("text_encoder_lr: [3, 2]", SDXL_LORA, [3, 3, 2, 2, 1, 1]),
        ("text_encoder_lr: 3, learning_rate_te1: 9, unet_lr: 4", SDXL_LORA, [3, 3, 3, 3, 4, 4]),
        ("additional_parameters: '--text_encoder_lr 3 2'", SDXL_LORA, [3, 3, 2, 2, 1, 1]),
        ("text_encoder_lr: [3, 2]", ["lora_te1_a", "lora_te3_a"], [3, 3, 2, 2]),
        ("text_encoder_lr: 3, t5xxl_lr: 2", ["lora_te1_a", "lora_te3_a"], [3, 3, 2, 2]),
        ("text_encoder_lr: 3, t5xxl_lr: 0", ["lora_te1_a", "lora_te3_a"], [3, 3, 3, 3]),
        ("network_args: [loraplus_lr_ratio=16], text_encoder_lr: 2", SDXL_LORA, [2, 32, 2, 32, 1, 16]),
        (
            "network_args: [loraplus_lr_ratio=16, loraplus_text_encoder_lr_ratio=4]",
            SDXL_LORA,
            [1, 4, 1, 4, 1, 16],
        ),
        ("loraplus_unet_lr_ratio: 8, loraplus_lr_ratio: 0", SDXL_LORA, [1, 1, 1, 1, 1, 8]),
        ("network_args: [loraplus_lr_ratio=16]", ["lora_block"], [1, 16]),
    ],
)
def test_kohyas_rates_for_each_part(text, parts, expected):
    assert rates(f"{{optimizer_type: AdamW, learning_rate: 1, {text}}}", parts) == expected


@pytest.mark.parametrize(
    ("text", "dialect", "rule", "expected"),
    [
        (
            "{stage: sft, learning_rate: 1.0e-5, use_muon: true}",
            "llama-factory",
            "Muon",
            {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0},
        ),
        ("{stage: dpo, do_train: true, use_galore: false}", "llama-factory", "AdamW", {"lr": 5e-5}),
        (
            "{base_model: x, optimizer: muon, learning_rate: 0.02}",
            "axolotl",
            "Muon",
            {"adjust_lr_fn": "match_rms_adamw"},
        ),
        ("{optim: adam, train_steps: 10}", "opennmt", "Adam", {"max_grad_norm": 5}),
        (
            "{optimizer: {_component_: torch.optim.AdamW, lr: 2e-5, fused: true}, seed: 1}",
            "torchtune",
            "AdamW",
            {"lr": 2e-5, "weight_decay": 0.01},
        ),
        ("{optimizer: {_component_: ravine.Adafactor}}", "torchtune", "Adafactor", {"relative_step": True}),
        (
            "{model: {optimizer: {_target_: ravine.Lion8bit, _partial_: true, lr: 1e-4}}}",
            "hydra",
            "Lion",
            {"state_format": "8bit"},
        ),
        ("{_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9}", "hydra", "SGD", {"momentum": 0.9}),
        (
            "{optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.5}}}",
            "lightning",
            "Adam",
            {"lr": 0.5},
        ),
        (
            "{optimizer: {type: Lamb, params: {lr: 0.002, max_coeff: 0.3}}}",
            "deepspeed",
            "Lamb",
            {"max_trust_ratio": 0.3, "min_trust_ratio": 0.01, "eps": 1e-8},
        ),
        (
            "{optimizer: {type: Adam, params: {weight_decay: 0.1}}}",
            "deepspeed",
            "Adam",
            {"decoupled_weight_decay": True},
        ),
        (
            "{optimizer: {name: AdamW, beta1: 0.8}}",
            "torchtitan",
            "AdamW",
            {"lr": 8e-4, "betas": (0.8, 0.95), "weight_decay": 0.1},
        ),
        ("{optimizer: {name: AdamW}, max_duration: 1ep}", "llm-foundry", "AdamW", {"weight_decay": 0.01}),
        ("{num_train_epochs: 1, dataset_name: x, beta: 0.1}", "transformers", "AdamW", {"lr": 1e-6}),
        ("{num_train_epochs: 1, dataset_name: x, packing: true}", "transformers", "AdamW", {"lr": 2e-5}),
        (
            "{num_train_epochs: 1, learning_rate: 1, adam_weight_decay: 0.2}",
            "transformers",
            "AdamW",
            {"weight_decay": 0.2},
        ),
        (
            "{pretrained_model_name_or_path: x, use_8bit_adam: true, learning_rate: 1,"
            " adam_weight_decay: 0.2, adam_beta2: 0.9}",
            "diffusers",
            "AdamW",
            {"weight_decay": 0.2, "betas": (0.9, 0.9), "state_format": "8bit"},
        ),
    ],
)
def test_is_read_as_its_tool_reads_it(text, dialect, rule, expected):
    config = read_config(yaml.safe_load(text))
    assert (config.dialect, config.rule.__name__) == (dialect, rule)
    assert {key: config.values[key] for key in expected} == expected


def test_trainers_dialect_reads_the_tools_that_are_built_on_it():
    assert (
        read_config({"stage": "sft", "learning_rate": 1e-5, "use_muon": True}, "transformers").rule
        is ravine.Muon
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{stage: sft, learning_rate: 1.0e-5, use_badam: true}", "use_badam asks for BAdam"),
        ("{stage: sft, learning_rate: 1, use_muon: true, loraplus_lr_ratio: 4}", "drops use_muon"),
        ("{base_model: x, optimizer: flash_lion, learning_rate: 1}", "The nearest is 'lion_8bit'"),
        ("{base_model: x, optimizer: adamw_torch}", "axolotl has no default"),
        ("{optim: adamw_torch, learning_rate: 1, vision_tower_lr: 0.1}", "vision_tower_lr asks for a rate"),
        ("{optimizer_type: Lion, network_args: ['down_lr_weight=sine']}", "a rate for each block"),
        ("{optimizer_type: Lion, block_lr: '1,2'}", "a rate for each block"),
        ("{num_train_epochs: 1, dataset_name: x}", "does not show which trainer"),
        (
            "{optim: lion_8bit, do_train: true, deepspeed: {optimizer: {type: AdamW}}}",
            "takes the place of 'lion_8bit'",
        ),
        ("{optimizer: {type: AdamW, params: {lr: auto}}}", 'lr is "auto"'),
        ("{optimizer: {type: AdamW, lr: 1}}", r"as a mapping under optimizer\.params"),
        ("{optimizer: {_target_: this.Lion, lr: 1}}", "Unknown optimizer 'this.Lion'"),
        ("{optimizer_type: Lion, optimizer_args: [doctor=maybe]}", "doctor must be true, false or a file"),
        # Other tools' configs, and files that train nothing.
        ("{optimizer: AdamW, lr: 1, mosaic: 1.0}", "Cannot tell which tool"),
        ("{optimizer: {name: adamw, lr: 1}, model: {d_model: 8}}", "Cannot tell which tool"),
        ("{optimizer: {type: Adam, params: {lr: 1}}, pipe-parallel-size: 1, steps_per_print: 1}", "GPT-NeoX"),
        ("{log_history: [{learning_rate: 1}], num_train_epochs: 1}", "state that Trainer saves"),
        ("{model_name_or_path: x, template: y, finetuning_type: lora}", "no optimizer settings"),
        ("{save_data: x, src_vocab: y}", "no optimizer settings"),
        ("{job: extract, config: {process: [{type: lora}]}}", "no optimizer settings"),
        ("{pretrained_model_name_or_path: x}", "no optimizer settings"),
    ],
)
def test_is_refused_with_the_key_or_the_reason(text, message):
    with pytest.raises(ValueError, match=message):
        read_config(yaml.safe_load(text))
