"""Random rules on each back end, against the same formulas in plain torch operations on fp64."""

import random

import pytest
import torch
from table import gradient, weights

from ravine import rules

SHAPES = [(5, 40), (130, 130), (2, 17, 19), (5, 40)]
KEPT = {"tensor": "tensor", "rows": "row", "columns": "column"}
STATES, STATISTICS = ("a", "b", "c"), ("rows", "columns")
# All continuous, so that a last bit cannot turn a branch.
OPERATIONS = [
    lambda m, x, y: x + y,
    lambda m, x, y: x - 0.5 * y,
    lambda m, x, y: x * y / (1 + abs(x * y)),
    lambda m, x, y: m.lr * x + y,
    lambda m, x, y: x - y * (1 / m.count),
    lambda m, x, y: m.sqrt(x * x + 1),
    lambda m, x, y: m.where(x < y, y, x),
    lambda m, x, y: -x,
    lambda m, x, y: x,
]


def formulas(seed, m, until_the_report=False):
    """`m` gives the operations and inputs, as expressions or as tensors."""
    choose = random.Random(seed)
    states = STATES[: choose.randint(1, 3)]
    whole, small = [m.weight, m.grad, *map(m.state, states)], []
    statistics = [name for name in STATISTICS if choose.random() < 0.25]

    def grow(count):
        for _ in range(count):
            if choose.random() < 0.2:
                small.append(m.mean(choose.choice(whole), choose.choice(["tensor", *statistics])))
            whole.append(choose.choice(OPERATIONS)(m, choose.choice(whole), choose.choice(whole + small)))

    grow(choose.randint(0, 4))
    for name in statistics:
        small.append(old := m.statistic(name))
        small.append(m.store(name, 0.5 * old + m.mean(choose.choice(whole), name)))
    if choose.random() < 0.4:
        m.report(choose.choice(whole))
        if until_the_report:
            return None
        whole.append(choose.choice(whole) + m.next_level())
    grow(choose.randint(0, 6))
    for name in states:  # Often another state's old value, or one that a later line still needs.
        m.store(name, choose.choice(whole))
    grow(choose.randint(0, 2))
    return None if until_the_report else choose.choice(whole[1:])


class Traced:
    sqrt, where = staticmethod(rules.sqrt), staticmethod(rules.where)

    def __init__(self, x):
        self.weight, self.grad, self.count, self.lr, self.store = x.weight, x.grad, x.count, x.lr, x.store
        self.state = x.state
        self.statistic = lambda name: x.state(name, per=KEPT[name])
        self.mean = lambda value, kept: rules.mean(value, KEPT[kept])
        self.report = lambda value: x.report("total", value)
        self.next_level = lambda: x.next.level


class Plain:
    sqrt, where = staticmethod(torch.sqrt), staticmethod(torch.where)

    def __init__(self, weight, grad, old, lr, level):
        self.weight, self.grad, self.lr, self._old, self.reported = weight, grad, lr, old, 0.0
        self.count = old.get("step", 0) + 1
        self.new, self.next_level = {"step": self.count}, lambda: level

    def state(self, name):
        return self._old.get(name, torch.zeros_like(self.weight))

    def statistic(self, name):
        return self._old.get(name, self.mean(torch.zeros_like(self.weight), name))

    def store(self, name, value):
        self.new[name] = value
        return value

    def mean(self, value, kept):
        return value.mean() if kept == "tensor" else value.mean(-1 if kept == "rows" else -2, keepdim=True)

    def report(self, value):
        self.reported = float(value.sum())


def next_level(level, total):
    return 0.5 * level + 1e-4 * total


def rule_for(seed):
    def transform(x, update):
        weight = formulas(seed, Traced(x))
        x.lr = 1
        return x.weight - weight

    def advance(total, level=rules.running(0.0)):
        return {"level": next_level(level, total("total"))}

    return rules.optimizer("Random", transform, advance=advance)


def assert_follows_its_formulas(seed, backend, dtype):
    params, choose = weights(SHAPES, dtype), random.Random(seed)
    optimizer = rule_for(seed)(params, backend=backend)
    expected, states, level = [p.detach().double().clone() for p in params], [{} for _ in params], 0.0
    for step in range(3):
        optimizer.param_groups[0]["lr"] = lr = choose.uniform(0.1, 1)
        stepping = [index for index in range(len(params)) if choose.random() < 0.8]
        for index, param in enumerate(params):
            param.grad = gradient(param.shape, step, index).to(dtype) if index in stepping else None
        optimizer.step()

        def evaluations(level, lr=lr, stepping=stepping):
            return {i: Plain(expected[i], params[i].grad.double(), states[i], lr, level) for i in stepping}

        for plain in (reports := evaluations(None)).values():
            formulas(seed, plain, until_the_report=True)
        level = next_level(level, sum(plain.reported for plain in reports.values()))
        for index, plain in evaluations(level).items():
            expected[index], states[index] = formulas(seed, plain), plain.new

    tolerance = 1e-4 if dtype is torch.float32 else 1e-10
    for param, weight, state in zip(params, expected, states, strict=True):
        actual = {"weight": param, **optimizer.state[param]}
        for name, value in (state | {"weight": weight}).items():
            pair = (torch.as_tensor(each).detach().double().flatten() for each in (actual[name], value))
            torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, msg=f"{name} of rule {seed}")


@pytest.mark.parametrize(
    ("backend", "dtype", "seeds"),
    [
        ("eager", torch.float32, range(150)),
        ("eager", torch.float64, range(150, 200)),
        ("llvm", torch.float32, range(50)),
        pytest.param("eager", torch.float32, range(200, 2000), marks=pytest.mark.exhaustive),
        pytest.param("llvm", torch.float32, range(200, 700), marks=pytest.mark.exhaustive),
    ],
)
def test_random_rules(backend, dtype, seeds):
    for seed in seeds:
        assert_follows_its_formulas(seed, backend, dtype)


@pytest.mark.exhaustive
def test_random_rules_under_tritons_interpreter(monkeypatch):
    backend = pytest.importorskip("ravine._backends.triton.backend")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(backend.TritonBackend, "_fault", lambda *_: None)
    for seed in range(4):
        assert_follows_its_formulas(seed, "triton", torch.float32)
