"""Composer and llm-foundry. They need an older transformers, so `make test-composer` runs this file."""
# ruff: noqa: E402

import copy
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import types

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import ravine

if importlib.util.find_spec("llmfoundry") is None:
    pytest.skip("needs the environment of `make test-composer`", allow_module_level=True)

# These must look for torchvision before its stand-ins exist.
import torchmetrics  # noqa: F401
import transformers.utils.import_utils


class StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


# Composer imports torchvision, which these tests never call and which does not load beside a CPU torch.
for part in (
    "",
    ".transforms",
    ".transforms.functional",
    ".datasets",
    ".ops",
    ".utils",
    ".models",
    ".models.resnet",
):
    name = f"torchvision{part}"
    sys.modules[name] = StandIn(name)
    sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)

from composer import Trainer
from composer.callbacks import OptimizerMonitor
from composer.loggers import InMemoryLogger
from composer.models import HuggingFaceModel
from composer.optim import DecoupledSGDW, LinearWithWarmupScheduler
from llmfoundry import registry
from llmfoundry.utils.builders import build_callback, build_composer_model, build_optimizer, build_scheduler
from torch_optimizer import Lamb

MPT_CONFIG = """
variables: {max_seq_len: 16}
model:
  name: mpt_causal_lm
  d_model: 64
  n_heads: 2
  n_layers: 2
  expansion_ratio: 2
  max_seq_len: ${variables.max_seq_len}
  vocab_size: 64
  no_bias: true  # The key's bias has only rounding noise for a gradient, and Lion steps by its sign.
  attn_config: {attn_impl: torch}
  loss_fn: torch_crossentropy
scheduler: {name: cosine_with_warmup, t_warmup: 2ba}
optimizer:
  name: decoupled_lionw
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 5e-4
  disable_grad: wpe
  param_groups:
  - {param_str_match: norm, lr: 2e-3, weight_decay: 1e-4}
"""


def batches(masked=False):
    """Sequences that count upwards from a random start."""
    starts = torch.randint(64, (64, 1), generator=torch.Generator().manual_seed(0))
    tokens = (starts + torch.arange(16)) % 64
    inputs = tokens.masked_fill(torch.arange(16) % 4 == 1, 0) if masked else tokens
    return DataLoader(
        [{"input_ids": x, "labels": y} for x, y in zip(inputs, tokens, strict=True)], batch_size=8
    )


def fit(model, optimizer, scheduler, loader, folder=None, resume=None, callbacks=()):
    """The final weights, and each logged metric's values."""
    logger = InMemoryLogger()
    Trainer(
        model=model,
        optimizers=optimizer,
        schedulers=scheduler,
        train_dataloader=loader,
        max_duration="8ba",
        callbacks=[OptimizerMonitor(batch_log_interval=2), *callbacks],
        loggers=[logger],
        save_folder=folder and str(folder),
        save_interval="4ba",
        save_filename="{batch}.pt",
        load_path=resume and str(resume),
        device="cpu",
        seed=0,
        progress_bar=False,
    ).fit()
    metrics = {key: [value for _, value in entries] for key, entries in logger.data.items()}
    return torch.nn.utils.parameters_to_vector(model.parameters()), metrics


@pytest.fixture(autouse=True)
def composer_pickles_its_checkpoints(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def fit_bert(make_optimizer, **checkpoints):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=64, **shape, **no_dropout)
    model = HuggingFaceModel(transformers.BertForMaskedLM(config).double())
    return fit(
        model, make_optimizer(model), LinearWithWarmupScheduler("2ba"), batches(masked=True), **checkpoints
    )


def test_bert_trains_with_lamb_as_with_composers_and_resumes(tmp_path):
    settings = {"lr": 0.05, "weight_decay": 0.01, "debias": True, "clamp_value": 2}

    def ours(model):
        return ravine.from_config({"optimizers": {"lamb": settings}}, model)

    expected, _ = fit_bert(lambda model: Lamb(model.parameters(), **settings), folder=tmp_path / "theirs")
    weights, metrics = fit_bert(ours, folder=tmp_path / "ours")
    torch.testing.assert_close(weights, expected)
    assert metrics["loss/train/total"][-1] < metrics["loss/train/total"][0]
    assert metrics["l2_norm/update/model.bert.embeddings.word_embeddings.weight"][0] > 0
    assert torch.equal(fit_bert(ours, resume=tmp_path / "ours/4.pt")[0], weights)
    torch.testing.assert_close(fit_bert(ours, resume=tmp_path / "theirs/4.pt")[0], expected)


def test_decoupled_sgdw_equals_composers():
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 5e-4}
    expected, _ = fit_bert(lambda model: DecoupledSGDW(model.parameters(), **settings))
    torch.testing.assert_close(
        fit_bert(lambda model: ravine.create("decoupled_sgdw", model, **settings))[0], expected
    )


def fit_mpt(name, options=None, through_ravine=False, dtype=torch.float64, **checkpoints):
    """Builds everything from the YAML as llm-foundry's training script does."""
    source = OmegaConf.merge(OmegaConf.create(MPT_CONFIG), {"optimizer": {"name": name, **(options or {})}})
    config = OmegaConf.to_container(source, resolve=True)
    torch.manual_seed(0)
    model = build_composer_model(config["model"].pop("name"), config["model"], tokenizer=None).to(dtype)
    if through_ravine:
        optimizer = ravine.from_config(source, model)
    else:
        optimizer = build_optimizer(model, config["optimizer"].pop("name"), config["optimizer"])
    scheduler = build_scheduler(config["scheduler"].pop("name"), config["scheduler"])
    return fit(model, optimizer, scheduler, batches(), **checkpoints)


@pytest.mark.parametrize("name", ["decoupled_lionw", "decoupled_adamw", "adalr_lion", "clip_lion"])
def test_mpt_trains_as_with_the_built_in_and_takes_over_its_run(name, tmp_path):
    expected, their_metrics = fit_mpt(name, folder=tmp_path)
    weights, metrics = fit_mpt(f"ravine_{name}")
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(fit_mpt(f"ravine_{name}", resume=tmp_path / "4.pt")[0], expected)
    assert torch.equal(fit_mpt(name, through_ravine=True)[0], weights)

    assert metrics.keys() == their_metrics.keys()
    for key in metrics:
        if key.startswith(("l2_norm", "layerwise_lr", "clipped_batches")) and "/update/" not in key:
            # Theirs reports the first group's lr for the norms too, whose group has twice that.
            factor = 2 if key.startswith("layerwise_lr") and "norm" in key else 1
            assert metrics[key] == pytest.approx([factor * x for x in their_metrics[key]], rel=1e-5), key
    # Both updates are estimates, and theirs applies the first group's settings to every parameter.
    key = "l2_norm/update/model.transformer.blocks.0.ffn.up_proj.weight"
    assert metrics[key] == pytest.approx(their_metrics[key], rel=0.25)


def test_mpt_learns_with_8bit_lion_and_resumes_bit_for_bit(tmp_path):
    run = {"name": "ravine_lion", "options": {"state_format": "8bit"}, "dtype": torch.float32}
    weights, metrics = fit_mpt(**run, folder=tmp_path)
    assert metrics["loss/train/total"][-1] < 0.9 * metrics["loss/train/total"][0]
    assert torch.equal(fit_mpt(**run, resume=tmp_path / "4.pt")[0], weights)


def test_each_entry_point_builds_what_its_name_means_and_shadows_nothing():
    entries = importlib.metadata.distribution("ravine").entry_points.select(group="llmfoundry_optimizers")
    assert entries.names == {f"ravine_{name}" for name in ravine.names() if not name.endswith("bit")}
    model = torch.nn.Linear(4, 4, bias=False)
    for name in entries.names:
        built, expected = build_optimizer(model, name, {}), ravine.create(name, model.parameters())
        assert isinstance(built, type(expected))
        assert built.defaults == expected.defaults == copy.deepcopy(built).defaults
    assert registry.optimizers.get("decoupled_lionw").__module__.startswith("llmfoundry")


def test_the_callback_logs_the_step_size_and_runs_the_doctor(capsys):
    callback = build_callback("ravine", {"doctor": True})
    _, metrics = fit_mpt("ravine_prodigy", {"lr": 1.0, "d0": 1e-3, "weight_decay": 0}, callbacks=[callback])
    assert 0 < metrics["effective_lr"][3] < 0.1
    assert metrics["l2_norm/grad/global"][0] > 0
    assert "Prodigy, 8 steps" in capsys.readouterr().out
