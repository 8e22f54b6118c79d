"""Steps by compiled PTX, each kernel after its first-use check, against the eager back end."""

import itertools
from unittest import mock

import pytest
import torch
from guards import assert_same, guarded_run
from table import RULES, STORAGES, assert_follows, gradient, weights

import ravine
from ptx.convolutions import assert_convolution_equals_eager, each_convolution

# Several tiles, a tail, an empty tensor and a scalar.
SHAPES = [(130, 288), (37,), (0, 5), ()]
# Of weights and state, and of gradients: vector loads, shifted ones, and the scalar path.
LAYOUTS = [("aligned", "aligned"), ("aligned", "contiguous"), ("contiguous", "contiguous")]
USUAL = [
    ("sm_90", "AdamW", "bf16-8bit"),
    ("sm_90", "AdamW", "bf16-4bit"),
    ("sm_90", "Lion", "fp16"),
    ("sm_90", "Adafactor", "fp32"),
    ("sm_100", "AdamW", "bf16-8bit"),
]
OTHERS = [
    *itertools.product(["sm_90"], RULES, STORAGES),
    *itertools.product(["sm_75", "sm_100", "sm_120"], ["AdamW", "CAME"], STORAGES),
]


def assert_equals_eager(name, storage, shapes=SHAPES):
    rule, (dtype, formats) = RULES[name], STORAGES[storage]
    expected = guarded_run(rule, shapes, dtype, backend="eager", **formats)
    for layouts in LAYOUTS:
        actual = guarded_run(rule, shapes, dtype, layouts, backend="triton", **formats)
        if rule.uses_torch_code:
            assert_follows(actual, expected, weights(shapes, dtype), 0.2)
        else:
            assert_same(rule, actual, expected, shapes, dtype)


@pytest.mark.parametrize(
    ("gpu", "name", "storage"),
    [*USUAL, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in OTHERS if case not in USUAL)],
)
def test_kernels_equal_eager(emulator, gpu, name, storage):
    emulator.call(gpu, assert_equals_eager, name, storage)


@pytest.mark.exhaustive
def test_narrow_matrices_such_as_loras(emulator):
    emulator.call("sm_90", assert_equals_eager, "CAME", "bf16-8bit", [(320, 64)])


@each_convolution(("adamw8bit", "3x3", "channels_last"), ("adafactor", "3x3", "channels_last"))
def test_convolutions_equal_eager(emulator, optimizer, kind, layout):
    emulator.call("sm_90", assert_convolution_equals_eager, optimizer, kind, layout)


def stepped(state_format, grad, backend):
    """One step of AdamW with no eps, on a tensor with an aligned tile and an odd one."""
    (weight,) = weights([grad.shape], torch.bfloat16)
    weight.grad = grad.bfloat16()
    ravine.AdamW([weight], lr=0.01, eps=0, weight_decay=0, state_format=state_format, backend=backend).step()
    return weight.detach().float()


def assert_extreme_gradients_act_as_in_fp32(state_format):
    grad, (start,) = gradient((8192 + 100,), 0), weights([(8192 + 100,)], torch.bfloat16)
    extremes = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-20, 1e-17, -1e-15, 1e16, 1e30])
    grad[: 33 * len(extremes) : 33] = grad[-len(extremes) :] = extremes
    actual, expected = stepped(state_format, grad, "triton"), stepped("fp32", grad, "eager")
    assert not actual[~grad.isfinite()].isfinite().any()
    assert (actual - start)[expected.isfinite()].abs().max() < 0.013
    ordinary = (grad.abs() > 1e-16) & expected.isfinite()  # Below that, the floor on eps shortens a step.
    torch.testing.assert_close(actual[ordinary], expected[ordinary], rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize("state_format", ["8bit", "4bit", pytest.param("bf16", marks=pytest.mark.exhaustive)])
def test_nan_and_inf_show_in_their_weights_and_tiny_or_huge_gradients_do_no_harm(emulator, state_format):
    emulator.call("sm_90", assert_extreme_gradients_act_as_in_fp32, state_format)


def assert_follows_eager_with_fused_products(name, storage):
    import triton

    compiled, listings = triton.compile, []

    def fusing(source, target, options):
        binary = compiled(source, target=target, options=options | {"enable_fp_fusion": True})
        listings.append(binary.asm["ptx"])
        return binary

    rule, (dtype, formats) = RULES[name], STORAGES[storage]
    with mock.patch.object(triton, "compile", fusing):
        runs = [guarded_run(rule, SHAPES, dtype, backend=b, **formats) for b in ("triton", "eager")]
    assert "fma.rn" in "".join(listings)
    assert_follows(*runs, weights(SHAPES, dtype), 1e-3, flips=0.02)


@pytest.mark.parametrize(
    "storage", [s if s == "fp32" else pytest.param(s, marks=pytest.mark.exhaustive) for s in STORAGES]
)
def test_the_first_use_check_passes_where_the_compiler_fuses_unasked(emulator, storage):
    """Triton 3.6 does so on sm_100 and sm_120."""
    emulator.call("sm_120", assert_follows_eager_with_fused_products, "AdamW", storage)
