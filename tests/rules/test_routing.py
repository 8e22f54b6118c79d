"""Which parameters of a module the matrix rules take, and as which matrices."""

import re

import pytest
import torch
import transformers
from table import assert_equal, through_a_file, train
from torch import nn

import ravine

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 48}
EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
# By the end of a parameter's name.
ARCHITECTURES = {
    "gpt2": (SIZES, {"c_attn.weight": "3 of 32 x 32", "wpe.weight": "AdamW", "c_fc.weight": "1 of 32 x 128"}),
    "llama": (GROUPED, {"k_proj.weight": "1 of 16 x 32", "down_proj.weight": "1 of 32 x 48"}),
    "phi3": (
        GROUPED,
        {"qkv_proj.weight": "1 of 32 x 32, 2 of 16 x 32", "gate_up_proj.weight": "2 of 48 x 32"},
    ),
    "gpt_neox": (SIZES | {"intermediate_size": 48}, {"query_key_value.weight": "12 of 8 x 32"}),
    "bloom": (SIZES, {"query_key_value.weight": "12 of 8 x 32"}),
    "falcon": (SIZES, {"query_key_value.weight": "6 of 8 x 32"}),
    "gpt_bigcode": (SIZES, {"c_attn.weight": "1 of 32 x 32, 2 of 8 x 32"}),
    "mpt": (SIZES, {"Wqkv.weight": "3 of 32 x 32"}),
    "mixtral": (EXPERTS, {"experts.gate_up_proj": "8 of 48 x 32", "experts.down_proj": "4 of 32 x 48"}),
    "qwen3_moe": (
        GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {"experts.gate_up_proj": "8 of 16 x 32"},
    ),
    "llama4_text": (
        EXPERTS | {"head_dim": 8, "intermediate_size_mlp": 48},
        {"experts.gate_up_proj": "8 of 32 x 48"},
    ),
    "gpt_oss": (
        EXPERTS | {"head_dim": 8},
        {"experts.gate_up_proj": "4 of 32 x 96", "gate_up_proj_bias": "AdamW"},
    ),
    "mamba": (
        {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1},
        {"A_log": "AdamW", "conv1d.weight": "AdamW", "in_proj.weight": "1 of 128 x 32"},
    ),
    "rwkv": (
        {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2},
        {"time_mix_key": "AdamW", "attention.key.weight": "1 of 32 x 32"},
    ),
    "bert": (
        SIZES | {"is_decoder": True, "intermediate_size": 48},
        {"position_embeddings.weight": "AdamW", "query.weight": "1 of 32 x 32"},
    ),
}


def tiny(kind):
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **ARCHITECTURES[kind][0])
    )


def treatments(optimizer, model):
    rows = (re.split(" {2,}", line) for line in optimizer.routing(model).splitlines())
    return {row[0]: row[-1].removeprefix(f"{optimizer._rule.name}: ") for row in rows}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_transformers_architectures(kind):
    model = tiny(kind)
    found = treatments(optimizer := ravine.Muon(model), model)
    for ending, expected in ARCHITECTURES[kind][1].items():
        assert {each for name, each in found.items() if name.endswith(ending)} == {expected}, ending
    assert {found[name] for name, param in model.named_parameters() if 100 in param.shape} == {"AdamW"}
    assert [group["use_muon"] for group in optimizer.param_groups] == [True, False]
    assert treatments(ravine.create("muon", model, no_decay=True), model) == found
    assert all(param.isfinite().all() for param in train(optimizer, 1))


def with_value_head():
    torch.manual_seed(0)
    return nn.ModuleDict({"policy": tiny("llama"), "critic": nn.Linear(32, 2)})


def test_a_value_head_does_not_hide_the_output_layer():
    found = treatments(ravine.Muon(model := with_value_head()), model)
    assert found["policy.lm_head.weight"] == found["critic.weight"] == "AdamW"


def test_a_convolution_is_no_stack_even_beside_experts_of_its_shape():
    experts = nn.ParameterDict({"weight": torch.randn(4, 32, 64)})
    model = nn.ModuleDict(
        {
            "conv": nn.Conv1d(32, 4, 64),
            "experts": experts,
            "attention": nn.MultiheadAttention(8, 2),
            "out": nn.Linear(4, 4),
        }
    )
    found = treatments(ravine.Muon(model), model)
    assert (found["conv.weight"], found["experts.weight"]) == ("1 of 4 x 2048", "4 of 32 x 64")
    assert found["attention.in_proj_weight"] == "3 of 8 x 8"


@pytest.mark.parametrize("no_decay", [False, True])
def test_a_checkpoint_with_the_first_releases_routing_goes_on_as_it_was(no_decay):
    model, resumed = with_value_head(), with_value_head()
    named = dict(model.named_parameters())
    hidden = [name for name in named if "_proj" in name or "lm_head" in name]  # the fault of that release
    others = [name for name in named if name not in hidden]
    parts = [
        hidden,
        *(
            [[n for n in others if (named[n].ndim == 1) == each] for each in (False, True)]
            if no_decay
            else [others]
        ),
    ]
    earlier = ravine.Muon(
        [{"params": [named[name] for name in part], "use_muon": part is hidden} for part in parts]
    )
    train(earlier, 2)
    resumed.load_state_dict(model.state_dict())
    optimizer = ravine.create("muon", resumed, no_decay=no_decay)
    with pytest.warns(UserWarning, match="sent other parameters to Muon"):
        optimizer.load_state_dict(through_a_file(earlier.state_dict()))
    assert_equal(train(optimizer, range(2, 4)), train(earlier, range(2, 4)))


@pytest.mark.parametrize(
    ("config", "rule", "options", "projected"),
    [
        (
            {
                "optim": "galore_adamw_8bit",
                "optim_target_modules": ["q_proj", r".*\.mlp\.up.*"],
                "optim_args": "rank=4, scale=0.5",
                "num_train_epochs": 1,
            },
            ravine.GaLore,
            {"rank": 4, "scale": 0.5, "update_proj_gap": 200, "state_format": "8bit"},
            2,
        ),
        (
            {"optim": "apollo_adamw", "optim_target_modules": "all-linear", "num_train_epochs": 1},
            ravine.APOLLO,
            {"rank": 128, "scale": 1.0},
            8,
        ),
        (
            {"stage": "sft", "use_galore": True, "galore_rank": 8, "galore_target": "mlp"},
            ravine.GaLore,
            {"rank": 8, "scale": 2.0, "eps": 1e-8},
            3,
        ),
        (
            {"stage": "sft", "use_apollo": True, "apollo_scale_type": "tensor"},
            ravine.APOLLO,
            {"rank": 16, "scale": 32.0, "scale_type": "tensor"},
            7,
        ),
    ],
)
def test_low_rank_rules_from_configs(config, rule, options, projected):
    optimizer = ravine.from_config(config | {"learning_rate": 1e-4}, model := tiny("llama"))
    assert type(optimizer) is rule
    assert {name: optimizer.defaults[name] for name in options} == options
    assert sum(each != "AdamW" for each in treatments(optimizer, model).values()) == projected


def test_targets_that_match_nothing_are_refused():
    with pytest.raises(ValueError, match="matches no linear layer"):
        ravine.GaLore(tiny("llama"), target_modules=["attention(", "ffn"])
