"""Handing a run back to the rule's reference."""

import copy

import lion_pytorch
import pytest
import torch
from peer_cases import ADAM, AFTER, BEFORE, LION, REFERENCES, SHAPES, copied, each, go_on, mid_run
from table import assert_equal, assert_follows, params_of, through_a_file, train, weights

import ravine

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ravine")


def built(case, dtype=torch.float32, **storage):
    options = {name: value for name, value in case.options.items() if name not in ("clamp_value", "debias")}
    if case.ours is ravine.Lamb and not case.unsaved:
        options["variant"] = "nvidia"
    return case.ours(case.groups(dtype), **options | case.unsaved | storage)


def handed_back(case, ours):
    theirs = case.build_theirs(copied(ours))
    theirs.load_state_dict(through_a_file(ours.export_state_dict()))
    return theirs


def layout(optimizer_state):
    def kind(value):
        return (value.shape, value.dtype) if torch.is_tensor(value) else type(value)

    return {
        key: {name: kind(value) for name, value in own.items() if name != "trust_ratio"}
        for key, own in optimizer_state["state"].items()
        if own
    }


@each(REFERENCES)
def test_the_reference_goes_on_from_an_export(case):
    ours = built(case)
    train(ours, BEFORE)
    assert_follows(*go_on(handed_back(case, ours), ours), case.tolerance, case.flips)


@each(REFERENCES)
def test_an_export_from_before_the_first_step(case):
    ours = built(case, backend="eager")
    ours.init_state()
    assert layout(ours.export_state_dict()) == layout(case.build_theirs().state_dict())
    assert_follows(*go_on(handed_back(case, ours), ours), case.tolerance, case.flips)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each(REFERENCES)
def test_a_round_trip_gives_the_references_own_checkpoint(case, dtype):
    theirs = mid_run(case, dtype)
    expected = torch.optim.Optimizer.state_dict(theirs)  # bitsandbytes' own nests it, and loads both
    ours = case.build_ours(theirs, state_format="fp32")
    ours.load_state_dict(theirs.state_dict())
    actual = ours.export_state_dict()
    assert layout(actual) == layout(expected)
    for group, saved in zip(actual["param_groups"], expected["param_groups"], strict=True):
        assert group | {"max_lr_snapshot": 0} == saved | {"max_lr_snapshot": 0}
        assert group.keys() == saved.keys()
    for_loggers = {"RMS", "weight_norm", "adam_norm", "trust_ratio"}
    for key, own in expected["state"].items():
        assert actual["state"][key].keys() == own.keys()
        for name in own.keys() - for_loggers:
            assert_equal(*([torch.as_tensor(state[name])] for state in (actual["state"][key], own)))


@pytest.mark.parametrize(
    ("dtype", "storage", "tolerance"),
    [
        (torch.float32, {"state_format": "8bit"}, 0.08),
        (torch.float32, {"state_format": "4bit"}, 0.3),
        (torch.bfloat16, {"weight_rounding": "compensated"}, 0.1),
    ],
    ids=["8bit", "4bit", "bf16"],
)
@each(REFERENCES, "AdamW", "AdEMAMix")
def test_narrow_state_is_exported_plain(case, dtype, storage, tolerance):
    ours = built(case, dtype, **storage)
    train(ours, BEFORE)
    expected = torch.optim.Optimizer.state_dict(mid_run(case, dtype))
    assert layout(ours.export_state_dict()) == layout(expected)
    assert_follows(*go_on(handed_back(case, ours), ours), tolerance)


def test_an_export_is_a_copy_and_keeps_what_others_put_in_the_groups():
    ours = ravine.AdamW([{"params": list(torch.nn.Linear(3, 3).named_parameters()), "name": "all"}], **ADAM)
    torch.optim.lr_scheduler.LambdaLR(ours, lambda step: 0.5)
    train(ours, BEFORE)
    exported = ours.export_state_dict()
    before = copy.deepcopy(exported)
    train(ours, AFTER)
    torch.testing.assert_close(exported["state"], before["state"], rtol=0, atol=0)
    tags = {"name": "all", "param_names": ["weight", "bias"], "initial_lr": 3e-3, "lr": 1.5e-3}
    assert all(exported["param_groups"][0][key] == value for key, value in tags.items())


@pytest.mark.parametrize(
    ("rule", "reference", "options"),
    [(ravine.Adam, torch.optim.Adam, ADAM), (ravine.Lion, lion_pytorch.Lion, LION)],
)
def test_composers_decay_is_converted(rule, reference, options):
    ours = rule(weights(SHAPES), **options | {"weight_decay": 9e-4, "decay_scaling": "schedule"})
    ours.param_groups[0]["lr"] /= 2
    train(ours, BEFORE)
    with pytest.warns(UserWarning, match="For Composer"):
        assert ours.export_state_dict()["param_groups"][0]["weight_decay"] == pytest.approx(0.3)
    group = ours.export_state_dict(decay_scaling="schedule")["param_groups"][0]
    assert (group["weight_decay"], group["initial_lr"]) == (9e-4, 3e-3)
    theirs = reference(copied(ours))
    theirs.load_state_dict(ours.export_state_dict(decay_scaling="lr"))
    assert_follows(*go_on(theirs, ours), 1e-4, flips=1e-3)


@each(REFERENCES, "Prodigy-sliced", "timm", "Adafactor-fixed")
def test_composers_decay_is_converted_for_references_that_never_have_it(case):
    ours = built(case, decay_scaling="schedule", weight_decay=2e-3, backend="eager")
    train(ours, BEFORE)
    assert_follows(*go_on(handed_back(case, ours), ours), case.tolerance, case.flips)


SCHEDULED = {"decay_scaling": "schedule", "weight_decay": 1e-4}


@pytest.mark.parametrize(
    ("rule", "options", "second_group", "scaling", "reason"),
    [
        (ravine.AdamW, {"caution": True}, {}, None, "torch's AdamW.*caution=True"),
        (ravine.Lion, {}, {"caution": True}, None, "lion-pytorch.*caution=True"),
        (ravine.AdamW, {"max_grad_norm": 1}, {}, None, "max_grad_norm=1"),
        (ravine.SGD, SCHEDULED, {}, None, 'For Composer\'s, pass decay_scaling="schedule"'),
        (ravine.Adagrad, SCHEDULED, {}, None, "joins the gradient"),
        (ravine.SGD, {"weight_decay": 0.1}, {}, "schedule", "joins the gradient"),
        (ravine.Prodigy, {}, {}, "schedule", "no decay_scaling"),
        (ravine.AdamW, {}, {}, "composer", "Unknown decay_scaling"),
        (
            ravine.Lamb,
            {"variant": "deepspeed"},
            {},
            None,
            "(?s)timm.*outer_correction.*torch-optimizer.*bounds",
        ),
        (ravine.Lamb, {"adam_w_mode": False}, {}, None, "adam_w_mode=False"),
        (ravine.Adafactor, {"lr": 0.02}, {}, None, "peaks at 0.01"),
        (ravine.Prodigy, {}, {"lr": 0.5}, None, "one lr for all groups"),
        (ravine.Prodigy, {}, {"lr": 0, "weight_decay": 0.1}, None, "goes on moving group 1"),
        (ravine.DAdaptAdam, {}, {"decouple": True}, None, "one decouple for all groups"),
        (ravine.DAdaptLion, {}, {"lr": 0}, None, "goes on moving group 1"),
        (ravine.Muon, {}, {}, None, "only matrices"),
    ],
)
def test_what_the_reference_could_not_continue_is_refused(rule, options, second_group, scaling, reason):
    matrix, vector = weights([(4, 6), (5,)])
    ours = rule([{"params": [matrix]}, {"params": [vector], **second_group}], backend="eager", **options)
    train(ours, 1)
    with pytest.raises(ValueError, match=reason):
        ours.export_state_dict(decay_scaling=scaling)


def test_a_group_that_never_moved_is_frozen_in_prodigyopt_too():
    case = REFERENCES["Prodigy"]
    ours = built(case)
    ours.param_groups[0]["lr"] = 0
    train(ours, BEFORE)
    assert_follows(*go_on(handed_back(case, ours), ours), case.tolerance)


def test_timm_has_one_step_count_a_group():
    ours = ravine.Lamb(weights([(4, 6), (5,)]), backend="eager")
    train(ours, 3)
    ours.state[params_of(ours)[1]]["step"] = 1
    with pytest.raises(ValueError, match="1 to 3 steps"):
        ours.export_state_dict()


def test_schedule_free_in_evaluation_mode():
    case = REFERENCES["schedulefree"]
    ours = built(case)
    train(ours, BEFORE)
    ours.eval()
    theirs = handed_back(case, ours)
    assert not theirs.param_groups[0]["train_mode"]
    assert_follows(*go_on(theirs, ours), case.tolerance)


@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdEMAMix8bit"])
def test_bitsandbytes_goes_on_from_8bit_codes(name):
    import bitsandbytes

    def steps(optimizer, seeds):
        for seed in seeds:
            for param in params_of(optimizer):
                param.grad = 1 + torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
            optimizer.step()

    def build(rule, **options):
        return rule(
            [torch.ones(shape, requires_grad=True) for shape in ((64, 128), (100, 77), (7,))], **options
        )

    ours = build(getattr(ravine, name), lr=1e-2, weight_decay=0.1)
    steps(ours, range(5))
    exported, theirs = (
        through_a_file(ours.export_state_dict(to="bitsandbytes")),
        build(getattr(bitsandbytes.optim, name)),
    )
    steps(theirs, [0])
    expected = torch.optim.Optimizer.state_dict(theirs)
    for key in (0, 2):
        assert layout(exported)[key] == layout(expected)[key]
    for book in {"qmap1", "qmap2"} & expected["state"][0].keys():
        torch.testing.assert_close(exported["state"][0][book], expected["state"][0][book])
    theirs.load_state_dict(exported)
    start = [param.detach().clone() for param in params_of(ours)]
    for param, value in zip(params_of(theirs), start, strict=True):
        param.data.copy_(value)
    steps(ours, range(5, 8))
    steps(theirs, range(5, 8))
    assert_follows(params_of(theirs), params_of(ours), start, 0.1, 0.02)
    ours.load_state_dict(theirs.state_dict())


def test_what_bitsandbytes_lacks_is_refused():
    params = [torch.ones(4, requires_grad=True)]
    with pytest.raises(ValueError, match="exports no Prodigy to bitsandbytes"):
        ravine.Prodigy(params).export_state_dict(to="bitsandbytes")
    with pytest.raises(ValueError, match="has no caution=True"):
        ravine.Lion(params, caution=True).export_state_dict(to="bitsandbytes")
    with pytest.raises(ValueError, match="Did you mean 'bitsandbytes'"):
        ravine.Lion(params).export_state_dict(to="bitsandbites")
