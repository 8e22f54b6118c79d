"""The callbacks, in the real Trainer and the real Lightning."""

import lightning
import pytest
import torch
from patient import batch, kinds, network
from torch import nn
from transformers import Trainer, TrainingArguments

import ravine

STEPS = 50
EXAMPLES = [{"inputs": x, "labels": y} for x, y in zip(*batch(0, 32 * STEPS), strict=True)]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()
        self.losses = []

    def forward(self, inputs, labels):
        loss = nn.functional.mse_loss(self.network(inputs), labels)
        self.losses.append(loss.item())
        return {"loss": loss}

    def training_step(self, examples, _):
        return self(**examples)["loss"]

    def configure_optimizers(self):
        return ravine.AdamW(self.parameters(), lr=1e-5)


def in_trainer(folder, watched):
    model = Regression()
    args = TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=EXAMPLES)
    callback = ravine.Doctor.trainer_callback(trainer, folder / "doctor.html")
    if watched:
        trainer.add_callback(callback)
    trainer.train()
    return model, callback


def in_lightning(folder, watched):
    model, callback = Regression(), ravine.Doctor.lightning_callback(folder / "doctor.html")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        accumulate_grad_batches=2,
        callbacks=[callback] if watched else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(EXAMPLES, batch_size=16))
    return model, callback


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", [in_trainer, in_lightning])
def test_a_callback_records_each_steps_loss_and_reports_at_the_end(run, tmp_path, capsys):
    unwatched, idle = run(tmp_path, watched=False)
    with pytest.raises(RuntimeError, match="before training"):
        idle.report()
    model, callback = run(tmp_path, watched=True)
    assert model.losses == unwatched.losses
    report = callback.report()
    assert kinds(report) == ["lr_too_low"]
    assert report.findings[0].layers[0].startswith("network.")
    assert report._curves.losses == pytest.approx(torch.tensor(model.losses).view(STEPS, 2).mean(1).numpy())
    assert str(report) in capsys.readouterr().out
    assert "lr_too_low" in (tmp_path / "doctor.html").read_text()


def test_bad_arguments_are_refused_before_training(tmp_path):
    with pytest.raises(TypeError, match="Trainer itself"):
        ravine.Doctor.trainer_callback("doctor.html")
    with pytest.raises(ValueError, match="is a folder"):
        ravine.Doctor.lightning_callback(tmp_path)
