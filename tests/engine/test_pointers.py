"""Tensors may be moved, replaced or freed between steps, and no kernel may write where they were."""

import gc
import weakref

import pytest
import torch
from marks import each_backend, each_rule
from table import RULES, assert_equal, params_of, train, weights

import ravine
from ravine._backends import select
from ravine._backends.llvm.backend import LlvmBackend

each_kind = pytest.mark.parametrize("rule", [RULES[name] for name in ("AdamW", "Adafactor", "Prodigy")])


@each_kind
def test_moved_weights_and_state_are_followed(rule):
    optimizer, twin = rule.build(weights()), rule.build(weights())
    left_behind = []
    for step in range(4):
        for param in train(optimizer, [step]):
            state = optimizer.state[param]
            key = list(state)[1 + step % 2]
            left_behind += [(old, old.clone()) for old in (param.data, state[key])]
            param.data, state[key] = param.data.clone(), state[key].clone()
            optimizer.state[param] = dict(state)
    assert_equal(params_of(optimizer), train(twin, 4))
    assert all(torch.equal(old, copy) for old, copy in left_behind)


def test_a_model_cast_between_steps_takes_its_state_along():
    optimizer = ravine.AdamW(weights())
    (param, *_) = train(optimizer, 2)
    before = optimizer.state[param]["exp_avg"]
    param.data = param.data.bfloat16()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(
        optimizer.state[param]["exp_avg"], (0.9 * before).bfloat16(), rtol=0.02, atol=0
    )


def test_a_format_changed_between_steps_converts_the_state():
    optimizer, twin = ravine.AdamW(weights()), ravine.AdamW(weights())
    train(optimizer, 3)
    optimizer.param_groups[0]["state_format"] = "8bit"
    param, expected = train(optimizer, [3])[0], train(twin, 4)[0]
    assert hasattr(optimizer.state[param]["exp_avg"], "codes")
    difference = optimizer.state[param]["exp_avg"] - twin.state[expected]["exp_avg"]
    assert difference.norm() < 0.1 * twin.state[expected]["exp_avg"].norm()


def resize(param, optimizer):
    param.data = param.data[:5]


def shrink_state(param, optimizer):
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"][:5]


def shrink_gradient(param, optimizer):
    param.grad.data = param.grad.data[:5]


def free(param, optimizer):
    param.untyped_storage().resize_(0)


def free_gradient(param, optimizer):
    param.grad.untyped_storage().resize_(0)


def free_state(param, optimizer):
    optimizer.state[param]["exp_avg"].untyped_storage().resize_(0)


@each_backend
@pytest.mark.parametrize("damage", [resize, shrink_state, shrink_gradient, free, free_gradient, free_state])
def test_a_tensor_that_no_longer_fits_stops_the_step_before_any_write(damage, backend):
    optimizer = ravine.AdamW(weights(), backend=backend)
    first, second, *_ = train(optimizer, 1)
    before = first.detach().clone()
    damage(second, optimizer)
    with pytest.raises(ValueError, match=r"shape|memory"):
        optimizer.step()
    assert torch.equal(first, before)
    assert optimizer.state[first]["step"] == 1


@each_rule
def test_nothing_keeps_a_gradient_or_replaced_state_alive(rule):
    optimizer = rule.build(weights())
    gc.disable()
    try:
        param = train(optimizer, 2)[0]
        held = [weakref.ref(t) for t in (param.grad, *optimizer.state[param].values()) if torch.is_tensor(t)]
        optimizer.zero_grad()
        optimizer.state.clear()
        assert not any(ref() is not None for ref in held)
    finally:
        gc.enable()


def test_parameters_that_share_memory_are_refused():
    buffer = torch.zeros(10)
    with pytest.raises(ValueError, match="Parameters 0 and 1 share memory"):
        train(ravine.Lion([torch.nn.Parameter(buffer[:6]), torch.nn.Parameter(buffer[4:])]), 1)
    assert not buffer.any()
    train(ravine.Lion([torch.nn.Parameter(buffer[:5]), torch.nn.Parameter(buffer[5:])]), 1)
    assert buffer.all()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(torch.zeros(3).to(torch.float8_e4m3fn), "Use fp32"), (torch.zeros(1).expand(3), "expanded view")],
)
def test_parameters_that_no_back_end_takes(tensor, message):
    params = [*weights(), torch.nn.Parameter(tensor)]
    optimizer = ravine.AdamW(params)
    with pytest.raises((TypeError, ValueError), match=message):
        train(optimizer, 1)
    assert_equal(params[:-1], weights())
    assert not optimizer.state


class Tagged(torch.nn.Parameter):
    pass


class Logged(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("cls", "backend"), [(Tagged, "llvm"), (Logged, "eager")])
def test_a_subclass_is_fused_unless_it_changes_torchs_functions(cls, backend):
    optimizer = ravine.AdamW([cls(param.data) for param in weights()])
    assert_equal(train(optimizer, 2), train(ravine.AdamW(weights()), 2))
    assert ["Logged" in why for why in optimizer.unfused_parameters().values()] == [True] * 5 * (
        cls is Logged
    )
    assert optimizer.active_backends() == (backend,)


def test_compiled_code_outlives_the_back_end_that_made_it(monkeypatch):
    monkeypatch.setattr(select, "_load", lambda _: LlvmBackend())
    optimizer = ravine.AdamW(weights())
    train(optimizer, 1)
    monkeypatch.undo()
    gc.collect()
    assert_equal(train(optimizer, [1]), train(ravine.AdamW(weights()), 2))
