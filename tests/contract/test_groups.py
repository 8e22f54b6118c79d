"""Groups, and the dicts and tensors that their user still holds."""

import copy
import pickle
from functools import partial

import lion_pytorch
import optimi
import pytest
import torch
from marks import each_backend, each_rule
from peers import timm_optim
from table import RULES, assert_equal, assert_follows, flat, params_of, through_a_file, train, weights
from torch import nn

import ravine


@each_rule
def test_the_users_own_lr_tensor_and_dict_are_followed(rule):
    lr, group = torch.tensor(rule.options["lr"], dtype=torch.float64), {"params": weights()}
    by_tensor, by_dict, plain = rule.build(weights(), lr=lr), rule.build([group]), rule.build(weights())
    for step in range(3):
        group["lr"] = plain.param_groups[0]["lr"] = lr.mul_(0.5).item()
        expected = train(plain, [step])
        assert_equal(train(by_tensor, [step]), expected)
        assert_equal(train(by_dict, [step]), expected)
    assert by_dict.param_groups[0] is group
    assert by_dict.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def test_a_dict_that_is_used_again_brings_only_what_its_user_wrote():
    groups = [{"params": weights(), "weight_decay": 0.5}]
    first = ravine.Prodigy(groups, d0=1e-3)
    train(first, 3)
    groups[0]["weight_decay"] = 0.25
    second = ravine.Lion(groups, lr=1e-4)
    expected = ravine.Lion([{"params": weights(), "weight_decay": 0.25}], lr=1e-4)
    assert second.param_groups[0] is groups[0]
    assert second.state_dict() == expected.state_dict()
    assert (first.param_groups[0]["lr"], first.param_groups[0]["k"]) == (1.0, 3)

    torch.optim.lr_scheduler.ConstantLR(second, 0.1)
    third = ravine.Lion(groups, lr=3e-4)
    assert (groups[0]["lr"], "initial_lr" in groups[0]) == (3e-4, False)
    assert type(pickle.loads(pickle.dumps(third)).param_groups[0]["params"]) is list


@pytest.mark.parametrize("cls", [ravine.AdamW, torch.optim.AdamW])
def test_another_optimizers_groups_carry_over_and_stay_as_they_are(cls):
    first = cls([{"params": weights()}], lr=0.125)
    before = copy.deepcopy(first.state_dict())
    assert ravine.AdamW(first.param_groups).param_groups[0]["lr"] == 0.125
    assert first.state_dict() == before


def test_a_refused_group_stays_as_it_was():
    group = {"params": weights(), "lr": -1}
    with pytest.raises(ValueError, match="lr"):
        ravine.AdamW([group])
    assert list(group) == ["params", "lr"]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("AdamW", "max_grad_norm", 0.5), ("AdamW", "max_grad_norm", None), ("Prodigy", "d_coef", 2.0)],
)
def test_an_option_of_the_whole_optimizer_cannot_change_in_one_group(name, option, value):
    params = weights()
    optimizer = RULES[name].build([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=1.0)
    before = [param.detach().clone() for param in train(optimizer, 1)]
    optimizer.param_groups[1][option] = value
    with pytest.raises(ValueError, match=f"{option} steers the whole optimizer.*every group"):
        optimizer.step()
    assert_equal(params, before)
    optimizer.param_groups[0][option] = value
    optimizer.step()


@each_backend
@pytest.mark.parametrize("state_format", ["fp32", "8bit"])
@pytest.mark.parametrize("momenta", [(0.9, 0.9, 0, 0.9, 0.9), (0, 0, 0.9, 0.9, 0)])
def test_sgds_momentum_may_come_and_go(momenta, state_format, backend):
    ours = ravine.SGD(weights(), lr=0.1, dampening=0.5, state_format=state_format, backend=backend)
    theirs = torch.optim.SGD(weights(), lr=0.1, dampening=0.5)
    for step, momentum in enumerate(momenta):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, [step])
        ours.load_state_dict(through_a_file(ours.state_dict()))
    assert_follows(params_of(ours), params_of(theirs), weights(), 1e-5 if state_format == "fp32" else 0.05)


def test_amsgrads_maximum_outlasts_steps_without_it():
    ours, theirs = (cls(weights(), betas=(0.5, 0.5), amsgrad=True) for cls in (ravine.Adam, torch.optim.Adam))
    for step, amsgrad in enumerate([True, True, False, True, True]):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["amsgrad"] = amsgrad
            train(optimizer, [step])
    assert_follows(params_of(ours), params_of(theirs), weights(), 1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda model, **options: ravine.create("adamw", model.parameters(), **options),
        lambda model, **options: ravine.create("muon8bit", model, no_decay=True, **options),
        lambda model, **options: ravine.create("lion", model, groups={".": options}),
        lambda model, **options: ravine.create("fused", model, optimizer="torch.optim.SGD", **options),
        lambda model, **options: ravine.AdamW8bit(model.parameters(), **options),
        lambda model, lr: ravine.get_optimizer(model.parameters(), "adamw8bit", lr),
    ],
)
def test_an_lr_tensor_is_followed_under_every_name(build):
    model, lr = nn.ParameterList(weights()), torch.tensor(0.01)
    before = flat(train(optimizer := build(model, lr=lr), 1))
    lr.fill_(0)
    assert torch.equal(flat(train(optimizer, [1])), before)


def test_an_lr_tensor_is_refused_where_groups_need_multiples_of_it():
    with pytest.raises(ValueError, match="Pass lr as a number"):
        ravine.create(
            "adamw", nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), lr=torch.tensor(0.1), layer_decay=0.5
        )


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_sgdw", "decoupled_lionw", "clip_lion"])
@pytest.mark.parametrize("when", ["at once", "after a step", "before saving", "one by one"])
def test_composers_decay_follows_an_edited_initial_lr(name, when):
    param = nn.Parameter(torch.ones(4, dtype=torch.float64))
    param.grad, optimizer = torch.zeros_like(param), ravine.create(name, [param], lr=1e-3, weight_decay=1e-3)
    step = partial(optimizer.step_parameter, param) if when == "one by one" else optimizer.step
    if when != "at once":
        step()
    before = param.detach().clone()
    optimizer.param_groups[0].update(lr=2e-4, initial_lr=2e-4)
    if when == "before saving":
        optimizer.load_state_dict(optimizer.state_dict())
    step()
    torch.testing.assert_close(param.detach(), before * 0.999, rtol=1e-9, atol=0)


def in_both(ours, theirs, *edits):
    """Each is followed by two steps."""
    start = [param.detach().clone() for param in params_of(ours)]
    for number, edit in enumerate(edits):
        for optimizer in (ours, theirs):
            optimizer.param_groups[0].update(copy.deepcopy(edit))
            train(optimizer, range(2 * number, 2 * number + 2))
    assert_follows(params_of(ours), params_of(theirs), start, 1e-4)


@pytest.mark.parametrize("edit", [{"max_lr": 0.002}, {"beta1": 0.5, "beta2": 0.6}, {"decouple_lr": False}])
def test_stable_adamw_follows_optimis_keys(edit):
    options = {"lr": 0.01, "weight_decay": 0.01, "decouple_lr": True, "max_lr": 0.02, "triton": False}
    in_both(*(x.StableAdamW(weights(), **options) for x in (ravine, optimi)), {}, edit, {"initial_lr": 0.5})
    in_both(*(x.StableAdamW([{"params": weights(), **edit}], **options) for x in (ravine, optimi)), {})
    train(theirs := optimi.StableAdamW(weights(), **options), 2)
    (ours := ravine.StableAdamW(copy.deepcopy(params_of(theirs)))).load_state_dict(theirs.state_dict())
    in_both(ours, theirs, {}, edit)


def test_lion_pytorchs_decay_keeps_the_constructors_lr():
    options = {"lr": 0.01, "weight_decay": 0.01, "decoupled_weight_decay": True}
    in_both(*(x.Lion(weights(), **options) for x in (ravine, lion_pytorch)), {}, {"initial_lr": 0.5})


def test_a_count_that_the_reference_keeps_in_the_group_can_be_reset():
    theirs = timm_optim("lamb").Lamb(weights(), weight_decay=0, max_grad_norm=None)
    in_both(
        ravine.Lamb(weights(), weight_decay=0, always_adapt=False), theirs, *[{"step": torch.tensor(0.0)}] * 3
    )


def test_muons_adamw_group_follows_the_original_packages_keys():
    ours = ravine.Muon([{"params": weights(), "use_muon": False}], weight_decay=0)
    theirs = torch.optim.AdamW(weights(), betas=(0.9, 0.95), weight_decay=0)
    in_both(ours, theirs, {}, {"betas": (0.5, 0.6), "eps": 0.1})


@pytest.mark.parametrize(
    ("cls", "key"),
    [
        (ravine.ProdigyPlusScheduleFree, "use_cautious"),
        (ravine.Lamb, "decoupled_decay"),
        (ravine.Lion, "decoupled_weight_decay"),
    ],
)
def test_a_references_key_that_cannot_count_is_refused(cls, key):
    before = flat(train(optimizer := cls(weights()), 1))
    optimizer.param_groups[0][key] = True
    with pytest.raises(ValueError, match=key):
        train(optimizer, [1])
    assert torch.equal(flat(params_of(optimizer)), before)
    with pytest.raises(ValueError, match=key):
        cls([{"params": weights(), key: True}])


@pytest.mark.parametrize("name", ["muon", "normuon", "soap", "galore", "apollo"])
def test_a_group_of_bare_tensors_joins_an_optimizer_that_was_given_a_module(name):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        optimizer, outside = ravine.create(name, model), nn.Linear(8, 8)
        optimizer.add_param_group(group := {"params": outside.parameters(), "lr": 0.01})
        assert optimizer.param_groups[2] is group
        model.insert(0, later := nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)))
        optimizer.add_param_group({"params": list(later.parameters())})
        return model, optimizer

    model, optimizer = build()
    assert ["AdamW" in row for row in optimizer.routing(model).splitlines()[:3]] == [True, False, True]
    before = [param.detach().clone() for param in params_of(optimizer)]
    assert not any(map(torch.equal, train(optimizer, 3), before))
    build()[1].load_state_dict(through_a_file(optimizer.state_dict()))
