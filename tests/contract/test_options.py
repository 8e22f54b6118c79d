"""Options as configs deliver them: each is checked, and each has an effect."""

import inspect
from collections import UserList

import numpy as np
import pytest
import torch
from marks import each_rule
from table import RULES, assert_equal, flat, params_of, through_a_file, train, weights

import ravine

# They pick an implementation, are refused, only log, or (`params`) are no option.
WITHOUT_EFFECT = {
    *("params", "backend", "foreach", "fused", "use_triton", "fsdp_in_use"),
    *("capturable", "differentiable", "log_every", "offload", "triton", "factored_fp32", "fused_back_pass"),
    *(
        "split_groups_mean",
        "use_speed",
        "use_cautious",
        "use_grams",
        "use_adopt",
        "use_orthograd",
        "use_focus",
        "use_schedulefree",
    ),
}
# Another value for the options that are not flags or plain numbers, or that need an extreme one.
OTHER_VALUES = {
    "state_format": "8bit",
    "weight_rounding": "nearest",
    "max_grad_norm": 0.1,
    "eps": 1e-2,
    "adamw_eps": 1e-2,
    "beta3": 0.5,
    "growth_rate": 1.01,
    "slice_p": 3,
    "variant": "cybertronai",
    "max_weight_norm": 0.1,
    "min_trust_ratio": 2.0,
    "max_trust_ratio": 0.01,
    "adjust_lr_fn": "match_rms_adamw",
    "adamw_lr": 0.1,
    "ns_steps": 1,
    "warmup_steps": 6,
    "t_alpha": 20,
    "t_beta3": 20,
    "weight_decay": 0.5,
    "matrices": "rows 2",
    "prodigy_steps": 2,
    "schedulefree_c": 20,
    "precondition_frequency": 2,
    "max_precond_dim": 10,
    "rank": 4,
    "update_proj_gap": 2,
    "proj_type": "right",
    "proj": "svd",
    "scale_type": "tensor",
}
SPECIAL = {
    ("Adafactor", "eps"): {"eps": (1e-2, 1.0)},
    ("Adafactor", "warmup_init"): {"warmup_init": True, "relative_step": True},
    ("DAdaptLion", "max_grad_norm"): {"max_grad_norm": 0.1, "d0": 1.0},
    ("Muon", "eps"): {"eps": 100.0},
    ("NorMuon", "eps"): {"eps": 100.0},
    ("NorMuon", "adjust_lr_fn"): {"adjust_lr_fn": "spectral_unclamped"},
    ("NorMuon", "ns_coefficients"): {"ns_coefficients": (3, -4, 2), "polar_express": False},
    ("SOAP", "use_kl_shampoo"): {"use_kl_shampoo": True, "max_precond_dim": 100},
    ("APOLLO", "scale_front"): {"scale_front": True, "scale": 1e-16},
    ("CAME", "eps"): {"eps": (1e-2, 1.0)},
    ("StableAdamW", "max_lr"): {"max_lr": 0.1, "decouple_lr": True},
    ("ProdigyPlusScheduleFree", "stochastic_rounding"): {"stochastic_rounding": False},
    ("ProdigyPlusScheduleFree", "state_format"): {"state_format": "8bit", "factored": False},
    ("SGD", "nesterov"): {"nesterov": True, "dampening": 0},
    ("Lamb", "always_adapt"): {"always_adapt": False, "weight_decay": 0},
    ("Lamb", "trust_clip"): {"trust_clip": True, "min_trust_ratio": 2.0},
    ("Lamb", "adam_w_mode"): {"adam_w_mode": False},
    ("Prodigy", "safeguard_warmup"): {"safeguard_warmup": True},
}
# These act only after hundreds of steps, and have tests of their own.
LATE = {"outlier_threshold", "timeout", "lr_penalty", "min_scale", "relative_step"}
# These need a module or several groups, and have tests of their own too.
LATE |= {"target_modules", "split_groups"}


def options_of(rule):
    return inspect.signature(rule.cls).parameters.keys() - WITHOUT_EFFECT - LATE


def changed(name, option):
    rule = RULES[name]
    if (name, option) in SPECIAL:
        return SPECIAL[name, option]
    if option in OTHER_VALUES:
        return {option: OTHER_VALUES[option]}
    value = rule.build(weights()).defaults.get(option, inspect.signature(rule.cls).parameters[option].default)
    if option == "decay_scaling":
        return {option: "lr" if value == "schedule" else "schedule"}
    if isinstance(value, tuple):
        return {option: tuple(0.7 * item for item in value)}
    return {option: not value if isinstance(value, bool) else 0.7 * value}


def outcome(name, options, dtype):
    params = weights(((64, 96), (37,), (4, 2, 3, 3)), dtype)
    groups = [{"params": params[:1]}, {"params": params[1:], "use_muon": False}] if "Muon" in name else params
    optimizer = RULES[name].build(groups, **options, backend="eager")
    return flat(train(optimizer, 8))


@pytest.mark.parametrize("name", RULES)
def test_every_option_has_an_effect(name):
    usual = {dtype: outcome(name, {}, dtype) for dtype in (torch.float32, torch.bfloat16)}
    for option in sorted(options_of(RULES[name])):
        dtype = (
            torch.bfloat16
            if option in ("weight_rounding", "kahan_sum", "stochastic_rounding")
            else torch.float32
        )
        options = changed(name, option)
        others = {key: value for key, value in options.items() if key != option}
        without = outcome(name, others, dtype) if others else usual[dtype]
        assert not torch.equal(outcome(name, options, dtype), without), option


@pytest.mark.parametrize(("relative_step", "expected"), [(False, 0.1), (True, 0.05)])
def test_the_relative_step_falls_after_ten_thousand_steps(relative_step, expected):
    param = torch.nn.Parameter(torch.zeros(3))
    optimizer = ravine.Adafactor([param], lr=0.1, relative_step=relative_step, scale_parameter=False)
    optimizer.init_state()
    optimizer.state[param]["step"], param.grad = 39_999, torch.ones(3)
    optimizer.step()
    assert param.tolist() == pytest.approx([-expected] * 3)


@each_rule
def test_options_may_arrive_as_text(rule):
    texts = {name: str(value) for name, value in rule.options.items()}
    in_a_group = {name: texts[name] for name in ("lr", "weight_decay")}
    optimizer = rule.cls([{"params": weights(), **in_a_group}], **texts)
    assert_equal(train(optimizer, 2), train(rule.build(weights()), 2))


@pytest.mark.parametrize(
    "betas", [[0, 0.99], UserList([0, 0.99]), np.array([0, 0.99]), "0,0.99", "(0, 0.99)", ["0", "0.99"]]
)
def test_betas_become_two_plain_floats(betas):
    saved = through_a_file(ravine.Lion(weights(), betas=betas, lr=np.float32(0.5)).state_dict())
    assert repr(saved["param_groups"][0]["betas"]) == "(0.0, 0.99)"


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("lr", "fast", "one number"),
        ("lr", "nan", "one number"),
        ("lr", -1, "must lie in"),
        ("lr", True, "one number"),
        ("eps", float("inf"), "must lie in"),
        ("weight_decay", (0.1,), "one number"),
        ("betas", (0.9,), "2 numbers"),
        ("betas", (0.9, 1), "must lie in"),
        ("amsgrad", "maybe", "true or false"),
        ("max_grad_norm", 0, "must lie in"),
        ("state_format", "int8", "8bit"),
        ("weight_rounding", "stocastic", "Did you mean 'stochastic'"),
        ("backend", "cuda", "triton"),
        ("capturable", "later", "true or false"),
        ("differentiable", True, "autograd"),
    ],
)
def test_a_bad_value_is_refused_by_name(option, value, message):
    with pytest.raises(ValueError, match=f"{option}.*{message}"):
        ravine.AdamW(weights(), **{option: value})
    optimizer = ravine.AdamW(weights())
    with pytest.raises(ValueError, match=f"{option}.*{message}"):
        optimizer.add_param_group({"params": weights(), option: value})
    assert len(optimizer.param_groups) == 1


def test_a_bad_value_set_between_steps_stops_the_step_before_any_write():
    params = weights()
    optimizer = ravine.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    before = flat(train(optimizer, 1))
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr"):
        optimizer.step()
    assert torch.equal(flat(params), before)


def test_a_misspelt_group_key_is_pointed_out():
    with pytest.warns(UserWarning, match="'weight_decy'.*'weight_decay'"):
        ravine.AdamW([{"params": weights(), "weight_decy": 0, "name": "encoder"}])


def test_options_that_pick_an_implementation_change_nothing():
    expected = train(ravine.AdamW(weights()), 2)
    assert_equal(train(ravine.AdamW(weights(), fused=True, foreach=False), 2), expected)
    assert_equal(train(ravine.Lion(weights(), use_triton=True), 2), train(ravine.Lion(weights()), 2))


def test_a_named_back_end_that_cannot_run_is_an_error():
    optimizer = ravine.Lion([torch.nn.Parameter(torch.ones(4))], backend="triton")
    with pytest.raises(ValueError, match="backend='triton' cannot run"):
        train(optimizer, 1)
    assert_equal(params_of(optimizer), [torch.ones(4)])
