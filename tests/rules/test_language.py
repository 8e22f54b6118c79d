"""`ravine.rules`, as somebody outside the package uses it."""

import math
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from marks import each_backend
from table import RULES, train, weights
from typer.testing import CliRunner

import ravine
from ravine import rules
from ravine._cli.app import app
from ravine._optimizer.registry import NAMED


@pytest.fixture(autouse=True)
def _forget_names():
    known = set(NAMED)
    yield
    for name in set(NAMED) - known:
        del NAMED[name]


def signum(x, update, beta=rules.option(0.9, "The momentum's decay rate.", "[0, 1)")):
    return rules.sign(x.average("exp_avg", update, beta))


ARITHMETIC = {
    "square": lambda m, g, w: g**2 + g**-2 + abs(g) ** 1.5 + abs(g) ** 0.3,
    "power": lambda m, g, w: 2**g + abs(w) ** g,
    "comparisons": lambda m, g, w: m.where(g == g, g, w) + m.where(g != g, g, w) + (g > 0) * w,
    "logic": lambda m, g, w: m.where(~(g > 0) | (w > 0), g, w),
    "exp and log": lambda m, g, w: m.exp(20 * g) + m.log(abs(g)),
    "angles": lambda m, g, w: m.tanh(10 * g) + m.atan2(g, w),
}


@each_backend
@pytest.mark.parametrize("formula", ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic_is_torchs(formula, backend):
    rule = rules.optimizer("Formula", lambda x, update: formula(rules, update, x.weight), lr=1.0)
    (start,), (param,) = weights([(40, 50)]), train(rule(weights([(40, 50)]), backend=backend), 1)
    expected = start.double() - formula(torch, param.grad.double(), start.double())
    torch.testing.assert_close(param.double(), expected, rtol=1e-5, atol=1e-5)


MISTAKES = [
    (lambda x, u: u if u > 0 else -u, "rules.where"),
    (lambda x, u: torch.sqrt(u), "rules.sqrt"),
    (lambda x, u: math.sqrt(u), "rules"),
    (lambda x, u: u.clamp(0, 1), "at_least"),
    (lambda x, u: x.average("grad", u, 0.9), "cannot be named 'grad'"),
    (lambda x, u: x.store("m", u), "read it with x.state first"),
    (lambda x, u: x.average("m", u, 0.9) + x.average("m", u, 0.8), "stored twice"),
    (lambda x, u: x.average("m", u, 0.9, per="row"), "Take rules.mean"),
    (lambda x, u: x.state("m", "square"), "Did you mean 'squares'"),
    (lambda x, u: rules.mean(x.lr), "nothing to sum"),
]


@pytest.mark.parametrize(("transform", "message"), MISTAKES)
def test_a_mistake_is_reported_at_its_line_when_the_rule_is_defined(transform, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message) as caught:
        rules.optimizer("Wrong", transform)
    assert transform.__code__.co_firstlineno in [each.lineno for each in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("transform", "declared", "message"),
    [
        (lambda x, u: None, {}, r"test_language.py, line \d+\) must return the new update"),
        (lambda x: x.grad, {}, "must take x and update first"),
        (lambda x, u, beta=0.9: u, {}, r"write beta=rules.option\(0.9\)"),
        (lambda x, u, beta: u, {}, "which no rules.option declares"),
        (lambda x, u: u + x.state("m"), {}, "never stored"),
        (signum, {"bta": 0.5}, "Did you mean 'beta'"),
        (signum, {"names": "lion"}, "is taken by"),
        (signum, {"names": "signum8bit"}, "format's suffix"),
    ],
)
def test_a_wrong_declaration_is_refused(transform, declared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rules.optimizer("Wrong", transform, **declared)


def test_a_registered_rule_has_what_the_built_in_ones_have(tmp_path):
    rule = rules.optimizer("Signum", signum, rules.cautious, lr=1e-3, names="signum")
    ravine.testing.check(rule, beta=0.5, weight_decay=0.1)
    model = torch.nn.Linear(64, 96)
    config = {
        "optim": "ravine_signum8bit",
        "learning_rate": "1e-2",
        "optim_args": "beta=0.5",
        "num_train_epochs": 1,
    }
    optimizer = ravine.from_config(config, model)
    assert (type(optimizer), optimizer.defaults["beta"], optimizer.defaults["state_format"]) == (
        rule,
        0.5,
        "8bit",
    )
    doctor = ravine.Doctor(optimizer, model)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := model(torch.randn(16, 64)).square().mean()).backward()
        optimizer.step()
        doctor.record(loss)
    assert doctor._recorder.history.replays
    assert "wrong_step" not in [finding.kind for finding in doctor.report().findings]
    with pytest.raises(ValueError, match=r"beta must lie in \[0, 1\)"):
        rule(weights(), beta=1)
    shown = CliRunner().invoke(app, ["explain", "signum8bit", "--dtype", "bf16"]).output
    assert "moves 8.12 bytes" in shown
    timed = CliRunner().invoke(app, ["bench", "signum", "--model", "tiny", "--seconds", "0"])
    assert timed.exit_code == 0, timed.output


def test_another_packages_entry_point_registers_its_rule(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "from ravine import rules\nrules.optimizer('Plain', lambda x, u: u, names='plain')"
    )
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1")
    (info / "entry_points.txt").write_text("[ravine.rules]\nplain = theirs")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    run = subprocess.run(
        [sys.executable, "-m", "ravine", "explain", "plain"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "moves 12 bytes" in run.stdout, run.stderr


@pytest.mark.parametrize(
    ("transform", "fault"),
    [
        (lambda x, u: u * 1.1, "agrees with the reference: off by"),
        (lambda x, u: u / rules.rms(u), "stays finite: not with gradients of size 0"),
        (lambda x, u: rules.where(u > 0, 1, -1), "shows a nan gradient"),
        (lambda x, u: setattr(x, "lr", 1e-3) or u, "lr 0 freezes the weights"),
    ],
)
def test_check_finds_faults(transform, fault):
    with pytest.raises(AssertionError, match=fault):
        ravine.testing.check(rules.optimizer("Faulty", transform), torch.optim.SGD)


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if not rule.cls._rule.reference])
def test_check_passes_the_built_in_rules(name):
    ravine.testing.check(RULES[name].cls, tolerance=0.01, **RULES[name].options)


@pytest.mark.exhaustive
def test_the_example_trains_the_demos_model_with_8_bit_state():
    runpy.run_path(str(Path(__file__).parents[2] / "examples/adams.py"))
    _, plain, quantized = ravine.compare(["adams", "adams8bit"], steps=30).results
    assert quantized.validation_loss < 0.9 * quantized.curve[min(quantized.curve)]
    assert quantized.validation_loss == pytest.approx(plain.validation_loss, rel=0.02)
    assert quantized.state_bytes < 0.35 * plain.state_bytes
