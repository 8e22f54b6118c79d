"""torchtune's own recipe from its YAML. Run by `make test-torchtune`."""

import json
import re

import pytest
import torch
from commands import command, yaml_file
from safetensors.torch import load_file

SHAPE = {
    "vocab_size": 64,
    "num_layers": 2,
    "num_heads": 2,
    "num_kv_heads": 2,
    "embed_dim": 64,
    "max_seq_len": 16,
}
STAND_IN = """
import sys, unittest.mock
for part in ("io", "transforms", "transforms.v2", "transforms.v2.functional"):
    sys.modules[f"torchvision.{part}"] = unittest.mock.MagicMock()
io, transforms = sys.modules["torchvision.io"], sys.modules["torchvision.transforms"]
"""
# A config names its dataset and tokenizer by their paths, as it does the optimizer.
PARTS = """
import types, torch
def tokenizer():
    return types.SimpleNamespace(pad_id=0)
def dataset(tokenizer):
    rows = torch.randint(1, 64, (12, 8), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"tokens": row, "labels": row} for row in rows]
"""


@pytest.fixture
def train(tmp_path):
    # It imports torchvision, which text does not need and which does not load beside a CPU build of torch.
    (tmp_path / "torchvision.py").write_text(STAND_IN)
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "model").mkdir()
    make = (
        "import torch; from torchtune.models.llama2 import llama2; from torchtune.models.convert_weights "
        f"import tune_to_hf; torch.manual_seed(0); torch.save(tune_to_hf(llama2(**{SHAPE}).state_dict(), 2, "
        "2, 64), 'model/m.bin')"
    )
    command("python", "-c", make, folder=tmp_path)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    (tmp_path / "model/config.json").write_text(json.dumps(sizes))

    def run(output, **changes):
        config = {
            "output_dir": str(tmp_path / output),
            "model": {"_component_": "torchtune.models.llama2.llama2", **SHAPE},
            "tokenizer": {"_component_": "parts.tokenizer"},
            "dataset": {"_component_": "parts.dataset"},
            "checkpointer": {
                "_component_": "torchtune.training.FullModelHFCheckpointer",
                "checkpoint_dir": str(tmp_path / "model"),
                "checkpoint_files": ["m.bin"],
                "output_dir": "${output_dir}",
                "model_type": "LLAMA2",
            },
            "loss": {"_component_": "torch.nn.CrossEntropyLoss"},
            "metric_logger": {"_component_": "torchtune.training.metric_logging.StdoutLogger"},
            **{"device": "cpu", "dtype": "fp32", "seed": 0, "shuffle": False, "batch_size": 4, "epochs": 2},
            **{"gradient_accumulation_steps": 1, "max_steps_per_epoch": None, "compile": False},
            **{
                "resume_from_checkpoint": False,
                "optimizer_in_bwd": False,
                "enable_activation_checkpointing": False,
            },
        }
        path = yaml_file(tmp_path / "tune.yaml", config | changes)
        words = ["tune", "run", "full_finetune_single_device", "--config", path]
        return command("ravine", "run", *words, folder=tmp_path, PYTHONPATH=str(tmp_path))

    return run


def weights(folder):
    [path] = folder.glob("*.safetensors")
    return torch.cat([each.flatten() for _, each in sorted(load_file(path).items())])


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"_component_": "ravine.Lion8bit", "lr": 2e-3, "doctor": True}, "clip_grad_norm": 1.0},
        {
            "optimizer": {"_component_": "ravine.AdamW8bit", "lr": 2e-3, "fused": True},
            "optimizer_in_bwd": True,
        },
    ],
)
def test_trains_logs_and_resumes(settings, train, tmp_path):
    log = train("run", **settings)
    losses = list(map(float, re.findall(r"loss:([\d.]+)", log)))
    assert losses[-1] < losses[2]
    assert "effective_lr:0.002" in log
    assert ("6 steps" in log) == ("doctor" in settings["optimizer"])
    half, end = weights(tmp_path / "run/epoch_0"), weights(tmp_path / "run/epoch_1")
    for path in (tmp_path / "run/epoch_1").glob("*.safetensors"):
        path.unlink()
    [first] = (tmp_path / "run/epoch_0").glob("*.safetensors")
    checkpointer = {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": str(tmp_path / "model"),
        "checkpoint_files": [f"epoch_0/{first.name}"],
        "output_dir": "${output_dir}",
        "model_type": "LLAMA2",
    }
    train("run", resume_from_checkpoint=True, checkpointer=checkpointer, **settings)
    assert not torch.equal(half, end)
    assert torch.equal(weights(tmp_path / "run/epoch_1"), end)
