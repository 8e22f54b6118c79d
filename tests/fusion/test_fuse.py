"""`ravine.fuse`, against the optimizers that it fuses."""

import copy
import inspect
import random
import sys

import pytest
import pytorch_optimizer
import schedulefree
import torch
from marks import each_backend
from peers import timm_optim
from table import assert_follows, flat, gradient, params_of, through_a_file, train, weights
from typer.testing import CliRunner

import ravine
from ravine._cli.app import app
from ravine._demo.results import state_bytes

SHAPES = ((64, 96), (64, 96), (48, 48), (37,), (37,), (2, 17, 19), ())
AdaBelief = timm_optim("adabelief").AdaBelief
SAMPLE = {
    "AdaBelief": lambda params: AdaBelief(params, lr=3e-3, weight_decay=0.1, amsgrad=True),
    "Rprop": torch.optim.Rprop,
    "ASGD": lambda params: torch.optim.ASGD(params, t0=3),
    "Adagrad": lambda params: torch.optim.Adagrad(params, initial_accumulator_value=0.1),
    "AdamW, foreach": lambda params: torch.optim.AdamW(params, foreach=True, maximize=True),
    "centered RMSprop": lambda params: torch.optim.RMSprop(params, centered=True, momentum=0.5),
    "timm's Adafactor": lambda params: timm_optim("adafactor").Adafactor(
        params, lr=1e-2, scale_parameter=False
    ),
    "Lars": lambda params: timm_optim("lars").Lars(params, momentum=0.8, weight_decay=0.1),
    "Yogi": pytorch_optimizer.Yogi,
    "DiffGrad": pytorch_optimizer.DiffGrad,
    "CAME": pytorch_optimizer.CAME,
    "stacked norms": lambda params: pytorch_optimizer.Lamb(params, weight_decay=0.1),
    "stacked state": pytorch_optimizer.AdaNorm,
    "a count in the state": pytorch_optimizer.MADGRAD,
    "schedule-free": lambda params: schedulefree.AdamWScheduleFree(params, warmup_steps=3),
}


def ready(build, dtype=torch.float32, shapes=SHAPES):
    params = weights(shapes, dtype)
    optimizer = build([{"params": params[:3]}, {"params": params[3:], "lr": 1e-3}])
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def follows(fused, plain, tolerance=1e-4):
    assert_follows(params_of(fused), params_of(plain), weights(SHAPES), tolerance, flips=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", SAMPLE.values(), ids=SAMPLE)
def test_takes_the_originals_steps_from_the_start_or_mid_run_and_hands_them_back(build):
    plain, early, late = ready(build), ravine.fuse(ready(build)), ready(build)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (plain, early, late)]
    for step in range(8):
        if step == 3:
            assert ravine.fuse(late) is late
        for schedule in schedules:
            train(schedule.optimizer, [step])
            schedule.step()
    follows(early, plain)
    follows(late, plain)
    again = ready(build)
    again.load_state_dict(through_a_file(early.state_dict()))
    early.load_state_dict(through_a_file(plain.state_dict()))
    for source, target in zip(params_of(early), params_of(again), strict=True):
        target.data.copy_(source)
    for each in (plain, early, again):
        train(each, range(8, 11))
    follows(early, plain)
    follows(again, plain)


@each_backend
def test_hooks_closures_absent_gradients_and_clipping(backend):
    plain, calls = ready(SAMPLE["AdaBelief"]), []
    fused = ready(SAMPLE["AdaBelief"])
    fused.register_step_post_hook(lambda *_: calls.append("hook"))
    ravine.fuse(fused, max_grad_norm=0.5, backend=backend)
    assert isinstance(fused, AdaBelief)
    for step in range(5):
        for optimizer in (plain, fused):
            for index, param in enumerate(params_of(optimizer)):
                param.grad = None if (index + step) % 3 == 0 else gradient(param.shape, step, index)
        torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
        plain.step()
        assert fused.step(lambda: calls.append("closure") or 7.0) == 7.0
    assert calls == ["closure", "hook"] * 5
    follows(fused, plain)


@pytest.mark.parametrize(
    ("state_format", "size", "tolerance"), [("bf16", 4, 0.02), ("8bit", 2.13, 0.1), ("4bit", 1.13, 0.6)]
)
def test_averages_are_quantized_and_the_checkpoint_is_the_originals(state_format, size, tolerance):
    plain, fused = (AdaBelief(weights(SHAPES[:2]), rectify=False) for _ in range(2))
    ravine.fuse(fused, state_format=state_format)
    assert_follows(train(fused, 10), train(plain, 10), weights(SHAPES[:2]), tolerance)
    assert state_bytes(fused) / (2 * 64 * 96) == pytest.approx(size, abs=0.01)
    plain.load_state_dict(through_a_file(fused.state_dict()))
    assert type(plain.state[params_of(plain)[0]]["exp_avg"]) is torch.Tensor
    assert_follows(train(copy.deepcopy(fused), [10]), train(fused, [10]), weights(SHAPES[:2]), tolerance)


@pytest.mark.parametrize(
    ("name", "rounded"),
    [
        ("centered RMSprop", {"momentum_buffer"}),
        ("AdaBelief", {"exp_avg"}),
        ("schedule-free", {"exp_avg_sq"}),
        ("Yogi", {"exp_avg"}),
    ],
)
def test_state_whose_role_is_unclear_stays_fp32(name, rounded):
    fused = ravine.fuse(ready(SAMPLE[name]), state_format="bf16")
    state = fused.state[train(fused, 3)[0]]
    assert {key for key, value in state.items() if getattr(value, "dtype", None) is torch.bfloat16} == rounded


def test_small_updates_to_16_bit_weights_are_kept():
    param = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    fused = ravine.fuse(torch.optim.Rprop([param], lr=1e-4, step_sizes=(1e-4, 1e-4)))
    for _ in range(100):
        param.grad = torch.ones_like(param)
        fused.step()
    assert float(flat([param]).mean()) == pytest.approx(0.99, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_own_methods_and_edits_work_on_the_state(dtype):
    plain, fused = (
        ready(SAMPLE["schedule-free"]),
        ravine.fuse(ready(SAMPLE["schedule-free"], dtype), state_format="8bit"),
    )
    for optimizer in (plain, fused):
        first, *_ = train(optimizer, 5)
        optimizer.eval()
        optimizer.train()
        optimizer.state[first]["exp_avg_sq"].mul_(100)
        train(optimizer, range(5, 20))
        optimizer.eval()
    follows(fused, plain, 0.05 if dtype is torch.float32 else 0.2)


def written(body, **defaults):
    class Theirs(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1, "count": 0, **defaults})

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                group["count"] += 1
                for param in group["params"]:
                    body(self, group, param)

    return Theirs


def counts_parameters(self, group, p):
    group["seen"] = group.get("seen", 0) + 1
    p.sub_(p.grad, alpha=group["lr"] / group["seen"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda s, g, p: p.sub_(p.grad.sort()[0]), "calls sort"),
        (lambda s, g, p: p.sub_(p.grad / max(p.grad.norm().item(), 1)), "reads a tensor's value"),
        (lambda s, g, p: p.sub_(torch.randn_like(p)), "random numbers with randn_like"),
        (lambda s, g, p: p.sub_(p.grad / sum(q.grad.norm() for q in g["params"])), "several parameters"),
        (lambda s, g, p: p.sub_(p.grad / torch.stack([q.norm() for q in g["params"]]).sum()), "with sum"),
    ],
)
def test_a_refusal_names_the_operation_and_its_line_and_leaves_the_original(body, message):
    optimizer, untouched = (written(body)(weights()) for _ in range(2))
    with pytest.raises(ValueError, match=rf"{message}.*test_fuse.py, line {inspect.getsourcelines(body)[1]}"):
        ravine.fuse(optimizer)
    assert type(optimizer).__mro__[1] is torch.optim.Optimizer
    assert optimizer.state_dict() == untouched.state_dict()


@pytest.mark.parametrize("body", [counts_parameters, lambda s, g, p: p.sub_(p.grad * random.random())])
def test_what_stand_ins_cannot_see_is_caught_by_the_trial(body):
    with pytest.raises(ValueError, match=r"another weight|random"):
        ravine.fuse(written(body)(weights()))


def test_a_later_path_that_cannot_be_traced_runs_the_original_with_one_warning():
    def body(self, group, p):
        momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.2)
        p.sub_(momentum / momentum.abs().max() if group["count"] % 10 == 0 else momentum, alpha=group["lr"])

    plain, fused = written(body)(weights(SHAPES)), ravine.fuse(written(body)(weights(SHAPES)))
    with pytest.warns(RuntimeWarning, match="runs unfused.*calls max") as caught:
        train(fused, 25)
    assert len(caught) == 1
    train(plain, 25)
    assert fused.param_groups[0]["count"] == 25
    follows(fused, plain)


def test_a_config_reaches_it_and_check_imports_nothing(tmp_path):
    model = torch.nn.Linear(64, 96)
    optimizer = ravine.create(
        "fused8bit", model, optimizer="pytorch_optimizer.DiffGrad", lr="1e-2", betas="0.8,0.9"
    )
    assert (type(optimizer).__name__, optimizer.defaults["betas"]) == ("DiffGrad", (0.8, 0.9))
    with pytest.raises(TypeError, match="Did you mean 'betas'"):
        ravine.create("fused", model, optimizer="pytorch_optimizer.DiffGrad", beta="0.8")
    (config := tmp_path / "train.yaml").write_text(
        "{optim: ravine_fused, optim_args: optimizer=this.Zen, learning_rate: 1.0e-4, num_train_epochs: 1}"
    )
    assert CliRunner().invoke(app, ["check", str(config)]).exit_code == 0
    with pytest.raises(ValueError, match="imports nothing"):
        ravine.from_config(config, model)
    assert "this" not in sys.modules


def test_the_commands_reach_it():
    def output(*words):
        result = CliRunner().invoke(app, words)
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    shown = output("explain", "fused8bit", "optimizer=pytorch_optimizer.Yogi")
    assert "exp_avg average element int8" in shown
    assert "exp_avg_sq exact element float32" in shown
    assert '"torch.optim.Rprop": ' in output(
        "bench", "torch.optim.Rprop", "--model", "tiny", "--seconds", "0", "--json"
    )
    _, plain, fused = ravine.compare(
        ["torch.optim.Adamax:lr=1e-2", "fused:optimizer=torch.optim.Adamax,lr=1e-2"], steps=3
    ).results
    assert fused.validation_loss == pytest.approx(plain.validation_loss, rel=1e-4)


@pytest.mark.exhaustive
def test_no_optimizer_of_three_packages_differs_and_most_are_fused():
    sys.path.insert(0, ".")
    from studies import fusion

    results = [each for each in map(fusion.outcome, fusion.classes().values()) if each]
    differences = [each["difference"] for each in results if "difference" in each]
    assert max(differences) < 1e-2
    assert len(differences) >= 2 / 3 * len(results)


def test_state_in_a_dtype_of_the_optimizers_choice_can_be_fused_mid_run():
    build = timm_optim("adafactor_bv").AdafactorBigVision
    plain, late = ready(build), ready(build)
    train(late, 2)
    train(ravine.fuse(late), range(2, 5))
    train(plain, 5)
    follows(late, plain, 1e-2)
