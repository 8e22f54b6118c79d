"""Each kind of fault is found first, its remedy helps, and sound runs get no finding."""

import json
import math
from dataclasses import asdict

import lion_pytorch
import prodigyopt
import pytest
import torch
import torch_optimizer
from patient import batch, examine, kinds, loss_on, network, train
from torch import nn

import ravine

pytestmark = pytest.mark.filterwarnings("ignore:Prodigy")

BURST = dict.fromkeys(range(4), 300)
SPIKES = dict.fromkeys((25, 60, 95, 130), 300)
FAULTS = {
    "adamw-high": ("lr_too_high", torch.optim.AdamW, {"lr": 0.3}),
    "lion-high": ("lr_too_high", ravine.Lion, {"lr": 0.1}),
    "adamw-low": ("lr_too_low", torch.optim.AdamW, {"lr": 1e-5}),
    "adamw-motionless": ("lr_too_low", torch.optim.AdamW, {"lr": 1e-9}),
    "sgd-low": ("lr_too_low", torch.optim.SGD, {"lr": 1e-3}),
    "lion-burst": ("stale_momentum", ravine.Lion, {"lr": 1e-3, "factors": BURST}),
    "adamw-burst": ("stale_momentum", ravine.AdamW, {"lr": 2e-3, "factors": BURST}),
    "adamw-decay": ("decay_too_strong", torch.optim.AdamW, {"lr": 3e-3, "weight_decay": 10}),
    "adam-l2": ("decay_too_strong", torch.optim.Adam, {"lr": 3e-3, "weight_decay": 1}),
    "schedule-decay": (
        "decay_too_strong",
        ravine.Lion,
        {"lr": 3e-4, "weight_decay": 0.01, "decay_scaling": "schedule"},
    ),
    "peer-schedule-decay": (
        "decay_too_strong",
        lion_pytorch.Lion,
        {"lr": 3e-4, "weight_decay": 0.01, "decoupled_weight_decay": True},
    ),
    "nearest": (
        "updates_lost",
        ravine.AdamW,
        {"lr": 1e-4, "dtype": torch.bfloat16, "weight_rounding": "nearest"},
    ),
    "spikes": ("gradient_spikes", ravine.AdamW, {"lr": 3e-3, "factors": SPIKES}),
    "sgd-diverges": ("non_finite", torch.optim.SGD, {"lr": 3.0}),
    "fp16-eps": ("non_finite", torch.optim.AdamW, {"lr": 3e-3, "dtype": torch.float16}),
    "peer-prodigy-lr": ("step_size_stuck", prodigyopt.Prodigy, {"lr": 1e-4}),
    "prodigy-limit": ("step_size_stuck", ravine.Prodigy, {"d_coef": 1e-3}),
    "prodigy-eps": ("step_size_stuck", ravine.Prodigy, {"factors": dict.fromkeys(range(150), 1e-9)}),
    "dadapt-lr": ("step_size_stuck", ravine.DAdaptAdam, {"lr": 1e-4}),
}
SOUND = {
    "adamw": (torch.optim.AdamW, {"lr": 3e-3}),
    "adamw-default": (torch.optim.AdamW, {}),
    "sgd": (torch.optim.SGD, {"lr": 0.03, "momentum": 0.9}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 1e-3}),
    "adafactor": (torch.optim.Adafactor, {}),
    "peer-lamb": (torch_optimizer.Lamb, {"lr": 0.02}),
    "lion": (ravine.Lion, {"lr": 1e-3, "weight_decay": 0.1}),
    "prodigy": (ravine.Prodigy, {}),
    "schedule-free": (ravine.ScheduleFreeAdamW, {"lr": 1e-2}),
    "stochastic": (ravine.AdamW, {"lr": 1e-3, "dtype": torch.bfloat16}),
    "clipped-spikes": (ravine.AdamW, {"lr": 3e-3, "max_grad_norm": 0.5, "factors": SPIKES}),
}


@pytest.mark.filterwarnings("ignore:DAdapt")
@pytest.mark.parametrize(("kind", "rule", "options"), FAULTS.values(), ids=FAULTS)
def test_a_fault_comes_first_and_its_remedy_lowers_the_loss(kind, rule, options):
    report, loss = examine(rule, **options)
    assert kinds(report)[:1] == [kind]
    finding = report.findings[0]
    assert set(finding.layers) <= dict(network().named_parameters()).keys()
    assert finding.layers
    assert finding.evidence
    json.dumps(asdict(finding), allow_nan=False)
    assert examine(rule, **options | finding.settings)[1] < (loss if math.isfinite(loss) else math.inf)


@pytest.mark.parametrize(("rule", "options"), SOUND.values(), ids=SOUND)
def test_a_sound_run_gets_no_finding(rule, options):
    report, _ = examine(rule, **options)
    assert (report.findings, report.notes) == ([], [])


def test_a_doctor_that_joins_a_converged_run_finds_nothing():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    train(model, optimizer, 250)
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, range(250, 400), doctor)
    assert doctor.report().findings == []


@pytest.mark.parametrize(("rule", "lr"), [(torch.optim.Adam, 0.05), (torch.optim.SGD, 0.05)])
def test_a_full_batch_fit_that_reaches_a_high_floor_is_sound(rule, lr):
    torch.manual_seed(0)
    model, (inputs, targets) = nn.Linear(24, 4), batch(0, 256)
    optimizer = rule(model.parameters(), lr=lr)
    doctor = ravine.Doctor(optimizer, model)
    for _ in range(200):
        optimizer.zero_grad()
        loss = 5 + nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        doctor.record(loss)
    assert doctor.report().findings == []


def test_steps_with_a_zero_gradient_are_not_taken_for_the_usual_size():
    silent = {step: 0 for step in range(30, 150) if step % 3}
    assert examine(torch.optim.AdamW, lr=3e-3, factors=silent)[0].findings == []


def test_a_warm_up_is_not_taken_for_a_low_lr():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    doctor = ravine.Doctor(optimizer, model)
    train(
        model, optimizer, 80, doctor, schedule=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t / 1e4)
    )
    assert doctor.report().findings == []
    assert "peaked" in doctor.report().notes[0]


def test_spikes_are_counted_and_dated():
    evidence = examine(torch.optim.AdamW, lr=3e-3, factors=SPIKES)[0].findings[0].evidence
    assert (evidence["spikes"], evidence["first_step"]) == (4, 26)


def test_torchs_own_bf16_step_loses_updates():
    report, _ = examine(torch.optim.AdamW, steps=60, lr=1e-4, dtype=torch.bfloat16)
    assert kinds(report) == ["updates_lost"]
    assert "fp32" in report.findings[0].remedy


def test_one_nan_that_lion_hides_in_its_momentum_is_found():
    model = network()
    optimizer = lion_pytorch.Lion(model.parameters(), lr=1e-3)
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, 5, doctor)
    optimizer.state[model[2].weight]["exp_avg"][3, 5] = math.nan
    assert math.isfinite(train(model, optimizer, 5, doctor))
    assert [(each.kind, each.layers) for each in doctor.report().findings] == [("non_finite", ("2.weight",))]


def test_a_bad_batch_is_dated_and_not_blamed_on_the_lr():
    finding = examine(torch.optim.AdamW, steps=40, factors={30: math.nan})[0].findings[0]
    assert (finding.kind, finding.evidence["first_step"], finding.settings) == ("non_finite", 31, {})


@pytest.mark.parametrize("reason", ["forgotten", "frozen", "second optimizer"])
def test_only_a_forgotten_layer_is_left_out(reason):
    model = network()
    model[4].requires_grad_(reason != "frozen")
    optimizer = torch.optim.AdamW(model[:4].parameters(), lr=3e-3)
    if reason == "second optimizer":
        second = torch.optim.AdamW(model[4].parameters(), lr=3e-3)
        optimizer.register_step_post_hook(lambda *_: (second.step(), second.zero_grad()))
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, 20, doctor)
    expected = [("parameters_left_out", ("4.weight", "4.bias"))] if reason == "forgotten" else []
    assert [(each.kind, each.layers) for each in doctor.report().findings] == expected


def test_a_layer_that_is_unfrozen_later_is_left_out_until_its_group_is_added():
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[1:].parameters(), lr=3e-3)
    doctor = ravine.Doctor(optimizer, model)
    train(model, optimizer, 10, doctor)
    model[0].requires_grad_(True)
    train(model, optimizer, 20, doctor)
    assert doctor.report().findings[0].layers == ("0.weight", "0.bias")
    optimizer.add_param_group({"params": model[0].parameters()})
    train(model, optimizer, 20, doctor)
    assert doctor.report().findings == []


def test_a_layer_that_never_gets_a_gradient_is_left_out_but_a_rarely_used_one_is_not():
    model = nn.ModuleDict({"body": network(), "unused": nn.Linear(3, 3, bias=False), "rare": nn.Linear(3, 3)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    doctor = ravine.Doctor(optimizer, model)
    for step in range(30):
        optimizer.zero_grad()
        loss = loss_on(model["body"], step) + (model["rare"](torch.ones(3)).sum() / 100 if step == 13 else 0)
        loss.backward()
        optimizer.step()
        doctor.record(loss)
    assert [(each.kind, each.layers) for each in doctor.report().findings] == [
        ("parameters_left_out", ("unused.weight",))
    ]


@pytest.mark.parametrize("rule", [torch.optim.AdamW, ravine.Lion])
def test_at_lr_1_the_usual_decay_is_not_blamed(rule):
    found = kinds(examine(rule, lr=1.0, weight_decay=0.01)[0])
    assert found[0] == "lr_too_high"
    assert "decay_too_strong" not in found


@pytest.mark.parametrize("clearing", ["never", "to none", "in place", "after another pass"])
def test_a_forgotten_zero_grad(clearing):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    doctor = ravine.Doctor(optimizer, model)
    for step in range(60):
        if clearing == "after another pass":  # as a GAN's critic gets from the generator's loss
            loss_on(model, step).backward()
        if clearing != "never":
            optimizer.zero_grad(set_to_none=clearing == "to none")
        for part in range(2):
            (loss := loss_on(model, 2 * step + part)).backward()
        optimizer.step()
        doctor.record(loss)
    assert kinds(doctor.report()) == (["gradients_not_zeroed"] if clearing == "never" else [])


@pytest.mark.parametrize(("length", "expected"), [(30, ["schedule_ended"]), (120, [])])
def test_a_schedule_that_reaches_zero_early(length, expected):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    doctor = ravine.Doctor(optimizer, model)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=length)
    train(model, optimizer, 120, doctor, schedule=schedule)
    assert kinds(doctor.report()) == expected
    assert all(each.evidence["first_step"] == 31 for each in doctor.report().findings)


def test_lamb_on_a_matrix_that_starts_at_zero():
    def run(**options):
        model = network()
        nn.init.zeros_(model[4].weight)
        optimizer = ravine.Lamb(model.parameters(), lr=5e-3, **options)
        doctor = ravine.Doctor(optimizer, model)
        return train(model, optimizer, 100, doctor), doctor.report()

    loss, report = run()
    assert (kinds(report), report.findings[0].layers) == (["zero_start"], ("4.weight",))
    cured_loss, cured = run(**report.findings[0].settings)
    assert cured_loss < 0.7 * loss
    assert "zero_start" not in kinds(cured)
