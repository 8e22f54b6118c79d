"""Groups, and the dicts and tensors that their user still holds."""

import copy
import pickle

import pytest
import torch
from marks import each_backend, each_rule
from table import RULES, assert_equal, assert_follows, params_of, through_a_file, train, weights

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
