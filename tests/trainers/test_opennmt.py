"""OpenNMT-py from its YAML. Run by `make test-opennmt`."""

import re

import pytest
import torch
from commands import command, yaml_file

# It pickles its options into a checkpoint.
PICKLES = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


@pytest.fixture
def train(tmp_path):
    lines = [f"{a} {b} {a + b}" for a in range(8) for b in range(8)]
    (tmp_path / "text").write_text("\n".join(lines) + "\n")
    (tmp_path / "vocabulary").write_text("".join(f"{number}\t1\n" for number in range(15)))
    config = {
        "data": {"corpus_1": {"path_src": "text", "path_tgt": "text"}},
        **dict.fromkeys(["src_vocab", "tgt_vocab"], "vocabulary"),
        **dict.fromkeys(["hidden_size", "word_vec_size", "batch_size", "bucket_size"], 64),
        **{"layers": 1, "dropout": 0.0, "seed": 1, "num_workers": 0, "learning_rate": 0.01},
        **{"train_steps": 20, "save_checkpoint_steps": 10, "report_every": 5},
    }

    def run(**changes):
        path = yaml_file(tmp_path / "train.yaml", config | changes)
        return command("ravine", "run", "onmt_train", "-config", path, folder=tmp_path, **PICKLES)

    return run


def saved(path):
    checkpoint = torch.load(path, weights_only=False)
    return torch.cat([each.flatten() for each in checkpoint["model"].values()]), checkpoint["optim"][
        "optimizer"
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optim": "ravine_lion8bit", "learning_rate": 3e-3}, {"betas": (0.9, 0.99), "state_format": "8bit"}),
        (
            {"optim": "ravine_lamb", "learning_rate": 0.1, "lamb_wd": 0.02, "optim_args": "variant=opennmt"},
            {"weight_decay": 0.02, "adam_w_mode": False},
        ),
        ({"optim": "ravine_schedule_free_adamw", "optim_args": "doctor=true"}, {"train_mode": False}),
    ],
)
def test_trains_logs_and_resumes(settings, expected, train, tmp_path):
    log = train(save_model="whole", **settings)
    losses = list(map(float, re.findall(r"xent: +([\d.]+)", log)))
    assert losses[-1] < losses[0]
    assert len(re.findall(r"effective_lr: [\d.e-]+; grad_norm: [\d.]+", log)) == 4
    assert ("20 steps" in log) == ("doctor" in settings.get("optim_args", ""))
    train(save_model="resumed", train_from="whole_step_10.pt", **settings)
    (half, _), (end, _), (again, state) = (
        saved(tmp_path / f"{name}.pt") for name in ("whole_step_10", "whole_step_20", "resumed_step_20")
    )
    # Each batch is the whole corpus, in another order.
    assert (again - end).norm() < 0.02 * (end - half).norm()
    assert {key: state["param_groups"][0][key] for key in expected} == expected


def test_its_own_names_stay_its_own_and_agree(train, tmp_path):
    for name in ("adam", "ravine_adam"):
        train(save_model=name, optim=name)
    (theirs, state), (ours, _), (half, _) = (
        saved(tmp_path / f"{name}.pt") for name in ("adam_step_20", "ravine_adam_step_20", "adam_step_10")
    )
    assert "ravine_rule" not in state["param_groups"][0]
    assert (ours - theirs).norm() < 0.01 * (theirs - half).norm()
