"""LightningCLI from its YAML."""

import csv

import lightning
import pytest
import torch
from commands import yaml_file
from lightning.pytorch.cli import LightningCLI
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.utils.data import DataLoader

import ravine

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
DATA = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))

    def training_step(self, batch):
        return (self.layers(batch) - batch[:, :1]).square().mean()

    def train_dataloader(self):
        return DataLoader(DATA, batch_size=8)


def fit(folder, optimizer, *words, epochs=4, doctor=False):
    trainer = {
        "accelerator": "cpu",
        "max_epochs": epochs,
        "log_every_n_steps": 2,
        "enable_progress_bar": False,
        "default_root_dir": str(folder),
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": str(folder)}},
        "callbacks": [{"class_path": "ravine.LightningCallback", "init_args": {"doctor": doctor}}],
    }
    folder.mkdir(exist_ok=True)
    path = yaml_file(
        folder / "fit.yaml", {"trainer": trainer, "optimizer": optimizer, "seed_everything": False}
    )
    return LightningCLI(Regressor, args=["fit", "--config", str(path), *map(str, words)])


def vector(module):
    return nn.utils.parameters_to_vector(module.parameters())


@pytest.mark.parametrize("name", ["Lion8bit", "AdamW", "AdamWScheduleFree"])
def test_trains_logs_and_resumes_from_a_class_path(name, tmp_path):
    optimizer = {"class_path": f"ravine.{name}", "init_args": {"lr": 2e-3, "betas": [0.8, 0.9]}}
    whole, half = fit(tmp_path / "whole", optimizer), fit(tmp_path / "half", optimizer, epochs=2)
    resumed = fit(
        tmp_path / "resumed", optimizer, "--ckpt_path", half.trainer.checkpoint_callback.best_model_path
    )
    assert not torch.equal(vector(half.model), vector(whole.model))
    assert torch.equal(vector(resumed.model), vector(whole.model))
    folder = tmp_path / "whole/lightning_logs/version_0"
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [float(row["effective_lr"]) for row in rows] == [2e-3] * 8
    assert float(rows[-1]["grad_norm"]) < float(rows[0]["grad_norm"])
    # The config that it saves is read as the same optimizer.
    built, read = whole.trainer.optimizers[0], ravine.from_config(folder / "config.yaml", Regressor())
    assert isinstance(built, type(read))
    assert read.defaults == built.defaults


def test_schedule_free_saves_the_average_and_the_doctor_reports(tmp_path, capsys):
    run = fit(tmp_path, {"class_path": "ravine.ScheduleFreeAdamW"}, doctor=True)
    assert "ScheduleFreeAdamW, 16 steps" in capsys.readouterr().out
    model = Regressor()
    peer = AdamWScheduleFree(model.parameters())
    peer.train()
    for batch in list(model.train_dataloader()) * 4:
        peer.zero_grad()
        model.training_step(batch).backward()
        peer.step()
    peer.eval()
    saved = Regressor.load_from_checkpoint(run.trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(vector(saved), vector(model))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad", "Adafactor", "Muon", "Lamb"])
def test_a_bare_name_stays_torchs_once_ravine_is_imported(name):
    import jsonargparse

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(torch.optim.Optimizer, "optimizer", skip={"params"})
    # Other packages that these tests import have such classes too.
    try:
        found = parser.parse_args(["--optimizer", name]).optimizer.class_path
    except jsonargparse.ArgumentError as error:
        found = str(error)
    assert (f"ravine.{name}" in found) == (name == "Lamb")
    assert f"torch.optim.{name}" in found or name == "Lamb"
