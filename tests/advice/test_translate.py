import copy
import math

import lion_pytorch
import prodigyopt
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ravine

TARGETS = ["adamw", "lion", "lamb", "adafactor", "prodigy", "muon"]
# The RMS of Adam's update when gradients are pure noise and beta1 is 0.9.
NOISE_LEVEL = math.sqrt(0.1 / 1.9)


def matrix(std=0.05):
    return nn.Parameter(std * torch.randn(128, 64, generator=torch.Generator().manual_seed(0)))


def run_on_noise(optimizer, steps=50, std=1e-3):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = std * torch.randn(param.shape, generator=generator)
        optimizer.step()
    return optimizer


def removed_in_one_step(build):
    """The share of a weight that a step without gradient takes away."""
    weight = nn.Parameter(torch.ones(4, 4, dtype=torch.float64))
    optimizer = build([weight])
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    return 1 - weight.mean().item()


def test_lion_gets_the_measured_step_and_a_clip_under_the_gradient_norm():
    options = ravine.translate(run_on_noise(torch.optim.AdamW([matrix()], lr=1e-3, weight_decay=0.1)), "lion")
    assert options["lr"] == pytest.approx(1e-3 * 1.5 * NOISE_LEVEL, rel=0.02)
    assert options["lr"] * options["weight_decay"] == pytest.approx(1e-4, rel=0.01)
    assert options["betas"] == (0.81, 0.9)
    assert options["max_grad_norm"] == pytest.approx(1e-3 * math.sqrt(128 * 64) / 10, rel=0.02)
    assert options.reasons.keys() == options.keys()
    assert "measured" in options.reasons["lr"]
    assert options.reasons["betas"] in str(options)


def test_steady_gradients_raise_lions_lr():
    weight = matrix()
    adamw = torch.optim.AdamW([weight], lr=1e-3)
    for _ in range(40):
        weight.grad = torch.ones_like(weight)
        adamw.step()
    assert ravine.translate(adamw, "lion")["lr"] == pytest.approx(1.5e-3 * math.sqrt(NOISE_LEVEL), rel=0.01)


def test_embedding_rows_without_gradient_do_not_lower_the_step():
    weight = matrix()
    adamw = torch.optim.AdamW([weight], lr=1e-3)

    def leave_rows_unused(*_):
        weight.grad[16:] = 0

    adamw.register_step_pre_hook(leave_rows_unused)
    assert ravine.translate(run_on_noise(adamw), "lion")["lr"] == pytest.approx(
        1.5e-3 * NOISE_LEVEL, rel=0.05
    )


@pytest.mark.parametrize("std", [0.02, 0.5])
def test_lambs_step_is_as_long_as_adamws_whatever_the_weights_scale(std):
    def last_step(optimizer):
        [weight] = run_on_noise(optimizer).param_groups[0]["params"]
        before = weight.detach().clone()
        run_on_noise(optimizer, steps=1)
        return (weight - before).norm().item()

    adamw = torch.optim.AdamW([matrix(std)], lr=1e-4)
    expected = last_step(adamw)
    lamb = ravine.create("lamb", [matrix(std)], **ravine.translate(adamw, "lamb"))
    assert last_step(lamb) == pytest.approx(expected, rel=0.1)


def test_translated_lamb_moves_a_tensor_that_starts_at_zero():
    def travel(build):
        zero = nn.Parameter(torch.zeros(128, 64))
        optimizer = run_on_noise(build([matrix(), zero]), steps=20)
        return zero.norm().item(), optimizer

    expected, adamw = travel(lambda params: torch.optim.AdamW(params, lr=1e-3))
    moved, _ = travel(lambda params: ravine.create("lamb", params, **ravine.translate(adamw, "lamb")))
    assert 0.4 < moved / expected < 2


SOURCES = {
    "torch": lambda params: torch.optim.AdamW(params, lr=1e-3, weight_decay=0.2),
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1, weight_decay=2e-3),
    "muon": lambda params: torch.optim.Muon(params, lr=2e-3, weight_decay=0.1),
    "torch_adafactor": lambda params: torch.optim.Adafactor(params, lr=2e-3, weight_decay=0.1),
    "lion_pytorch": lambda params: lion_pytorch.Lion(params, lr=1e-4, weight_decay=2.0),
    "lion_pytorch_decoupled": lambda params: lion_pytorch.Lion(
        params, lr=1e-4, weight_decay=2e-4, decoupled_weight_decay=True
    ),
    "composer": lambda params: ravine.create("decoupled_adamw", params, lr=1e-3, weight_decay=2e-4),
    "foundry": lambda params: ravine.create("decoupled_lionw", params, lr=1e-4, weight_decay=2e-4),
}


@pytest.mark.parametrize("target", ["adamw", "lion", "adafactor", "decoupled_lionw", "decoupled_adamw"])
@pytest.mark.parametrize("source", SOURCES)
def test_decay_removes_the_same_share_in_every_convention(source, target):
    assert removed_in_one_step(SOURCES[source]) == pytest.approx(2e-4, rel=1e-3)
    weight = nn.Parameter(torch.ones(4, 4))
    weight.grad = torch.ones(4, 4)
    options = ravine.translate(SOURCES[source]([weight]), target)
    removed = removed_in_one_step(lambda params: ravine.create(target, params, **options))
    assert removed == pytest.approx(2e-4, rel=0.01)


@pytest.mark.parametrize("via", ["lion", "lamb", "adafactor", "muon"])
def test_there_and_back_gives_the_same_settings(via):
    adamw = run_on_noise(torch.optim.AdamW([matrix()], lr=1e-4, weight_decay=0.1))
    other = run_on_noise(ravine.create(via, [matrix()], **ravine.translate(adamw, via)))
    back = ravine.translate(other, "adamw")
    assert (back["lr"], back["weight_decay"]) == pytest.approx((1e-4, 0.1), rel=0.05)


@pytest.mark.parametrize("name", ["adamw", "adamw8bit"])
def test_ravines_state_is_measured_like_torchs(name):
    expected = ravine.translate(run_on_noise(torch.optim.AdamW([matrix()])), "lion")
    options = ravine.translate(run_on_noise(ravine.create(name, [matrix()])), "lion")
    for key in ("lr", "max_grad_norm"):
        assert options[key] == pytest.approx(expected[key], rel=0.1)


@pytest.mark.parametrize("rule", [prodigyopt.Prodigy, ravine.Prodigy])
def test_prodigy_gives_the_step_size_that_it_found(rule):
    prodigy = rule([matrix()], lr=0.5, d0=1e-4)
    with pytest.raises(ValueError, match="only as it runs"):
        ravine.translate(prodigy, "adamw")
    found = run_on_noise(prodigy).param_groups[0]["d"]
    assert ravine.translate(prodigy, "adamw")["lr"] == pytest.approx(0.5 * float(found), rel=0.01)
    norm = 1e-3 * math.sqrt(128 * 64)
    assert ravine.translate(prodigy, "lion")["max_grad_norm"] == pytest.approx(norm / 10, rel=0.3)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
        lambda params: torch.optim.SGD(params, lr=0.1),
        lambda params: torch.optim.RMSprop(params, lr=1e-4, alpha=0.9),
    ],
)
def test_older_rules_become_an_adamw_that_travels_as_far(build):
    def travel(optimizer):
        return (run_on_noise(optimizer, steps=100).param_groups[0]["params"][0] - matrix()).norm().item()

    old = build([matrix()])
    expected = travel(old)
    assert travel(torch.optim.AdamW([matrix()], **ravine.translate(old, "adamw"))) == pytest.approx(
        expected, rel=0.3
    )


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=100),
    ],
)
def test_the_peak_of_a_schedule_is_translated(schedule):
    adamw = torch.optim.AdamW([matrix()], lr=3e-3)
    schedule(adamw)
    assert ravine.translate(adamw, "adafactor")["lr"] == 3e-3


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_16_times_larger_gets_4_times_the_step(target):
    adamw = run_on_noise(torch.optim.AdamW([matrix()], lr=1e-4, weight_decay=0.1))
    plain, scaled = ravine.translate(adamw, target), ravine.translate(adamw, target, batch_ratio="16")
    key = "d0" if target == "prodigy" else "lr"
    assert scaled[key] == pytest.approx(4 * plain[key], rel=0.01)
    assert scaled["weight_decay"] == plain["weight_decay"]
    assert "divide the steps by 16" in scaled.notes[0]


def test_lamb_keeps_its_variant_when_only_the_batch_changes():
    lamb = ravine.Lamb([matrix()], lr=1e-3, betas=(0.8, 0.98), weight_decay=0.02, variant="nvidia")
    same = ravine.create("lamb", [matrix()], **ravine.translate(lamb, "lamb", batch_ratio=4))
    lamb.param_groups[0]["lr"] = 2e-3
    weights = [run_on_noise(each, 3, std=1).param_groups[0]["params"][0] for each in (lamb, same)]
    assert torch.equal(*weights)


def test_groups_keep_their_proportions():
    main, slow, frozen = matrix(), nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(200, 200))
    groups = [
        {"params": [slow], "lr": 1e-4, "weight_decay": 0},
        {"params": [main]},
        {"params": [frozen], "lr": 0},
    ]
    with pytest.warns(UserWarning, match=r"\.groups"):
        options = ravine.translate(torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.1), "lion")
    lion = ravine.create("lion", options.groups, **options)
    assert [group["lr"] for group in lion.param_groups] == pytest.approx([3.44e-5, 3.44e-4, 0])
    assert [group["weight_decay"] for group in lion.param_groups] == [0, 0.291, 0]


def test_muons_two_groups_each_get_their_own_equivalent():
    model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 100), nn.Linear(100, 2))
    with pytest.warns(UserWarning, match="groups differ"):
        options = ravine.translate(ravine.Muon(model, lr=0.02, adamw_lr=3e-4), "adamw")
    assert [group["lr"] for group in options.groups] == [0.02 / (0.2 * math.sqrt(100)), 3e-4]


def test_the_optimizer_is_left_as_it_was():
    adamw = run_on_noise(torch.optim.AdamW([matrix(), nn.Parameter(torch.ones(3))]))
    before = copy.deepcopy(adamw.state_dict())
    ravine.translate(adamw, "lamb")
    torch.testing.assert_close(adamw.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert adamw.state_dict()["param_groups"] == before["param_groups"]


def test_every_target_learns_about_as_well_as_its_source():
    inputs = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))
    labels = (inputs[:, :4] * inputs[:, 4:8]).argmax(1)

    def final_loss(build, steps=150):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        optimizer = build(model)
        for rows in torch.randint(512, (steps, 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        return F.cross_entropy(model(inputs), labels).item(), optimizer

    def source(model):
        return torch.optim.AdamW(model.parameters(), lr=2e-2)

    expected, adamw = final_loss(source)[0], final_loss(source, steps=50)[1]
    assert expected < 0.6 * math.log(4)
    for target in TARGETS:
        options = ravine.translate(adamw, target)
        loss, _ = final_loss(lambda model: ravine.create(target, model, **options))  # noqa: B023
        assert loss < 1.4 * expected, target


def test_bad_input_is_refused():
    adamw = torch.optim.AdamW([matrix()])
    for arguments, error, message in [
        ((adamw, "loin"), ValueError, "Did you mean 'lion'"),
        ((adamw, "sgd"), ValueError, "Choose from: adamw, lion"),
        (("train.yaml", "lion"), TypeError, "ravine translate"),
        ((torch.optim.LBFGS([matrix()]), "lion"), ValueError, "from LBFGS"),
        ((torch.optim.SGD([matrix()]), "lion"), ValueError, "50 steps"),
        ((torch.optim.AdamW([matrix()], lr=0), "lion"), ValueError, "lr is 0"),
        ((torch.optim.AdamW([matrix(math.nan)]), "lamb"), ValueError, "NaN"),
    ]:
        with pytest.raises(error, match=message):
            ravine.translate(*arguments)
    for ratio in (0, -1, math.inf, "big"):
        with pytest.raises(ValueError, match="batch_ratio"):
            ravine.translate(adamw, "lion", batch_ratio=ratio)
