"""Narrow weights and state keep what wide ones keep, on average."""

import math

import pytest
import torch
from documented_codes import assert_holds_the_values_of
from marks import each_backend, each_format, each_rule
from table import RULES, assert_equal, assert_follows, gradient, params_of, train, weights
from torch import nn

import ravine
from ravine._bench.shapes import SHAPES as MODELS

each_code = pytest.mark.parametrize("state_format", ["8bit", "4bit"])
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def steps_with(optimizer, grad, steps):
    (param,) = params_of(optimizer)
    param.grad = torch.as_tensor(grad).expand(param.shape).to(param.dtype).contiguous()
    for _ in range(steps):
        optimizer.step()
    return param.detach().double()


def ones(dtype=torch.bfloat16, value=1.0):
    return [nn.Parameter(torch.full((64, 128), value, dtype=dtype))]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype)


@each_backend
@each_half
@pytest.mark.parametrize("rounding", ["stochastic", "nearest", "compensated"])
def test_representable_weights_pass_through(backend, dtype, rounding):
    values = every_value(dtype)
    param = nn.Parameter(values[~values.isinf()])  # Decay, even of 0, turns Inf into NaN.
    optimizer = ravine.SGD([param], weight_rounding=rounding, backend=backend)
    torch.testing.assert_close(
        steps_with(optimizer, 0.0, 2), values[~values.isinf()].double(), rtol=0, atol=0, equal_nan=True
    )


@each_backend
@each_half
def test_rounding_to_nearest_is_torchs(backend, dtype):
    values = every_value(dtype).float()
    values = values[values.isfinite()]
    shifts = torch.tensor([0, 2**-8, 2**-11, 3e-4, 3e-3]).repeat(len(values))[: len(values)]
    exotic_nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001]).int().view(torch.float32)
    targets = torch.cat(
        [values * (1 + shifts), values / 7, exotic_nans, torch.tensor([math.inf, -1e38, 7e4])]
    )
    param = nn.Parameter(torch.zeros(len(targets), dtype=dtype))
    param.grad_dtype = torch.float32
    param.grad = -targets
    ravine.SGD([param], lr=1, weight_rounding="nearest", backend=backend).step()
    torch.testing.assert_close(param.detach(), targets.to(dtype), rtol=0, atol=0, equal_nan=True)


@each_half
@pytest.mark.parametrize("target", [1.0003, -0.0123456, 3.3e-6, -2e-8])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, target):
    param = nn.Parameter(torch.zeros(200_000, dtype=dtype))
    param.grad_dtype = torch.float32
    param.grad = torch.full((200_000,), -target)
    ravine.SGD([param], lr=1).step()
    low, high = param.detach().unique()
    assert low.double() < target < high.double()
    assert torch.nextafter(low, high) == high
    assert param.double().mean().item() == pytest.approx(target, abs=0.004 * (high.item() - low.item()))


@pytest.mark.sampled
@each_format
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (ravine.AdamW, {"weight_decay": 0}),
        (ravine.Lion, {}),
        (ravine.Adafactor, {"relative_step": False, "scale_parameter": False}),
    ],
)
def test_bf16_weights_take_small_steps(cls, options, state_format, rounding):
    optimizer = cls(ones(), lr=1e-4, state_format=state_format, weight_rounding=rounding, **options)
    # The root of a noisy divisor is a little small on average, which lengthens the steps.
    slack = 0.01 if (cls, state_format) == (ravine.AdamW, "4bit") else 0.002
    assert steps_with(optimizer, 0.3, 500).mean() == pytest.approx(0.95, abs=slack)


def with_residual(optimizer):
    """The optimizer's one weight, with what compensation has kept of it."""
    (param,) = params_of(optimizer)
    coarse, residual = param.detach(), optimizer.state[param].get("weight_residual", torch.zeros(()))
    neighbour = torch.nextafter(coarse, torch.where(residual < 0, 0 * coarse, 2 * coarse))
    return coarse.double() + (neighbour - coarse).double() * residual.double().abs() / 256


@each_half
@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize(("lr", "expected"), [(1e-3, 0.9048), (1e-5, 0.999)])
def test_weight_decay_survives(dtype, rounding, lr, expected):
    optimizer = ravine.AdamW(ones(dtype), lr=lr, weight_decay=0.1, weight_rounding=rounding)
    steps_with(optimizer, 0.0, 1000)
    assert 1 - with_residual(optimizer).mean() == pytest.approx(1 - expected, rel=0.08)


@each_half
def test_compensated_weights_follow_fp32_ten_times_as_closely(dtype):
    start = weights([(64, 128)], dtype)[0].detach()

    def result(dtype, **options):
        optimizer = ravine.AdamW(
            [nn.Parameter(start.to(dtype, copy=True))], lr=1e-6, state_format="fp32", **options
        )
        (param,) = params_of(optimizer)
        for step in range(1000):
            param.grad = gradient(param.shape, step % 50).to(start.dtype).to(dtype)
            optimizer.step()
        return with_residual(optimizer)

    exact, stochastic, fine = (
        result(torch.float32),
        result(dtype),
        result(dtype, weight_rounding="compensated"),
    )
    assert (fine - exact).norm() < (stochastic - exact).norm() / 10


def test_a_zeroed_weight_survives_its_old_residual():
    optimizer = ravine.SGD(weights([(999,)], torch.bfloat16), weight_rounding="compensated")
    (param,) = train(optimizer, 3)
    param.data.zero_()
    assert not steps_with(optimizer, 0.0, 1).any()


@pytest.mark.parametrize("state_format", ["bf16", "8bit", "4bit"])
def test_the_second_moment_falls_as_in_fp32(state_format):
    def second_moment(state_format):
        optimizer = ravine.AdamW(ones(torch.float32), state_format=state_format)
        steps_with(optimizer, gradient((64, 128), 0), 50)
        steps_with(optimizer, 1e-6, 1000)
        return optimizer._decoded_state(params_of(optimizer)[0])["exp_avg_sq"].mean().item()

    assert second_moment(state_format) == pytest.approx(second_moment("fp32"), rel=0.05)


@each_code
def test_adagrads_sum_keeps_growing(state_format):
    optimizer = ravine.Adagrad(ones(torch.float32), state_format=state_format)
    steps_with(optimizer, 0.1, 5000)
    sums = optimizer._decoded_state(params_of(optimizer)[0])["sum"]
    assert sums.mean().item() == pytest.approx(50, rel=0.02)
    assert sums.std() < 15


@pytest.mark.sampled
@each_code
@pytest.mark.parametrize("cls", [ravine.AdamW, ravine.Lion, ravine.AdEMAMix, ravine.Prodigy])
@pytest.mark.parametrize("transposed", [False, True])
def test_rare_rows_beside_hot_ones(cls, state_format, transposed):
    def largest_steps(state_format):
        param = nn.Parameter(torch.zeros((64, 512) if transposed else (512, 64)))
        rows = param.detach().T if transposed else param.detach()
        options = {"d0": 1e-3, "d_coef": 1e-9} if cls is ravine.Prodigy else {}
        optimizer, largest = (
            cls([param], weight_decay=0, state_format=state_format, **options),
            torch.zeros(512),
        )
        for step in range(300):
            grad, before = torch.zeros(512, 64), rows.clone()
            grad[::4] = 1 + gradient((128, 64), step % 20)
            grad[1::4] = 1e-4 * (step % 50 == 0)
            param.grad = grad.T.contiguous() if transposed else grad
            optimizer.step()
            largest = largest.maximum((rows - before).abs().amax(1))
        assert hasattr(optimizer.state[param]["exp_avg"], "codes") == (state_format != "fp32")
        return largest

    coded, exact = largest_steps(state_format), largest_steps("fp32")
    assert not coded[2::4].any()
    assert 0 < coded[1::4].max() <= 2 * exact[1::4].max()


@each_code
@pytest.mark.parametrize(("rule", "name"), [("Lion", "exp_avg"), ("AdamW", "exp_avg_sq"), ("Prodigy", "s")])
def test_codes_are_ordered_and_finite_with_a_zero(state_format, rule, name):
    optimizer = RULES[rule].cls(ones(torch.float32), state_format=state_format)
    optimizer.init_state()
    ((param, state),) = optimizer.state.items()
    codes = state[name].codes.view(torch.uint8)
    is_packed = codes.numel() < param.numel()
    state[name].scales.fill_(1)
    codes.view(-1)[:256] = torch.arange(256)
    decoded = optimizer._decoded_state(param)[name].flatten()
    values = decoded[:32:2] if is_packed else decoded[:256]
    if state[name].codes.dtype == torch.int8:
        assert_equal([values[128:]], [-values[:128]])
        values = values[:128]
    assert values.isfinite().all()
    assert (values.diff() > 0).all()
    assert (values == 0).sum() == 1


@pytest.mark.sampled
@each_rule
@each_code
def test_gradients_of_any_size_stay_finite(rule, state_format):
    optimizer = rule.build(weights([(64, 64)]), state_format=state_format)
    sizes = torch.cat([torch.zeros(8), torch.logspace(-12, 4, 56)])
    for grad in (sizes[:, None] * gradient((64, 64), 0), sizes * gradient((64, 64), 1), 0.0):
        assert steps_with(optimizer, grad, 3).isfinite().all()


@pytest.mark.sampled
@each_rule
@each_backend
@pytest.mark.parametrize("state_format", ["fp32", "8bit"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_shows_in_the_weight_and_never_becomes_a_number(rule, backend, state_format, bad):
    optimizer = rule.build(weights([(64, 96)], torch.bfloat16), state_format=state_format, backend=backend)
    grad = gradient((64, 96), 0)
    grad[5, 7] = bad
    for grads in (grad, gradient((64, 96), 1)):
        assert not steps_with(optimizer, grads, 1)[5, 7].isfinite()


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize(("state_format", "tolerance"), [("bf16", 0.02), ("8bit", 0.1), ("4bit", 0.45)])
def test_low_precision_state_follows_fp32(rule, state_format, tolerance):
    shapes = [(64, 96), (96, 48)]
    narrow, exact = (train(rule.build(weights(shapes), state_format=f), 10) for f in (state_format, "fp32"))
    assert_follows(narrow, exact, weights(shapes), tolerance, flips=0.02)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adagrad", "Adafactor", "Lion", "Prodigy"])
def test_fp16_weights_with_tiny_and_huge_gradients(name):
    def result(dtype):
        optimizer = RULES[name].cls([nn.Parameter(torch.full((4, 500), 0.125, dtype=dtype))], weight_decay=0)
        return steps_with(optimizer, torch.tensor([[0], [1e-6], [1e-4], [300]]).half(), 10)

    half = result(torch.float16)
    assert (half[0] == 0.125).all()
    share = 0.2 if name == "Prodigy" else 0  # Its first steps are far below fp16's spacing, and d is noisy.
    moved, expected = (0.125 - each.mean(1) for each in (half, result(torch.float32)))
    torch.testing.assert_close(moved, expected, rtol=share, atol=5e-5)


@pytest.mark.parametrize(
    ("cls", "state_format", "model", "limit"),
    [
        (ravine.AdamW, "8bit", "gpt2", 2.15),
        (ravine.Lion, "8bit", "gpt2", 1.08),
        (ravine.AdamW, "8bit", "lora", 2.6),
        (ravine.AdamW, "4bit", "gpt2", 1.15),
        (ravine.Lion, "4bit", "gpt2", 0.6),
    ],
)
def test_bytes_of_state_a_weight(cls, state_format, model, limit):
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in MODELS[model]]
    optimizer = cls(params, state_format=state_format)
    optimizer.init_state()
    kept = sum(v.nbytes for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v))
    assert kept == sum(optimizer._layout(p).state_bytes() for p in params)
    assert 0.5 < kept / sum(param.numel() for param in params) <= limit


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float64, torch.float64)],
)
def test_automatic_state_dtype(dtype, expected):
    optimizer = ravine.Prodigy(weights(dtype=dtype))
    state = optimizer.state[train(optimizer, 1)[0]]
    assert {value.dtype for value in state.values() if torch.is_tensor(value)} == {expected}


def test_a_copy_of_the_weights_is_never_narrower_than_they_are():
    optimizer = ravine.Prodigy(weights(), state_format="4bit")
    assert_equal([optimizer.state[param]["p0"] for param in train(optimizer, 3)], weights())


@pytest.mark.sampled
@each_rule
def test_replicas_round_alike_and_leave_the_generator_alone(rule):
    results = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        results.append(train(rule.build(weights(dtype=torch.bfloat16), state_format="8bit"), 3))
        assert torch.equal(torch.get_rng_state(), before)
    assert_equal(*results)


@pytest.mark.parametrize("state_format", ["auto", "8bit"])
def test_noise_is_unrelated_between_tensors_steps_and_neighbours(state_format):
    params = ones() + ones()
    optimizer, rounded_down = ravine.Lion(params, lr=2**-9, state_format=state_format), []
    for _ in range(2):
        for param, size in zip(params, (1, 0.01 + gradient((64, 128), 0).abs()), strict=True):
            param.data.fill_(1)
            param.grad = (torch.ones_like(param) * size).to(param.dtype)
        optimizer.step()
        rounded_down += [(param != 1).flatten().float() for param in params]
    correlations = torch.stack(rounded_down + [rounded_down[0].roll(n) for n in (1, 2, 128)]).corrcoef()
    assert (correlations - torch.eye(7)).abs().max() < 0.06


@pytest.mark.sampled
@each_rule
@each_code
def test_checkpoints_hold_what_the_docs_say(rule, state_format):
    optimizer = rule.build(weights([(128, 64), (96, 48)]), state_format=state_format)
    for step in range(3):
        for param in params_of(optimizer):  # The last rows have an outlier channel.
            param.grad = gradient(param.shape, step)
            param.grad[40:, 5] *= 1e3
        optimizer.step()
    assert_holds_the_values_of(optimizer, optimizer.state_dict())


@each_code
@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_a_nan_that_is_written_to_quantized_state_is_not_lost(key, state_format):
    optimizer = ravine.AdamW(weights([(64, 96)]), state_format=state_format)
    state = optimizer.state[train(optimizer, 1)[0]]
    state[key][:, 3] = math.nan
    assert state[key][:, 3].isnan().all()


@each_code
@pytest.mark.parametrize("name", ["AdamW", "Lion", "AdEMAMix", "Muon"])
def test_writing_back_what_was_read_changes_nothing(name, state_format):
    optimizer = RULES[name].build(weights([(64, 96)]), state_format=state_format)
    state = optimizer.state[train(optimizer, 2)[0]]
    for key in [key for key in state if hasattr(state[key], "codes")]:
        before = state[key].clone()
        assert_follows([state[key].mul_(1)], [before], [0 * before], 1e-6, flips=0.02)
