"""Quantized state for outlier channels, low ranks, rows of any length and convolutions."""

import itertools
import math

import pytest
import torch
from guards import assert_same, guarded_run
from marks import each_backend, each_rule
from table import RULES, STORAGES, assert_equal, assert_follows, train, weights
from torch import nn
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


# 3 x 3, 1 x 1, depthwise, with few channels, 7 x 7, in one dimension and in three.
CONVOLUTIONS = [(24, 48, 3, 3), (16, 8, 1, 1), (64, 48, 1, 1), (8, 1, 3, 3), (20, 3, 3, 3), (6, 19, 7, 7)]
CONVOLUTIONS += [(20, 40, 3), (4, 16, 2, 3, 3)]
each_layout = pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed"])


@pytest.mark.sampled
@each_rule
@each_layout
@pytest.mark.parametrize("storage", ["fp32", "bf16-8bit", "bf16-4bit"])
def test_convolutions_are_fused_and_step_alike_in_any_layout(rule, layout, storage):
    dtype, options = STORAGES[storage]
    shapes = [(80, 48), (3, 701)] if layout == "transposed" else CONVOLUTIONS
    # Tensors without blocks are read in the order of memory, where they get other rounding noise.
    options = options | {"weight_rounding": "nearest"}
    shapes = [shape for shape in shapes if storage == "fp32" or math.prod(shape) >= 2048]
    shapes = [
        shape for shape in shapes if rule.cls is not ravine.SparseAdam or math.prod(shape[1:]) % 16 == 0
    ]
    fused = guarded_run(rule, shapes, dtype, (layout, layout), expects="llvm", **options)
    assert_same(rule, fused, guarded_run(rule, shapes, dtype, backend="eager", **options), shapes, dtype)


@each_backend
@pytest.mark.parametrize("name", ["Adafactor", "CAME"])
@pytest.mark.parametrize("shape", [(16, 8, 1, 1), (8, 1, 3, 3)])
def test_strides_of_dimensions_of_size_one_do_not_matter(name, shape, backend):
    (param,) = weights([shape])
    param.data = torch.empty_like(param, memory_format=torch.channels_last).copy_(param)
    assert_equal(
        *(train(RULES[name].build(each, backend=backend), 3) for each in ([param], weights([shape])))
    )


def test_a_transposed_tensor_of_many_tiles_and_a_gradient_in_another_layout():
    shapes, rule = [(40, 208, 3, 3), (2, 300, 300)], RULES["AdamW"]
    runs = [
        guarded_run(rule, shapes, torch.bfloat16, layouts, expects="llvm", state_format="8bit")
        for layouts in itertools.product(("contiguous", "channels_last"), repeat=2)
    ]
    for run in runs[1:]:
        assert_equal(run, runs[0])


@each_backend
@pytest.mark.parametrize("name", ["Adafactor", "CAME"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_flattened_convolution_steps_as_the_matrix_does(name, layout, backend):
    (convolution,), (matrix,) = weights([(32, 48, 3, 3)]), weights([(32, 432)])
    convolution.data = convolution.data.contiguous(memory_format=layout)
    ours = RULES[name].build([convolution], flatten=True, state_format="8bit", backend=backend)
    theirs = RULES[name].build([matrix], state_format="8bit", backend=backend)
    assert_follows(train(ours, 1), train(theirs, 1), weights([(32, 432)]), 1e-5)
    assert_follows(train(ours, range(1, 5)), train(theirs, range(1, 5)), weights([(32, 432)]), 0.05)
    assert state_bytes(ours) == state_bytes(theirs) < 1.4 * matrix.numel()
    with pytest.raises(ValueError, match="flatten"):
        ours.export_state_dict()


def test_the_optimizer_says_which_tensors_are_not_fused_and_why():
    spaced, wide, usual = (
        nn.Parameter(torch.zeros(8, 8)[:, ::2]),
        *weights([(4,)], torch.float64),
        *weights([(4,)]),
    )
    reasons = ravine.AdamW([spaced, wide, usual]).unfused_parameters()
    assert list(map(id, reasons)) == [id(spaced), id(wide)]
    assert "strides (8, 2)" in reasons[spaced]
    assert "fp64" in reasons[wide]
