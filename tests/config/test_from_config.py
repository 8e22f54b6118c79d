import pytest
import torch
import yaml
from config_support import SAMPLES, assert_trains_alike, names_by_group, small_model, train
from lion_pytorch import Lion
from torch import nn

import ravine

MISPLACED_OPTION = """
optimizer:
  name: decoupled_lionw
  lr: 3e-4
  betas: [0.9, 0.95]
  outlier_threshold: 8
"""


@pytest.mark.parametrize("path", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
@pytest.mark.filterwarnings("error")
def test_each_sample_builds_and_trains(path):
    model = small_model(torch.float32)
    before = model.hidden.weight.clone()
    assert train(model, ravine.from_config(path, model), steps=2).isfinite().all()
    assert not torch.equal(model.hidden.weight, before)


def test_an_option_of_another_rule_is_named_with_its_owners(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(MISPLACED_OPTION)
    with pytest.raises(ValueError, match=r"'outlier_threshold'. It belongs to adalr_lion and clip_lion"):
        ravine.from_config(path, small_model())
    path.write_text(MISPLACED_OPTION.replace("  outlier_threshold: 8\n", ""))
    assert_trains_alike(
        lambda model: ravine.from_config(path, model),
        lambda model: Lion(model.parameters(), lr=3e-4, betas=(0.9, 0.95)),
    )


def test_param_groups_and_disable_grad_work_as_in_llm_foundry():
    model = small_model()
    optimizer = ravine.from_config(SAMPLES / "llm_foundry.yaml", model)
    assert names_by_group(model, optimizer) == [
        ["embed.weight", "hidden.weight", "head.weight"],
        ["norm.weight", "norm.bias"],
        ["hidden.bias", "head.bias"],
    ]
    settings = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert settings == [(1e-4, 1e-6), (2e-4, 0), (1e-4, 0)]
    assert [name for name, param in model.named_parameters() if not param.requires_grad] == ["embed.weight"]


def test_a_pattern_that_takes_nothing_keeps_its_group_and_is_reported():
    config = {"optimizer": {"name": "lion", "param_groups": [{"param_str_match": "wte", "lr": 1}]}}
    with pytest.warns(UserWarning, match="'wte' takes no parameter"):
        optimizer = ravine.from_config(config, small_model())
    assert [len(group["params"]) for group in optimizer.param_groups] == [7, 0]


def test_a_refused_config_freezes_nothing():
    model = small_model()
    with pytest.raises(ValueError, match="esterov"):
        ravine.from_config({"optimizer": {"name": "sgd", "nesterov": True, "disable_grad": "embed"}}, model)
    assert all(param.requires_grad for param in model.parameters())


def test_patterns_need_the_module():
    with pytest.raises(TypeError, match="param_groups needs the model"):
        ravine.from_config(SAMPLES / "llm_foundry.yaml", small_model().parameters())


def test_trainers_config_spares_biases_and_norms():
    model = small_model()
    optimizer = ravine.from_config(SAMPLES / "trainer.yaml", model)
    assert names_by_group(model, optimizer)[0] == ["embed.weight", "hidden.weight", "head.weight"]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.05, 0]


KOHYA_RATES = {"optimizer_type": "AdamW", "learning_rate": 1e-3, "unet_lr": 1e-4, "text_encoder_lr": 5e-5}


@pytest.mark.parametrize(
    ("parts", "changes", "expected"),
    [
        (["unet", "vae", "text_encoder_2"], {}, {"text_encoder_2": 5e-5, "unet": 1e-4, "vae": 1e-3}),
        (["lora_unet_mid", "lora_te1_mlp"], {}, {"lora_te1_mlp": 5e-5, "lora_unet_mid": 1e-4}),
        (["transformer", "text_encoder"], {}, {"text_encoder": 5e-5, "transformer": 1e-4}),
        (["unet", "text_encoder"], {"unet_lr": None}, {"text_encoder": 5e-5, "unet": 1e-3}),
        (["unet", "text_encoder"], {"text_encoder_lr": 0}, {"unet": 1e-4}),
        (["unet", "text_encoder"], {"text_encoder_lr": 0, "unet_lr": None}, {"unet": 1e-3}),
    ],
)
def test_parts_of_a_diffusion_model_get_their_rates(parts, changes, expected):
    model = nn.ModuleDict({part: nn.Linear(2, 2, bias=False) for part in parts})
    optimizer = ravine.from_config(KOHYA_RATES | changes, model)
    assert names_by_group(model, optimizer) == [[f"{part}.weight"] for part in expected]
    assert [group["lr"] for group in optimizer.param_groups] == list(expected.values())


def test_a_model_without_named_parts_counts_as_the_unet():
    with pytest.warns(UserWarning, match="All get lr=0.0001"):
        assert [group["lr"] for group in ravine.from_config(KOHYA_RATES, small_model()).param_groups] == [
            1e-4
        ]


def test_ai_toolkit_uses_only_its_lr():
    config = yaml.safe_load("{optimizer: prodigy, lr: 1e-4, text_encoder_lr: 5e-5, unet_lr: 1e-4}")
    model = nn.ModuleDict({"unet": nn.Linear(2, 2), "text_encoder": nn.Linear(2, 2)})
    with pytest.warns(UserWarning, match="replaced by 1.0|text_encoder_lr has no effect") as caught:
        assert [group["lr"] for group in ravine.from_config(config, model).param_groups] == [1]
    assert len(caught) == 2
