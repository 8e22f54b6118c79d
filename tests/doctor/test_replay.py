"""A sampled step of every rule agrees with its fp64 reference, and a spoilt one does not."""

import pytest
import torch
from marks import each_rule
from patient import kinds
from table import RULES, STORAGES, gradient, weights
from torch import nn

import ravine
from ravine._rules import newton_schulz

# The first is replayed in part by the rules that allow it; it has quantized state either way.
SHAPES = ((128, 96), (37,))
VARIANTS = {
    "fp32-clipped": (torch.float32, {"max_grad_norm": 0.05}),
    "bf16-8bit": STORAGES["bf16-8bit"],
    "bf16-4bit": STORAGES["bf16-4bit"],
}


def watch(build, dtype=torch.float32, steps=10, shapes=SHAPES, gradient=gradient):
    model = nn.ParameterList(weights(shapes, dtype))
    optimizer = build(model.parameters())
    doctor = ravine.Doctor(optimizer, model)
    for step in range(steps):
        for index, param in enumerate(model):
            param.grad = gradient(param.shape, step, index).to(dtype)
        optimizer.step()
        doctor.record(1.0)
    return doctor.report(), list(doctor._recorder.history.replays.values())


def replayed(rule):
    """A matrix that has state of other shapes, such as a basis, is not replayed."""
    return "1" if rule.cls in (ravine.SOAP, ravine.GaLore, ravine.APOLLO) else "0"


def scaling_its_step(rule, factor):
    def build(params, **options):
        optimizer = rule(params, **options)
        planner, chain = optimizer._stepper.planner, rule._rule.chain
        planner.rule = lambda x, o: x.weight + factor * (chain(x, o) - x.weight)
        return optimizer

    return build


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize(("dtype", "options"), VARIANTS.values(), ids=VARIANTS)
def test_a_right_step_passes(rule, dtype, options):
    _, replays = watch(lambda params: rule.build(params, backend="eager", **options), dtype)
    assert [(each.layer, each.is_wrong) for each in replays] == [(replayed(rule), False)]
    assert replays[0].expected_update > 0


@pytest.mark.parametrize("name", ["Lion", "Lamb", "Prodigy", "Adafactor"])
def test_compiled_steps_pass_on_matrices_and_vectors(name):
    _, replays = watch(lambda params: RULES[name].build(params, backend="llvm"), steps=34)
    assert [(each.layer, each.is_wrong) for each in replays] == [("0", False), ("1", False)]


@each_rule
def test_a_step_of_the_wrong_length_is_found(rule):
    spoilt = scaling_its_step(rule.cls, 1.1)
    report, _ = watch(lambda params: spoilt(params, backend="eager", **rule.options))
    assert (kinds(report)[0], report.findings[0].layers) == ("wrong_step", (replayed(rule),))


def of_rank_four(shape, step, index):
    return gradient((shape[0], 4), step, 1) @ gradient((4, shape[1]), 0, 2)


@pytest.mark.parametrize("cls", [ravine.Muon, ravine.NorMuon])
@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize(
    ("factor", "grads", "is_wrong"),
    [
        (1, gradient, False),
        (1.1, gradient, True),
        (0.9, gradient, True),
        (1, of_rank_four, False),
        (1.1, of_rank_four, True),
    ],
)
def test_muons_rounding_errors_are_told_from_a_wrong_step(cls, in_bf16, factor, grads, is_wrong, monkeypatch):
    monkeypatch.setattr(newton_schulz, "has_bf16_products", lambda: in_bf16)
    _, replays = watch(scaling_its_step(cls, factor), steps=34, shapes=[(128, 128)], gradient=grads)
    assert [each.is_wrong for each in replays] == [is_wrong] * 2


@pytest.mark.parametrize(("factor", "is_wrong"), [(1, False), (0, True), (-1, True)])
def test_an_update_below_the_spacing_of_bf16_is_judged_on_average(factor, is_wrong):
    rule = scaling_its_step(ravine.Lion, factor)
    _, replays = watch(lambda params: rule(params, lr=1e-4, backend="eager"), torch.bfloat16)
    assert [each.is_wrong for each in replays] == [is_wrong]


def test_what_a_subclass_does_after_its_parents_step_counts():
    class Drifting(ravine.AdamW):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["params"][0].data.add_(1e-3)

    ravine.AdamW(weights())  # From now on the parent's step fires the hooks too.
    report, replays = watch(Drifting)
    assert (kinds(report), len(replays)) == (["wrong_step"], 1)


def test_a_large_matrix_that_needs_all_its_elements_is_passed_over():
    _, replays = watch(ravine.Lamb, shapes=((512, 96), (37,)))
    assert [each.layer for each in replays] == ["1"]
