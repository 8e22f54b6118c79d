import copy
import math
import sys
import traceback
from dataclasses import replace

import matplotlib.image
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import ravine
from ravine._cli.app import app
from ravine._demo.entries import read_entries
from ravine._demo.plot import draw
from ravine._demo.sweep import MOST_TRIALS, best_lr, has_diverged, sweep_lr
from ravine._demo.text import ByteGPT, text_task
from ravine._demo.training import train


def regression():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(320, 64, generator=generator)
    targets = inputs @ torch.randn(64, 64, generator=generator) / 8
    return ravine.Task(
        build_model=lambda: nn.Linear(64, 64),
        loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        train_batches=DataLoader(TensorDataset(inputs[:256], targets[:256]), batch_size=16, shuffle=True),
        validation_batches=DataLoader(TensorDataset(inputs[256:], targets[256:]), batch_size=64),
        steps=30,
    )


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def test_runs_share_weights_and_batches_and_leave_the_generator_alone():
    state = torch.get_rng_state()
    task = regression()
    baseline, ours, lion = ravine.compare(["adamw", "lion"], task).results
    assert torch.equal(torch.get_rng_state(), state)
    assert baseline.label == "torch.optim.AdamW"
    assert ours.curve == pytest.approx(baseline.curve, rel=1e-4)
    assert list(ours.curve) == list(range(3, 31, 3))
    assert (ours.state_bytes, lion.state_bytes) == (8 * 64 * 65, 4 * 64 * 65)
    assert ravine.compare([], task, seed=1).results[0].validation_loss != baseline.validation_loss


def test_the_schedule_warms_up_and_decays():
    rates = []
    train(regression(), adamw, after_step=lambda run: rates.append(run.optimizer.param_groups[0]["lr"]))
    assert rates[:5] == pytest.approx([1e-2 / 3, 2e-2 / 3, 1e-2, 1e-2, 1e-2 * 26 / 27])
    assert rates[-1] == pytest.approx(1e-2 / 27)


def test_validation_does_not_change_the_run():
    assert train(regression(), adamw, evaluations=7).losses == train(regression(), adamw).losses


def test_bf16_weights_are_trained_through_fp32_passes():
    narrow, wide = train(regression(), adamw, weight_dtype=torch.bfloat16), train(regression(), adamw)
    assert narrow.model.weight.dtype == narrow.model.weight.grad.dtype == torch.bfloat16
    assert narrow.final_loss == pytest.approx(wide.final_loss, rel=0.02)
    assert narrow.final_loss < 0.5 * narrow.losses[0]


def test_every_name_has_settings_that_lower_the_loss():
    names = [name for name in ravine.names() if not name.endswith("bit") and name != "no_op"]
    task = replace(regression(), steps=12)
    idle = ravine.compare(["no_op"], task).results[1].validation_loss
    for result in ravine.compare(names, task).results:
        assert result.validation_loss < idle, result.label


def test_the_users_settings_replace_only_their_defaults():
    specs = ["lion:lr=3e-4,betas=0.9,0.99", ("lion", {"lr": 1e-5}), "torch:lr=1e-3 betas=(0.5, 0.6)"]
    model = nn.Linear(2, 2)
    groups = [entry.build(model).param_groups[0] for entry in read_entries(specs)]
    assert [(each["lr"], each["betas"]) for each in groups] == [
        (3e-4, (0.9, 0.99)),
        (1e-5, (0.8, 0.9)),
        (1e-3, (0.5, 0.6)),
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("loin", "Did you mean 'lion'"),
        ("lion:lr", "Cannot read 'lr'"),
        ("lr=1e-3", "follow a name"),
        ("lion:lr=1,lr=2", "twice"),
        ("lion:lr=-1", "lr"),
        ("lion:momentum=0.9", "momentum"),
        ("torch:beats=0.9,0.9", "Did you mean 'betas'"),
    ],
)
def test_a_bad_entry_is_refused_before_any_training(spec, message):
    task = replace(regression(), loss=lambda model, batch: pytest.fail("It trained."))
    with pytest.raises((ValueError, TypeError), match=message):
        ravine.compare(["adamw", spec], task)


def test_a_bad_task_is_refused():
    model = nn.Linear(64, 64)
    for changes, message in [
        ({"build_model": model}, "returns a new model"),
        ({"build_model": lambda: model}, "same model twice"),
        ({"build_model": lambda: None}, "not NoneType"),
        ({"train_batches": iter([])}, "more than once"),
        ({"train_batches": []}, "train_batches is empty"),
        ({"validation_batches": []}, "validation_batches is empty"),
        ({"steps": 0}, "steps"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ravine.compare([], replace(regression(), **changes))


@pytest.mark.parametrize("optimum", [1e-5, 1e-3, 0.1])
def test_a_sweep_brackets_the_best_lr(optimum):
    trials = sweep_lr(lambda lr: math.inf if lr > 4 * optimum else math.log(lr / optimum) ** 2, 1e-3)
    assert optimum / 1.8 < best_lr(trials) < optimum * 1.8
    assert min(trials) < best_lr(trials) < max(trials)


def test_a_sweep_that_finds_nothing_ends():
    assert max(sweep_lr(lambda lr: math.inf, 1.0)) == 1.0
    assert len(sweep_lr(lambda lr: 1.0, 1.0)) == MOST_TRIALS


def test_divergence():
    assert has_diverged([1.0, math.nan])
    assert has_diverged([1.0] * 5 + [3.0] * 5)
    assert has_diverged([1.0, 1e2, 1e4, 1e6, 1e6, 1e6])
    assert not has_diverged([1.0] * 5 + [50.0] + [1.0])
    assert not has_diverged([-1.0] * 5 + [-1.5] * 5)


def test_a_diverged_run_stops_early_and_a_sweep_recovers_from_it():
    comparison = ravine.compare(["lion:lr=10"], regression())
    assert comparison.results[1].validation_loss == math.inf
    assert max(comparison.results[1].curve) < 10
    assert "diverged by step" in str(comparison)
    swept = ravine.compare(["lion:lr=1"], regression(), sweep=True)
    lion = swept.results[1]
    assert swept.steps == 10
    assert lion.trials[1.0] == math.inf
    assert lion.validation_loss == lion.trials[lion.options["lr"]] == min(lion.trials.values()) < 1
    [axes] = draw(swept).axes
    [line] = [line for line in axes.lines if "lion" in line.get_label()]
    assert axes.get_xscale() == "log"
    assert list(line.get_ydata()) == [loss for loss in lion.trials.values() if loss < math.inf]


def test_labels_stay_text(tmp_path):
    comparison = ravine.compare([], regression(), steps=2)
    comparison.results[0] = replace(comparison.results[0], label="[/b] $\\frac$")
    assert "[/b] $\\frac$" in str(comparison)
    comparison.save_plot(tmp_path / "plot.png")


def test_held_out_text_is_not_trained_on():
    lines = [f"this is line {number:04} of the text".encode() for number in range(200)]
    task = text_task(b"\r\n".join(lines * 3))
    held_out = bytes(torch.cat(task.validation_batches)[:, 1:].flatten().tolist())
    trained = bytes(
        torch.cat([batch for batch, _ in zip(task.train_batches, range(50), strict=False)]).flatten()
    )
    assert lines[190] in held_out
    assert lines[190] not in trained
    assert lines[10] in trained
    with pytest.raises(ValueError, match="repeated lines"):
        text_task(b"again and again\n" * 1000)


def test_the_gpt_does_not_see_ahead():
    model, tokens = ByteGPT(32, 8), torch.arange(8)[None]
    changed = copy.deepcopy(tokens)
    changed[0, 5] = 99
    assert torch.equal(model(tokens)[0, :5], model(changed)[0, :5])
    assert not torch.equal(model(tokens)[0, 6], model(changed)[0, 6])


def test_the_command_trains_on_real_text(tmp_path):
    picture = tmp_path / "curves.png"
    result = CliRunner().invoke(app, ["compare", "lion8bit", "--steps", "3", "-o", str(picture)])
    assert result.exit_code == 0, result.output
    rows = {cells[0]: cells[1:] for cells in map(str.split, result.stdout.splitlines()) if cells}
    assert float(rows["lion8bit"][1]) < math.log(256) - 0.2
    assert float(rows["lion8bit"][3]) < 1.2
    assert float(rows["torch.optim.AdamW"][3]) == 8
    assert matplotlib.image.imread(picture).std() > 0.05


def test_the_command_takes_the_users_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_own_task.py").write_text(f"from {__name__} import regression as task\nwrong = dict\n")
    result = CliRunner().invoke(app, ["compare", "lamb", "--task", "my_own_task:task", "--sweep"])
    assert "4,160 trainable weights, 10 steps" in result.stdout
    assert "lamb: loss by lr" in result.stdout
    assert (tmp_path / "ravine-compare.png").exists()
    for arguments, message in [
        (["--task", "my_own_task"], "module:function"),
        (["--task", "my_other_task:task"], "Cannot import"),
        (["--task", "my_own_task.py:absent"], "no function named 'absent'"),
        (["--task", "my_own_task:wrong"], "must return a ravine.Task"),
        (["--task", "my_own_task:task", "--text", "my_own_task.py"], "cannot go with"),
        (["--text", "my_own_task.py"], "needs at least"),
        (["-o", "nowhere/plot.png"], "does not exist"),
    ]:
        result = CliRunner().invoke(app, ["compare", *arguments])
        assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_a_fault_in_the_users_task_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_broken_task.py").write_text("def task():\n    return int('many')\n")
    result = CliRunner().invoke(app, ["compare", "--task", f"{tmp_path / 'my_broken_task.py'}:task"])
    assert "my_broken_task.py" in "".join(traceback.format_exception(result.exception))


def test_any_optimizer_by_class_function_or_path():
    def function(params, lr):
        return torch.optim.RMSprop(params, lr=lr, momentum=0.5, centered=True)

    specs = [
        (torch.optim.RMSprop, {"lr": 2e-3, "momentum": 0.5, "centered": True}),
        (function, {"lr": 2e-3}),
        "torch.optim.RMSprop:lr=2e-3,momentum=0.5,centered=true",
        "schedulefree.AdamWScheduleFree:lr=3e-3,betas=0.9,0.999",
        "schedule_free_adamw",
    ]
    _, by_class, by_function, by_path, theirs, ours = ravine.compare(specs, regression()).results
    assert by_class.curve == by_function.curve == by_path.curve
    assert by_class.state_bytes == 3 * 4 * 64 * 65 + 8
    assert theirs.curve == pytest.approx(ours.curve, rel=1e-4)
    assert 1e-2 in ravine.compare([torch.optim.RMSprop], regression(), sweep=True).results[1].trials


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nowhere.Lion", "Cannot import the optimizer nowhere.Lion"),
        ("os.system", "not a subclass of torch.optim.Optimizer"),
        ("torch.optim.RMSprop:rl=1", "Cannot build torch.optim.RMSprop:rl=1"),
    ],
)
def test_a_wrong_path_or_option_is_refused_before_any_run(spec, message):
    with pytest.raises(ValueError, match=message):
        ravine.compare([spec], regression())


def test_to_loss_finds_the_shortest_full_run_that_is_as_good_as_adamws(tmp_path):
    task = regression()
    comparison = ravine.compare(["sgd", "sgd:momentum=0,dampening=0,weight_decay=50"], task, to_loss=True)
    baseline, quick, hopeless = comparison.results
    assert baseline.reached.steps == task.steps
    losses = {steps: loss for steps, (_, loss) in quick.reached.by_length.items()}
    assert quick.reached.steps == min(
        (steps for steps in losses if losses[steps] <= baseline.validation_loss), default=None
    )
    assert (hopeless.reached.steps, max(hopeless.reached.by_length)) == (None, task.steps)
    assert baseline.reached.peak_bytes > baseline.state_bytes + 4 * comparison.trainable_weights
    assert "not reached" in str(comparison)
    comparison.save_plot(tmp_path / "race.png")
