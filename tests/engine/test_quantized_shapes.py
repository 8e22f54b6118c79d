"""Quantized state for outlier channels, low ranks and rows of any length."""

import pytest
import torch
from guards import assert_same, guarded_run
from marks import each_backend
from table import RULES, assert_follows, train, weights
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import ravine
from ravine._demo.results import state_bytes

ODD = [(768, 4), (101, 77), (3, 701), (70_001, 3), (33, 7, 3, 3)]


@pytest.mark.sampled
@each_backend
@pytest.mark.parametrize("outliers", [[0], [0, 5, 9]])
@pytest.mark.parametrize("ratio", [1e-1, 1e-2, 1e-3])
@pytest.mark.parametrize("size", [1.0, 3e-4])
def test_4_bit_adamw_moves_the_neighbours_of_an_outlier_channel(size, ratio, outliers, backend):
    param = torch.nn.Parameter(torch.zeros(256, 64))
    param.grad = torch.full_like(param, size * ratio)
    param.grad[:, outliers] = size
    optimizer = ravine.AdamW([param], weight_decay=0, state_format="4bit", backend=backend)
    for _ in range(200):
        optimizer.step()
    moved = -param.detach().mean(0)
    assert 0.1 < moved.min() <= moved.max() < 0.4  # fp32 moves every weight by 0.2


@pytest.mark.parametrize("shape", [(4, 768), (8, 768), (768, 8), *ODD])
def test_8_bit_adamw_keeps_under_2_3_bytes_at_any_shape(shape):
    optimizer = ravine.AdamW(weights([shape]), state_format="8bit")
    (param,) = train(optimizer, 8)
    assert state_bytes(optimizer) / param.numel() < 2.3
    assert_follows([param], train(ravine.AdamW(weights([shape])), 8), weights([shape]), 0.1)


@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "AdEMAMix"])
def test_a_last_block_that_is_not_whole_stays_within_its_tensors(name, state_format):
    runs = [
        guarded_run(RULES[name], ODD, torch.float32, state_format=state_format, backend=each)
        for each in ("llvm", "eager")
    ]
    assert_same(RULES[name], *runs, ODD, torch.float32)


@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_distributed_checkpoints_keep_such_state_in_floats_as_format_1_did(state_format):
    models = [torch.nn.ParameterList(weights(ODD[:2])) for _ in range(2)]
    first, second = (ravine.AdamW(each.parameters(), state_format=state_format) for each in models)
    train(first, 3)
    saved = get_optimizer_state_dict(models[0], first)
    assert [sorted(own) for own in saved["state"].values()] == [["exp_avg", "exp_avg_sq", "step"]] * 2
    set_optimizer_state_dict(models[1], second, saved)
    for pair in zip(*models, strict=True):
        for name in ("exp_avg", "exp_avg_sq"):
            old, new = (
                each.state[param][name].clone() for each, param in zip((first, second), pair, strict=True)
            )
            assert (old - new).norm() < 0.05 * old.norm()
