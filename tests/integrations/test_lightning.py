"""Lightning, which runs forward and backward inside `step(closure)`."""

import lightning
import pytest
import torch
from lion_pytorch import Lion
from torch import nn
from torch.utils.data import DataLoader

import ravine


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))
        self.make_optimizer = make_optimizer

    def training_step(self, batch):
        return (self.layers(batch) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def fit(make_optimizer, epochs, resume=None, save=None, precision="64-true"):
    module = Regression(make_optimizer)
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        **quiet,
    )
    trainer.fit(module, DataLoader(torch.randn(32, 64), batch_size=8), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return nn.utils.parameters_to_vector(module.parameters())


def test_takes_over_from_lion_pytorch_and_ends_where_it_does(tmp_path):
    def theirs(module):
        return Lion(module.parameters(), lr=1e-2, weight_decay=0.1)

    def ours(module):
        return ravine.create("lion", module, lr=1e-2, weight_decay=0.1)

    expected = fit(theirs, 4)
    fit(theirs, 2, save=tmp_path / "half.ckpt")
    torch.testing.assert_close(fit(ours, 4), expected)
    torch.testing.assert_close(fit(ours, 4, resume=tmp_path / "half.ckpt"), expected)


@pytest.mark.parametrize(("name", "precision"), [("lamb8bit", "bf16-true"), ("prodigy", "32-true")])
def test_resumes_bit_for_bit(name, precision, tmp_path):
    def make(module):
        return ravine.create(name, module, no_decay=True)

    half = fit(make, 2, save=tmp_path / "half.ckpt", precision=precision)
    resumed = fit(make, 4, resume=tmp_path / "half.ckpt", precision=precision)
    assert torch.equal(resumed, fit(make, 4, precision=precision))
    assert not torch.equal(resumed, half)


@pytest.mark.parametrize("options", [{}, {"adamw_lr": 1e-3}])
def test_backbone_finetuning_adds_its_group_to_muon(options):
    module = Regression(lambda module: ravine.create("muon", module.layers, **options))
    module.backbone = nn.Linear(64, 64)
    module.layers.register_forward_pre_hook(lambda _, inputs: module.backbone(*inputs))
    before = [param.detach().clone() for param in module.backbone.parameters()]
    callback = lightning.pytorch.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)
    module.configure_optimizers = lambda: module.make_optimizer(module)
    trainer = lightning.Trainer(
        max_epochs=2,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(torch.randn(16, 64), batch_size=8))
    assert not any(map(torch.equal, module.backbone.parameters(), before))
