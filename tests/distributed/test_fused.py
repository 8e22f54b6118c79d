"""Other packages' optimizers, fused, under FSDP2."""

import warnings

import pytest
import pytorch_optimizer
import torch
from sharded_model import Model, gathered, sharded, train
from table import assert_follows, params_of

import ravine

CLASSES = {"Rprop": torch.optim.Rprop, "Lamb": pytorch_optimizer.Lamb, "CAME": pytorch_optimizer.CAME}


def _follows_the_unsharded_original(name, max_grad_norm):
    plain = CLASSES[name](Model().parameters())
    if max_grad_norm:
        plain.register_step_pre_hook(lambda *_: _clip_copies(params_of(plain), max_grad_norm))
    fused = ravine.fuse(CLASSES[name](sharded(Model(), "fsdp").parameters()), max_grad_norm=max_grad_norm)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        fused.load_state_dict(train(fused, range(10)).state_dict())
        actual = gathered(params_of(train(fused, range(10, 20))))
    assert_follows(actual, params_of(train(plain)), Model().parameters(), 1e-4, flips=1e-3)


def _clip_copies(params, limit):
    for param in params:
        param.grad = param.grad.clone()
    torch.nn.utils.clip_grad_norm_(params, limit)


@pytest.mark.parametrize(("name", "max_grad_norm"), [("Rprop", None), ("Lamb", 0.5), ("CAME", None)])
def test_sums_run_over_all_shards(ranks, name, max_grad_norm):
    ranks[2].run(_follows_the_unsharded_original, name, max_grad_norm)
