"""Taking over other packages' runs."""

import copy
import warnings

import pytest
import torch
from peer_cases import ADAM, AFTER, BEFORE, CASES, LION, SHAPES, bnb, copied, each, go_on, mid_run
from table import assert_equal, assert_follows, flat, params_of, through_a_file, train, weights
from transformers.optimization import AdafactorSchedule

import ravine
from ravine._rules import NoOp

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ravine")


def taken_over(case, theirs, **options):
    ours = case.build_ours(theirs, **options)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    return ours


@each(CASES)
def test_training_goes_on_as_it_would_have(case):
    theirs = mid_run(case)
    ours = taken_over(case, theirs)
    assert ours.param_groups[1].keys() - {"adamw_lr"} == case.build_ours(ours).param_groups[1].keys() - {
        "adamw_lr"
    }
    assert_follows(*go_on(ours, theirs), case.tolerance, case.flips)


@each(CASES)
def test_a_checkpoint_from_before_the_first_step(case):
    theirs = case.build_theirs()
    ours = taken_over(case, theirs, backend="eager")
    assert_follows(*go_on(ours, theirs), case.tolerance, case.flips)


@pytest.mark.parametrize(("state_format", "error"), [("bf16", 0.01), ("8bit", 0.07), ("4bit", 0.45)])
@each(CASES, "AdamW", "Lion", "timm", "Prodigy", "Adafactor-fixed", "bnb-AdamW8bit", "bnb-AdEMAMix8bit")
def test_state_arrives_in_this_optimizers_format(case, state_format, error):
    theirs = mid_run(case)
    exact, narrow = taken_over(case, theirs), taken_over(case, theirs, state_format=state_format)
    matrix = params_of(narrow)[0]
    if state_format == "bf16":
        assert narrow.state[matrix]["exp_avg"].dtype == torch.bfloat16
    else:
        assert narrow.state[matrix]["exp_avg"].codes.itemsize == 1
    for name, expected in exact._decoded_state(params_of(exact)[0]).items():
        expected, actual = (
            torch.as_tensor(x).double() for x in (expected, narrow._decoded_state(matrix)[name])
        )
        assert (actual - expected).norm() <= error * expected.norm(), name


@each(CASES, "AdamW", "Prodigy-sliced", "bnb-AdamW8bit", "bnb-SGD")
def test_training_goes_on_with_8bit_state(case):
    theirs = mid_run(case)
    assert_follows(*go_on(taken_over(case, theirs, state_format="8bit"), theirs), 0.08)


@each(CASES, "AdamW", "Lion", "Prodigy", "Adafactor-fixed", "schedulefree", "bnb-Adam")
def test_the_state_of_bf16_weights_loses_nothing(case):
    theirs = mid_run(case, torch.bfloat16)
    ours = taken_over(case, theirs, state_format="fp32")
    renamed = {"state1": "exp_avg", "state2": "exp_avg_sq"}
    for name, saved in theirs.state[params_of(theirs)[1]].items():
        if name not in ("step", "RMS"):
            assert_equal([ours.state[params_of(ours)[1]][renamed.get(name, name)]], [saved])


@each(CASES, "AdamW", "bnb-AdamW8bit")
def test_training_goes_on_with_bf16_weights(case):
    theirs = mid_run(case, torch.bfloat16)
    assert_follows(*go_on(taken_over(case, theirs, weight_rounding="nearest"), theirs), 0.05)


@each(CASES, "AdamW", "Prodigy", "timm", "bnb-AdEMAMix8bit")
def test_the_checkpoint_is_neither_changed_nor_shared(case):
    theirs = mid_run(case)
    saved = theirs.state_dict()
    before = copy.deepcopy(saved)
    ours = case.build_ours(theirs)
    ours.load_state_dict(saved)
    train(ours, AFTER)
    assert saved["param_groups"] == before["param_groups"]
    torch.testing.assert_close(saved["state"], before["state"], rtol=0, atol=0)


def test_a_schedule_and_skipped_parameters_carry_over():
    def build(rule, params):
        optimizer = rule([{"params": params, "name": "all", "depth": 3}], **ADAM)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20)

    def run(optimizer, scheduler, steps):
        for step in steps:
            train(optimizer, [step])
            scheduler.step()
        return params_of(optimizer)

    theirs, their_schedule = build(torch.optim.AdamW, weights(SHAPES))
    run(theirs, their_schedule, BEFORE)
    del theirs.state[params_of(theirs)[1]]
    ours, our_schedule = build(ravine.AdamW, copy.deepcopy(params_of(theirs)))
    ours.load_state_dict(theirs.state_dict())
    our_schedule.load_state_dict(their_schedule.state_dict())
    start = [flat(params_of(ours))]
    assert_follows(run(ours, our_schedule, AFTER), run(theirs, their_schedule, AFTER), start, 1e-4)


@each(CASES, "Adam", "AdamW")
def test_with_an_older_torchs_keys_the_class_says_which_decay_it_was(case):
    case = case._replace(options=ADAM)
    theirs = mid_run(case)
    saved = through_a_file(theirs.state_dict())
    saved["param_groups"] = [
        {name: group[name] for name in (*ADAM, "amsgrad", "params")} for group in saved["param_groups"]
    ]
    for own in saved["state"].values():
        own["step"] = int(own["step"])
    ours = case.build_ours(theirs)
    ours.load_state_dict(saved)
    assert_follows(*go_on(ours, theirs), 1e-4)


def test_options_that_only_ravine_has_stay_and_implementation_flags_go():
    theirs = mid_run(CASES["AdamW"])
    theirs.param_groups[0] |= {"capturable": True, "fused": True}
    group = taken_over(CASES["AdamW"], theirs, caution=True, max_grad_norm=2).param_groups[0]
    assert (group["caution"], group["max_grad_norm"], group["lr"]) == (True, 2, ADAM["lr"])
    assert not group.keys() & {"capturable", "fused"}


def test_schedule_free_in_evaluation_mode():
    theirs = mid_run(CASES["schedulefree"])
    theirs.eval()
    ours = taken_over(CASES["schedulefree"], theirs)
    assert not ours.param_groups[0]["train_mode"]
    assert_follows(*go_on(ours, theirs), 1e-4)


def test_adafactors_lr_for_loggers_is_not_taken_for_a_step_size():
    case = CASES["Adafactor-relative"]
    theirs = mid_run(case)
    AdafactorSchedule(theirs, initial_lr=0.5).step()
    assert theirs.param_groups[0]["lr"] is not None
    assert_follows(*go_on(taken_over(case, theirs), theirs), 1e-4)


def test_prodigy_takes_shared_options_from_the_first_group_as_prodigyopt_does():
    case = CASES["Prodigy"]
    theirs = mid_run(case)
    theirs.param_groups[1] |= {"betas": (0.5, 0.6), "decouple": False, "use_bias_correction": False}
    assert_follows(*go_on(taken_over(case, theirs), theirs), 1e-4)


def test_prodigy_from_before_slice_p():
    case = CASES["Prodigy"]
    theirs = mid_run(case)
    saved = through_a_file(theirs.state_dict())
    for group in saved["param_groups"]:
        del group["slice_p"]
    for own in saved["state"].values():
        own["s"] = own["s"].view_as(own["exp_avg"])
    ours = case.build_ours(theirs, slice_p=7)
    with pytest.warns(UserWarning, match="slice_p=1 in place of 7"):
        ours.load_state_dict(saved)
    assert_follows(*go_on(ours, theirs), 1e-4)


@each(CASES, "Prodigy", "DAdaptAdam", "DAdaptLion")
def test_a_group_that_lr_0_did_not_freeze_there_is_warned_of(case):
    theirs = mid_run(case)
    theirs.param_groups[1]["lr"] = 0
    with pytest.warns(UserWarning, match="goes on moving group 1"):
        taken_over(case, theirs)


def test_torch_optimizers_unsaved_options_default_to_its_own_with_a_warning():
    case = CASES["torch-optimizer"]._replace(options=ADAM, unsaved={}, shapes=((128, 128), (37,)))
    theirs = mid_run(case)
    with pytest.warns(UserWarning, match="clamp_value"):
        ours = taken_over(case, theirs)
    assert_follows(*go_on(ours, theirs), 1e-4)
    with pytest.raises(ValueError, match="clamp_value of 10 or more, not 5"):
        taken_over(case, theirs, variant="cybertronai", max_weight_norm=5)


@pytest.mark.parametrize("use_nvlamb", [False, True])
def test_apex(use_nvlamb):
    """apex needs a GPU. timm's rule is the same, and its layout but for a few keys."""
    case = CASES["timm"]._replace(options=ADAM | {"always_adapt": use_nvlamb})
    theirs = mid_run(case)
    saved = theirs.state_dict()
    keys = (*ADAM, "bias_correction", "grad_averaging", "max_grad_norm", "params")
    saved["param_groups"] = [
        {key: group[key] for key in keys} | {"step": 6} for group in saved["param_groups"]
    ]
    ours = case.build_ours(theirs, **({"variant": "nvidia", "always_adapt": True} if use_nvlamb else {}))
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours.load_state_dict(saved)
    assert sum("use_nvlamb" in str(warning.message) for warning in caught) == (not use_nvlamb)
    assert_follows(*go_on(ours, theirs), 1e-4)


def unnested(optimizer):
    """bitsandbytes' layout before 0.49.2, which is also how it holds its state."""
    return through_a_file(torch.optim.Optimizer.state_dict(optimizer))


@pytest.mark.parametrize("block", [256, 2048])
def test_bitsandbytes_older_layouts_decode_to_its_own_values(block):
    from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise

    case = CASES["bnb-AdamW8bit"]
    theirs = mid_run(case)
    saved, expected = unnested(theirs), {}
    for group in saved["param_groups"]:
        del group["alpha"], group["t_alpha"], group["t_beta3"]
    own = saved["state"][1]
    for n, name in ((1, "exp_avg"), (2, "exp_avg_sq")):
        values = weights([SHAPES[1]])[0].detach() ** n
        own[f"state{n}"], coding = quantize_blockwise(values, own[f"qmap{n}"], blocksize=block)
        own[f"absmax{n}"], expected[name] = coding.absmax, dequantize_blockwise(own[f"state{n}"], coding)
    ours = case.build_ours(theirs)
    ours.load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict()["state"][1], expected | {"step": 6}, rtol=1e-6, atol=0)


def test_ademamix_scales_where_the_cuda_kernel_puts_them():
    case = CASES["bnb-AdEMAMix8bit"]
    theirs = mid_run(case)
    saved = unnested(theirs)
    fast, slow = saved["state"][1]["absmax1"]
    saved["state"][1]["absmax1"] = torch.cat([fast[:-1], slow, torch.zeros(1)]).view(2, -1)
    ours, expected = case.build_ours(theirs), taken_over(case, theirs)
    ours.load_state_dict(saved)
    assert_equal(*([each.state[params_of(each)[1]]["exp_avg_slow"]] for each in (ours, expected)))


def test_llm_foundrys_8bit_lion_and_no_op():
    params = weights(SHAPES[:1], torch.bfloat16)
    momentum = weights(SHAPES[:1], torch.bfloat16, seed=1)[0].detach()
    group = LION | {"weight_decay": 1e-5, "initial_lr": 0.01, "fused": True, "params": [0]}
    state = {0: {"exp_avg": momentum, "errors": torch.ones_like(momentum)}}
    ours = ravine.Lion(params)
    ours.load_state_dict({"state": state, "param_groups": [group]})
    assert ours.param_groups[0].items() >= {"decay_scaling": "schedule", "decay_base_lr": 0.01}.items()
    assert_equal([ours.state[params[0]]["exp_avg"]], [momentum])

    idle, saved = NoOp(params), {"state": {}, "param_groups": [{"lr": 0.0, "params": [0]}]}
    idle.load_state_dict(saved)
    assert idle.export_state_dict() == saved


def test_bitsandbytes_paged_and_parameter_names():
    model = torch.nn.Linear(96, 64)
    theirs = bnb.PagedAdamW8bit(model.named_parameters(), **ADAM)
    with warnings.catch_warnings(action="ignore"):
        train(theirs, BEFORE)
    ours = ravine.AdamW(copied(theirs))
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["param_names"] == ["weight", "bias"]
    assert_follows(*go_on(ours, theirs), 0.03)
