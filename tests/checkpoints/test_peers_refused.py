"""Checkpoints that cannot be continued, and decay whose convention a checkpoint does not state."""

import copy
import warnings

import pytest
import schedulefree
import torch
import torch_optimizer
from peer_cases import ADAM, CASES, SHAPES, bnb, copied, each, go_on, mid_run, ready, timm_optim
from table import RULES, assert_equal, assert_follows, params_of, through_a_file, train, weights

import ravine

SMALL = ((4, 6), (5, 3))


def saved_by(rule, shapes=SMALL, **options):
    optimizer = ready(rule(weights(shapes), **options))
    train(optimizer, 2)
    return optimizer.state_dict()


@each(CASES)
def test_no_other_rule_takes_it(case):
    saved = mid_run(case._replace(shapes=SMALL)).state_dict()
    own = case.ours.__name__
    decoupled = own.startswith("Adam") and saved["param_groups"][0].get("decoupled_weight_decay", True)
    for name, rule in RULES.items():
        if name != own and not (decoupled and name in ("Adam", "AdamW")):
            ours = rule.build([{"params": [param]} for param in weights(SMALL)])
            with pytest.raises(
                ValueError, match=f"saved by .* into ravine's {name}\\. Resume with ravine's {own}"
            ):
                ours.load_state_dict(saved)


@pytest.mark.parametrize(
    ("theirs", "options", "ours", "message"),
    [
        (torch.optim.Adafactor, {}, ravine.Adafactor, "torch's Adafactor.*ravine's Adafactor"),
        (torch.optim.Adam, {"weight_decay": 0.1}, ravine.AdamW, "torch's Adam,.*ravine's AdamW"),
        (torch.optim.RAdam, {}, ravine.Adam, "RAdam.*ravine's Adam"),
        (torch.optim.NAdam, {}, ravine.Adam, "NAdam.*ravine's Adam"),
        (torch.optim.Adamax, {}, ravine.Adam, "Adamax.*ravine's Adam"),
        (torch.optim.RMSprop, {"momentum": 0.9}, ravine.SGD, "RMSprop.*ravine's SGD"),
        (torch.optim.Adadelta, {}, ravine.Adagrad, "Adadelta.*ravine's Adagrad"),
        (torch.optim.Rprop, {}, ravine.Lion, "does not know.*step_size.*ravine's Lion"),
        (schedulefree.RAdamScheduleFree, {}, ravine.ScheduleFreeAdamW, "RAdamScheduleFree"),
        (schedulefree.SGDScheduleFree, {}, ravine.ScheduleFreeAdamW, "SGDScheduleFree"),
        (torch_optimizer.NovoGrad, {}, ravine.Adam, "grad_averaging"),
        (torch_optimizer.LARS, {}, ravine.SGD, "trust_coefficient"),
        (torch_optimizer.Yogi, {}, ravine.Lamb, "does not know"),
        (torch_optimizer.DiffGrad, {}, ravine.Lion, "previous_grad"),
        (bnb.RMSprop, {}, ravine.Adagrad, "bitsandbytes' RMSprop.*ravine's Adagrad"),
        (bnb.LAMB, {}, ravine.Lamb, "LAMB and LARS.*ravine's Lamb"),
        (bnb.LAMB, {}, ravine.AdamW, "LAMB and LARS.*ravine's AdamW"),
        (bnb.LARS, {"lr": 0.1, "momentum": 0.9}, ravine.SGD, "LAMB and LARS.*ravine's SGD"),
        (timm_optim("lamb").Lamb, {"decoupled_decay": True}, ravine.Lamb, "decoupled_decay=True"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_optimizer_as_it_was(theirs, options, ours, message):
    optimizer, twin = (ours(weights(SMALL), backend="eager") for _ in range(2))
    train(optimizer, 2)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved_by(theirs, **options))
    assert_equal(train(optimizer, [2]), train(twin, 3))


@each(CASES, "AdamW", "Prodigy", "Prodigy-sliced", "Adafactor-fixed", "bnb-Lion8bit", "bnb-AdEMAMix8bit")
def test_another_models_checkpoint(case):
    saved = mid_run(case).state_dict()
    ours = case.ours(case._replace(shapes=(*SHAPES[:3], (2, 17, 20))).groups(torch.float32))
    with pytest.raises(ValueError, match="shape"):
        ours.load_state_dict(saved)
    assert not ours.state
    with pytest.raises(ValueError, match=r"hold \[1, 3\] parameters"):
        case.ours(weights(SHAPES)).load_state_dict(saved)


@each(CASES, "AdamW", "Prodigy", "schedulefree", "bnb-AdamW8bit", "bnb-AdEMAMix8bit")
def test_a_checkpoint_that_lacks_any_one_tensor(case):
    theirs = mid_run(case)
    ours, whole = case.build_ours(theirs), torch.optim.Optimizer.state_dict(theirs)
    for name in whole["state"][1].keys() - {"step"}:
        saved = copy.deepcopy(whole)
        del saved["state"][1][name]
        with pytest.raises(ValueError, match="checkpoint"):
            ours.load_state_dict(saved)


@pytest.mark.parametrize(
    ("key", "feature"), [("gnorm_vec", "percentile_clipping"), ("max1", "block_wise=False")]
)
def test_options_that_bitsandbytes_once_had(key, feature):
    saved = saved_by(bnb.Adam)
    saved["state"][0][key] = torch.ones(1)
    with pytest.raises(ValueError, match=feature):
        ravine.Adam(weights(SMALL)).load_state_dict(saved)


def test_an_unknown_number_in_a_group_may_be_an_option():
    saved = saved_by(torch.optim.AdamW)
    saved["param_groups"][0] |= {"rank": 8, "name": "labels do no harm"}
    with pytest.raises(ValueError, match=r"also has \['rank'\]"):
        ravine.AdamW(weights(SMALL)).load_state_dict(saved)


def test_adam_without_decay_is_adamw():
    theirs = mid_run(CASES["Adam"]._replace(options=ADAM | {"weight_decay": 0}))
    ours = ravine.AdamW(copied(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[1]["decoupled_weight_decay"]
    assert_follows(*go_on(ours, theirs), 1e-4)


SCHEDULE = {"decay_scaling": "schedule"}


@pytest.mark.parametrize(
    ("saved", "built", "expected", "is_doubtful"),
    [
        # No initial_lr, or L2 decay: not Composer's, whatever this optimizer was built with.
        ({"weight_decay": 0.1}, SCHEDULE, "lr", False),
        ({"weight_decay": 1e-5}, {}, "lr", False),
        ({"weight_decay": 1e-4, "initial_lr": 0.01, "decoupled_weight_decay": False}, SCHEDULE, "lr", False),
        # torch with a scheduler, and Composer, each into its like.
        ({"weight_decay": 0.1, "initial_lr": 0.01}, {}, "lr", False),
        ({"weight_decay": 5e-4, "initial_lr": 0.01}, {"weight_decay": 5e-4}, "lr", False),
        ({"weight_decay": 1e-5, "initial_lr": 0.01}, SCHEDULE, "schedule", False),
        # The user has converted the decay.
        ({"weight_decay": 1e-4, "initial_lr": 0.01}, {"weight_decay": 0.01}, "schedule", False),
        ({"weight_decay": 0.01, "initial_lr": 0.01}, SCHEDULE | {"weight_decay": 1e-4}, "lr", False),
        # Each into the other's.
        ({"weight_decay": 1e-5, "initial_lr": 1e-3}, {"weight_decay": 1e-5}, "lr", True),
        ({"weight_decay": 1e-4, "initial_lr": 0.01}, {}, "lr", True),
        ({"weight_decay": 0.1, "initial_lr": 0.01}, SCHEDULE, "schedule", True),
    ],
)
def test_the_convention_of_decay(saved, built, expected, is_doubtful):
    checkpoint = through_a_file(saved_by(torch.optim.AdamW, lr=5e-4))
    checkpoint["param_groups"][0] |= saved
    ours = ravine.Adam(weights(SMALL), **built)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours.load_state_dict(checkpoint)
    assert sum("Composer" in str(warning.message) for warning in caught) == is_doubtful
    group = ours.param_groups[0]
    assert (group["decay_scaling"], group["weight_decay"]) == (expected, saved["weight_decay"])
    assert group["decay_base_lr"] == saved.get("initial_lr", 1e-3)


@each(CASES, "Lion", "SGD", "bnb-Adam", "Prodigy")
def test_a_recipe_with_composers_decay_does_not_rescale_anothers(case):
    theirs = mid_run(case)
    ours = case.build_ours(theirs, **SCHEDULE)
    ours.load_state_dict(theirs.state_dict())
    assert_follows(*go_on(ours, theirs), case.tolerance, case.flips)
    assert len(ours.state) == len(params_of(ours))
