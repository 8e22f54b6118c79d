"""Tensors whose memory is not their values, and gradients whose squares overflow."""

import pytest
import torch
from marks import each_backend, each_format, each_rule
from table import RULES, assert_equal, assert_follows, gradient, params_of, through_a_file, train, weights
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ravine

SHAPES = [(64, 96), (37,)]
LAZY = {
    "negation": lambda x: torch._neg_view(-x),
    "copy on write": lambda x: torch._lazy_clone(x),
    "sparse": lambda x: x.to_sparse(),
    "zero": lambda x: torch._efficientzerotensor(x.zero_().shape),
}


@each_backend
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_a_lazy_gradient_on_a_later_step_counts_as_its_values(lazy, name, backend):
    optimizer, plain = (RULES[name].build(weights(SHAPES), backend=backend) for _ in range(2))
    for param, other in zip(train(optimizer, 1), train(plain, 1), strict=True):
        other.grad = gradient(param.shape, 1)
        param.grad = lazy(other.grad)
    optimizer.step()
    plain.step()
    assert_equal(train(optimizer, [2]), train(plain, [2]))


@each_backend
def test_lazy_weights_and_state_count_as_their_values(backend):
    params = [nn.Parameter(torch._neg_view(-weight.detach())) for weight in weights(SHAPES)]
    optimizer = RULES["Prodigy"].build(params, backend=backend)
    state = optimizer.state[train(optimizer, 1)[0]]
    state["exp_avg"], state["s"] = torch._neg_view(-state["exp_avg"]), torch._lazy_clone(kept := state["s"])
    before = kept.clone()
    assert_equal(train(optimizer, [1, 2]), train(RULES["Prodigy"].build(weights(SHAPES), backend=backend), 3))
    assert torch.equal(kept, before)


@each_rule
def test_fake_parameters_get_fake_state(rule):
    with FakeTensorMode():
        params = [torch.empty(shape, requires_grad=True) for shape in ((1024, 1024), (37,))]
        optimizer = rule.build(params, state_format="8bit")
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.step()
    real = rule.build(weights([(1024, 1024), (37,)]), state_format="8bit")
    real.init_state()
    for fake, expected in zip(optimizer.state.values(), real.state_dict()["state"].values(), strict=True):
        assert fake.pop("step") == expected.pop("step") + 2
        assert {k: (v.shape, v.dtype) for k, v in fake.items()} == {
            k: (v.shape, v.dtype) for k, v in expected.items()
        }


@pytest.mark.parametrize("steps", [0, 1])
def test_real_parameters_are_refused_while_torch_only_pretends(steps):
    optimizer = RULES["Lamb"].build(weights(SHAPES))
    before = [param.detach().clone() for param in train(optimizer, steps)]
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="FakeTensorMode"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="make_fx"):
        make_fx(lambda: optimizer.step())()
    assert_equal(params_of(optimizer), before)
    with FlopCounterMode(display=False):
        train(optimizer, [steps])
    assert_equal(params_of(optimizer), train(RULES["Lamb"].build(weights(SHAPES)), steps + 1))


def test_a_weight_without_plain_values_is_refused_before_any_write():
    params = [*weights(SHAPES), FakeTensorMode().from_tensor(torch.ones(4)).requires_grad_()]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match="cannot be copied to or from a plain tensor"):
        ravine.AdamW(params).step()
    assert_equal(params[:-1], weights(SHAPES))


@pytest.mark.parametrize("state_format", ["fp32", "8bit"])
def test_torchaos_int8_weights_train_as_under_its_own_adamw(state_format):
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight as Int8

    def trained(cls, **options):
        torch.manual_seed(0)
        param = nn.Parameter(Int8.from_float(weights([(64, 96)])[0].detach()))
        with torch.compiler.set_stance("force_eager"):
            return [train(cls([param], lr=0.02, **options), 5)[0].dequantize()]

    assert_follows(
        trained(ravine.AdamW, state_format=state_format), trained(_AdamW), weights([(64, 96)]), 0.1
    )


FOR_MATRICES = [
    "Adafactor",
    "CAME",
    "ProdigyPlusScheduleFree",
    *(name for name in RULES if RULES[name].uses_torch_code),
]


@pytest.mark.parametrize("name", sorted(RULES.keys() - FOR_MATRICES))
@pytest.mark.parametrize("state_format", ["auto", "8bit"])
def test_a_complex_parameter_is_a_pair_of_real_ones(name, state_format):
    real = RULES[name].build(weights([(64, 48, 2)]), state_format=state_format)
    param = nn.Parameter(torch.view_as_complex(weights([(64, 48, 2)])[0].detach()))
    optimizer = RULES[name].build([param], state_format=state_format)
    for step in range(3):
        param.grad = torch.view_as_complex(gradient((64, 48, 2), step)).conj().resolve_conj().conj()
        optimizer.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal([torch.view_as_real(param)], train(real, 3))


@pytest.mark.parametrize("name", FOR_MATRICES)
def test_rules_for_matrices_refuse_complex_ones(name):
    with pytest.raises(TypeError, match="view_as_complex"):
        train(RULES[name].build([torch.zeros(4, 4, dtype=torch.complex64, requires_grad=True)]), 1)


def after_an_outlier(optimizer, size):
    (param,) = train(optimizer, 2)
    param.grad[0, 0] = size
    optimizer.step()
    return train(optimizer, range(2, 6))[0]


@pytest.mark.sampled
@each_rule
@each_format
def test_one_huge_gradient_leaves_the_other_weights_finite(rule, state_format):
    for size in (1e16, 1e19, 1e21, -1e30):
        param = after_an_outlier(rule.build(weights([(64, 96)]), state_format=state_format), size)
        assert param.flatten()[1:].isfinite().all(), size


@each_backend
@pytest.mark.parametrize(
    ("name", "state_format"), [("AdamW", "8bit"), ("AdamW", "4bit"), ("Adafactor", "fp32")]
)
def test_a_gradient_whose_square_overflows_counts_as_zero_but_infinity_shows(name, state_format, backend):
    huge, zero, infinite = (
        after_an_outlier(
            RULES[name].build(weights([(64, 96)]), state_format=state_format, backend=backend), size
        )
        for size in (1e21, 0, torch.inf)
    )
    assert_equal([huge], [zero])
    assert infinite[0, 0].isnan()


class OutOfMemory(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.div:
            raise torch.OutOfMemoryError("Out of memory.")
        return function(*args, **(kwargs or {}))


def test_an_error_in_the_middle_of_a_step_says_what_it_has_left():
    optimizer = ravine.AdamW(weights(), backend="eager")
    train(optimizer, 1)
    with OutOfMemory(), pytest.raises(torch.OutOfMemoryError, match="earlier checkpoint"):
        optimizer.step()
    for later in (optimizer.step, optimizer.state_dict):
        with pytest.warns(RuntimeWarning, match="interrupted"):
            later()
