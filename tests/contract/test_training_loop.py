"""Schedulers, loss scalers, closures, hooks, autograd and torch.compile around the step."""

import pytest
import torch
from marks import each_backend, each_rule
from table import RULES, assert_equal, assert_follows, flat, gradient, params_of, train, weights
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import ravine
from ravine._compiler.program import program_for


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize("decay_scaling", ["lr", "schedule"])
def test_weights_stand_still_while_lr_is_zero(rule, decay_scaling):
    params = weights(dtype=torch.bfloat16)
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.0}]
    optimizer = rule.build(groups, decay_scaling=decay_scaling, state_format="8bit")
    factors = [0, 0, 0.5, 1, 1, 0.5, 0]
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: factors[step % len(factors)])
    for step, factor in enumerate(factors):
        before = flat(params)
        for index, param in enumerate(params):  # LoRA's first gradient is all zero.
            param.grad = (gradient(param.shape, step, index) * (step > 0)).bfloat16()
        optimizer.step()
        scheduler.step()
        assert flat(params).isfinite().all()
        assert torch.equal(flat(params), before) == (factor == 0)
    assert_equal(params[1:], weights(dtype=torch.bfloat16)[1:])


@pytest.mark.parametrize("lr", [1e-2, torch.tensor(1e-2)])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_one_cycle_moves_lr_and_momentum_without_a_new_kernel(name, lr):
    results = []
    for package in (ravine, torch.optim):
        optimizer = getattr(package, name)(weights(), lr=lr * 1)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
        for step in range(9):
            train(optimizer, [step])
            scheduler.step()
            if step == 0:
                traced = program_for.cache_info().misses
        assert program_for.cache_info().misses == traced
        results.append(params_of(optimizer))
    assert_follows(*results, weights(), 1e-5)


def test_a_tensor_lr_that_is_filled_in_place_is_read_on_every_step():
    optimizer, twin = ravine.SGD(weights()), ravine.SGD(weights())
    optimizer.param_groups[0]["lr"] = lr = torch.tensor(1.0)
    for step in range(3):
        lr.fill_(0.5**step)
        twin.param_groups[0]["lr"] = 0.5**step
        assert_equal(train(optimizer, [step]), train(twin, [step]))


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize("unscales", [False, True])
def test_steps_that_a_loss_scaler_skips_leave_no_trace(rule, unscales):
    optimizer, twin = (rule.build(weights(), max_grad_norm=1.0) for _ in range(2))
    scaler, params = torch.amp.GradScaler("cpu"), params_of(optimizer)
    for step in range(6):
        optimizer.zero_grad()
        loss = sum((param * gradient(param.shape, step, i)).sum() for i, param in enumerate(params))
        scaler.scale(loss * (float("inf") if step in (0, 3) else 1)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_equal(params, train(twin, [1, 2, 4, 5]))
    assert optimizer.state_dict()["param_groups"] == twin.state_dict()["param_groups"]


def test_the_closure_runs_first_with_gradients_on_and_hooks_fire_once():
    ravine.Adam(weights())  # torch wraps a class's step when it is first built, a parent's too
    (param,), events = weights([(4,)]), []
    optimizer = ravine.AdamW([param])
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        param.sum().backward()
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    assert events == ["before", "closure", "after"]
    assert optimizer.state[param]["step"] == 1


@each_backend
def test_autograd_notices_that_a_saved_weight_has_changed(backend):
    optimizer = ravine.Lion(weights(), backend=backend)
    pending = params_of(optimizer)[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_global_hooks_and_the_profiler_see_the_step():
    optimizer, seen = ravine.Lion(weights()), []
    with register_optimizer_step_post_hook(lambda stepped, *_: seen.append(stepped)):
        train(optimizer, 1)
    with torch.profiler.profile() as profile:
        train(optimizer, 1)
    assert seen == [optimizer]
    assert "Optimizer.step#Lion.step" in {event.name for event in profile.events()}


def test_a_first_step_in_inference_mode_does_not_spoil_later_ones():
    optimizer, twin = (RULES["Lamb"].build(weights()) for _ in range(2))
    with torch.inference_mode():
        train(optimizer, 1)
    assert_equal(train(optimizer, [1]), train(twin, 2))


def test_torchs_default_dtype_and_autocast_do_not_reach_the_step():
    for name in ("Muon", "Adafactor"):
        expected = train(RULES[name].build(weights()), 2)
        with torch.autocast("cpu", torch.bfloat16):
            assert_equal(train(RULES[name].build(weights()), 2), expected)


@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
def test_a_compiled_step_equals_the_plain_one_and_stops_compiling(name):
    optimizer, twin = (RULES[name].build(weights()) for _ in range(2))
    schedulers = [lr_scheduler.ExponentialLR(own, 0.9) for own in (optimizer, twin)]
    torch._dynamo.reset()
    frames = torch._dynamo.utils.counters["frames"]
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    counts = []
    for step in range(8):
        for param, other in zip(params_of(optimizer), train(twin, [step]), strict=True):
            param.grad = other.grad
        compiled()
        for scheduler in schedulers:
            scheduler.step()
        counts.append(frames["total"])
    assert_equal(params_of(optimizer), params_of(twin))
    assert counts[2] == counts[-1] > 0
