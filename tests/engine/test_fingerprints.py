"""Every step compares each tensor's fingerprint with that of the last one checked in its place."""

import pytest
import torch
from table import RULES, assert_equal, train, weights

from ravine._backends.fingerprints import choice, compiled, fields, portable
from ravine._optimizer import planner
from ravine._runtime import bucket

each_reader = pytest.mark.parametrize("read", [choice.reader(), portable.fingerprints], ids=["C", "Python"])
CHANGES = {
    "dtype": lambda x: x.view(torch.float16)[:, :4],
    "shape": lambda x: x[:3],
    "strides": lambda x: x.T,
    "dimensions": lambda x: x[None],
    "negation": torch._neg_view,
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "class": lambda x: x.as_subclass(type("Other", (torch.Tensor,), {})),
    "freed": lambda x: x.untyped_storage().resize_(0) or x,
    "no tensor": lambda x: None,
}


def test_this_torch_gets_the_compiled_reader():
    assert isinstance(choice.reader(), compiled.CompiledReader)


@each_reader
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_whatever_a_kernel_relies_on_shows(read, change):
    first, second = torch.zeros(4, 4), torch.zeros(20)[4:].view(4, 4)
    digests, addresses = read([first, second, change(torch.zeros(4, 4))]).tolist()
    assert 0 != digests[0] == digests[1] != digests[2]
    assert addresses[:2] == [first.data_ptr(), second.data_ptr()]


@pytest.mark.parametrize("field", ["offset", "dtype_and_device", "keys", "strides", "nbytes"])
def test_a_reader_that_misses_a_field_is_not_used(field, monkeypatch):
    found = fields.find_fields()
    wrong = {"nbytes": found.data, "strides": found.sizes}.get(field, found.ndim)
    monkeypatch.setattr(compiled, "find_fields", lambda: found._replace(**{field: wrong}))
    assert choice.reader.__wrapped__() is portable.fingerprints


def test_an_untested_torch_has_none_of_its_fields_read(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.130.0+cpu")
    monkeypatch.setattr(compiled, "find_fields", pytest.fail)
    assert choice.reader.__wrapped__() is portable.fingerprints


def test_the_python_reader_gives_the_same_steps(monkeypatch):
    expected = train(RULES["Lamb"].build(weights(), state_format="8bit"), 3)
    monkeypatch.setattr(bucket, "reader", lambda: portable.fingerprints)
    assert_equal(train(RULES["Lamb"].build(weights(), state_format="8bit"), 3), expected)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Muon"])
def test_absent_gradients_need_no_new_plan_and_leave_others_alone(name, monkeypatch):
    plans, replan = [], planner.Planner._replan
    monkeypatch.setattr(planner.Planner, "_replan", lambda *args: plans.append(1) or replan(*args))
    shapes, generator = [(8, 16)] * 12, torch.Generator().manual_seed(0)
    params, alone = weights(shapes), weights(shapes)
    optimizer, others = RULES[name].build(params), [RULES[name].build([each]) for each in alone]
    for _ in range(8):
        for param, other in zip(params, alone, strict=True):
            grad = torch.randn(param.shape, generator=generator)
            param.grad = other.grad = grad if grad[0, 0] > -0.5 else None
        optimizer.step()
        for other in others:
            other.step()
    assert len(plans) == 1 + len(others)
    assert_equal(params, alone)
