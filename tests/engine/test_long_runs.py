"""Quantized state beside fp32, over thousands of steps on gradients that are hard on it."""

import functools

import pytest
import torch
from table import RULES
from torch import nn

import ravine

SHAPE, STEPS = (256, 64), 2000
# The usual betas: with the table's short memories, a rounding error would soon be forgotten.
OPTIONS = {name: {"lr": 2e-2} for name in RULES} | {
    **{name: {"lr": 0.3, "d0": 1e-3} for name in RULES if "Prodigy" in name or "DAdapt" in name},
    **{name: {"lr": 2e-3} for name in ("Lion", "ClipLion", "AdaLRLion", "CAME", "AdEMAMix")},
    "Adam": {"lr": 2e-2, "amsgrad": True},
    "SGD": {"lr": 5e-3, "momentum": 0.9},
    "RMSprop": {"lr": 2e-3, "momentum": 0.9},
    "Adagrad": {"lr": 0.2},
    "Adadelta": {"lr": 1.0, "eps": 1e-4},
    "Adafactor": {"lr": 2e-2, "beta1": 0.9, "relative_step": False, "scale_parameter": False},
    "ProdigyPlusScheduleFree": {"lr": 1.0, "d0": 1e-3, "factored": False},
    **{name: {"lr": 2e-2, "rank": 48} for name in ("GaLore", "APOLLO")},
}
each_name = pytest.mark.parametrize("name", RULES)
each_narrow_format = pytest.mark.parametrize("state_format", ["bf16", "8bit", "4bit"])


def build(name, state_format, start=0.0):
    param = nn.Parameter(torch.full(SHAPE, start))
    return param, RULES[name].cls([param], weight_decay=0, state_format=state_format, **OPTIONS[name])


def rare(error, noise, step, generator):
    """Rows are updated at rates from 1 to 1/200."""
    is_seen = torch.rand(SHAPE[0], 1, generator=generator) < torch.logspace(0, -2.3, SHAPE[0])[:, None]
    return (error + 0.01 * noise) * is_seen


def heavy_tailed(error, noise, step, generator):
    """Student's t with 2 degrees of freedom, whose variance is infinite."""
    return error + 0.3 * noise / torch.rand(SHAPE, generator=generator).clamp(min=1e-9).log().neg().sqrt()


def shrinking(error, noise, step, generator):
    """By up to 10,000 times, and each column at its own pace."""
    return (error + 0.3 * noise) * torch.logspace(-1, -4, SHAPE[1]) ** (step / STEPS)


@functools.cache
def final_loss(name, state_format, gradients):
    """The mean over the last tenth of the run."""
    generator = torch.Generator().manual_seed(0)
    target, noises = 0.3 * torch.randn(SHAPE, generator=generator), torch.randn(1 << 20, generator=generator)
    (param, optimizer), losses = build(name, state_format, start=0.1), []
    for step, start in enumerate(torch.randint(len(noises) - param.numel(), (STEPS,), generator=generator)):
        error = param.detach() - target
        param.grad = gradients(error, noises[start:][: param.numel()].view(SHAPE), step, generator)
        optimizer.step()
        losses += [error.square().mean()] if step >= 0.9 * STEPS else []
    return float(torch.stack(losses).mean())


@pytest.mark.sampled
@each_name
@each_narrow_format
@pytest.mark.parametrize("gradients", [rare, heavy_tailed, shrinking])
def test_the_final_loss_stays_near_fp32s(name, state_format, gradients):
    if (name, gradients) == ("DAdaptLion", rare):
        pytest.skip("Its d grows without limit in fp32 too, as unseen rows go on stepping.")
    # Without a second moment, nothing brings a 4-bit block's columns to one scale.
    limit = 6 if state_format == "4bit" and RULES[name].signs else 3
    assert final_loss(name, state_format, gradients) <= limit * final_loss(name, "fp32", gradients)


@pytest.mark.parametrize("name", ["AdamW", "Adadelta"])
def test_4_bits_cope_with_rare_rows(name):
    assert final_loss(name, "4bit", rare) <= 2 * final_loss(name, "fp32", rare)


@pytest.mark.parametrize("state_format", ["fp32", "bf16", "8bit"])
def test_soap_takes_no_leap_when_its_basis_changes(state_format):
    (param, optimizer), generator = build("SOAP", state_format), torch.Generator().manual_seed(0)
    for step in range(35):
        param.grad = rare(param.detach() - 0.3 * torch.randn(SHAPE, generator=generator), 0, step, generator)
        optimizer.step()
    assert 0.1 < param.abs().max() < 3


@functools.cache
def farthest_after_one_gradient(name, state_format):
    param, optimizer = build(name, state_format)
    param.grad = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    # LAMB scales even the last trace of a momentum up to a full step, and DAdaptLion's d overflows.
    for _ in range(30 if name in ("Lamb", "DAdaptLion") else 300):
        optimizer.step()
        param.grad.zero_()
    return float(param.detach().abs().max())


@each_name
@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_one_gradient_and_then_zeros_throws_no_weight_off(name, state_format):
    limit = 1.2 if (name, state_format) == ("AdamW", "4bit") else 2.5
    assert farthest_after_one_gradient(name, state_format) <= limit * farthest_after_one_gradient(
        name, "fp32"
    )


@functools.cache
def moves_beside_an_outlier(name, state_format):
    """Each column's mean distance, where one of them has gradients 1,000 times as large."""
    param, optimizer = build(name, state_format, start=0.1)
    generator, sizes = (
        torch.Generator().manual_seed(0),
        torch.full((SHAPE[1],), 1e-3).index_fill(0, torch.tensor(3), 1),
    )
    optimizer.param_groups[0]["lr"] *= 0.01
    for _ in range(200):
        param.grad = sizes * (1 + torch.randn(SHAPE, generator=generator))
        optimizer.step()
    return (0.1 - param.detach()).mean(0)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if not rule.uses_torch_code])
@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_weights_beside_an_outlier_move_within_a_factor_of_two(name, state_format):
    ratios = moves_beside_an_outlier(name, state_format) / moves_beside_an_outlier(name, "fp32")
    assert 0.5 < ratios.min() <= ratios.max() < 2


@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
@pytest.mark.parametrize("outlier", [1, 1e3])
@pytest.mark.parametrize(("name", "key"), [("AdamW", "exp_avg"), ("AdEMAMix", "exp_avg_slow")])
def test_a_long_average_over_a_restless_second_moment_has_no_bias(name, key, outlier, state_format):
    param, generator = nn.Parameter(torch.zeros(SHAPE)), torch.Generator().manual_seed(0)
    betas = (0.97, 0.95) if name == "AdamW" else (0.9, 0.9, 0.99)
    optimizer = RULES[name].cls([param], lr=0, betas=betas, state_format=state_format)
    for _ in range(600):
        param.grad = 1 + torch.randn(SHAPE, generator=generator)
        param.grad[:, 0] *= outlier
        optimizer.step()
    assert float(optimizer.state[param][key][:, 1:].mean()) == pytest.approx(1, abs=0.02)


@functools.cache
def progress_on_a_power_law(cls, state_format):
    """The weights' move along the gradient's orthogonalised mean, whose singular values fall as 1 / rank."""
    generator, param = torch.Generator().manual_seed(0), nn.Parameter(torch.zeros(256, 256))
    left, right = (torch.linalg.qr(torch.randn(256, 256, generator=generator))[0] for _ in range(2))
    optimizer = cls([param], lr=1e-2, weight_decay=0, state_format=state_format)
    for _ in range(100):
        mixing = torch.eye(256) + torch.randn(256, 256, generator=generator) / 16
        param.grad = left * torch.arange(1, 257) ** -1.5 @ mixing @ right.T
        optimizer.step()
    return -float((param.detach() * (left @ right.T)).sum())


@pytest.mark.parametrize("cls", [ravine.Muon, ravine.NorMuon])
@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_muon_keeps_its_progress_in_the_small_directions(cls, state_format):
    assert progress_on_a_power_law(cls, state_format) > 0.85 * progress_on_a_power_law(cls, "fp32") > 0
