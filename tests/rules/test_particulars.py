"""What single rules promise beyond agreeing with their references."""

import logging
import warnings

import pytest
import torch
from marks import each_backend, each_format
from table import RULES, assert_equal, assert_follows, gradient, params_of, through_a_file, train, weights
from torch import nn

import ravine
from ravine._rules import NoOp

each_estimator = pytest.mark.parametrize("cls", [ravine.Prodigy, ravine.DAdaptAdam, ravine.DAdaptLion])


@each_backend
@each_format
def test_lion_decays_before_its_step(backend, state_format):
    param = nn.Parameter(torch.full((64, 64), 3.0))
    param.grad = torch.full_like(param, -0.01)
    ravine.Lion([param], lr=0.1, weight_decay=0.5, state_format=state_format, backend=backend).step()
    torch.testing.assert_close(param.detach(), torch.full((64, 64), 2.95))


@each_backend
@pytest.mark.parametrize("grad", [0.3, 0.0])
def test_lamb_moves_each_tensor_by_lr_times_its_norm(backend, grad):
    params = [nn.Parameter(torch.full((4, 4), norm / 4)) for norm in (0.0, 1.0, 100.0)]
    for param in params:
        param.grad = torch.full_like(param, grad)
    ravine.Lamb(params, lr=0.01, backend=backend).step()
    moved = [(param - norm / 4).norm().item() for param, norm in zip(params, (0, 1, 100), strict=True)]
    assert moved == pytest.approx([0.04 if grad else 0, 0.01, 1.0], rel=1e-4)


def test_lamb_variant_yields_to_explicit_options():
    group = ravine.Lamb(weights(), variant="NVIDIA", max_grad_norm=None, eps="1e-7").param_groups[0]
    assert (group["max_grad_norm"], group["eps"], group["always_adapt"]) == (None, 1e-7, False)
    with pytest.raises(ValueError, match="Did you mean 'deepspeed'"):
        ravine.Lamb(weights(), variant="deepsped")
    with pytest.raises(ValueError, match="variant cannot be set for one group"):
        ravine.Lamb([{"params": weights(), "variant": "nvidia"}])


@each_estimator
def test_groups_have_their_own_multipliers(cls):
    params = [nn.Parameter(torch.zeros(8, dtype=torch.float64)) for _ in range(3)]
    optimizer = cls([{"params": [p], "lr": lr} for p, lr in zip(params, (1, 0.25, 0), strict=True)])
    assert [group["d"] for group in optimizer.param_groups] == [1e-6] * 3
    assert optimizer.effective_lr() == [1e-6, 0.25e-6, 0]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert [(p[0] / params[0][0]).item() for p in params] == pytest.approx([1, 0.25, 0])


@each_estimator
def test_a_group_at_lr_0_stands_still_and_stays_out_of_the_estimate(cls):
    params, alone = weights(), cls(weights()[:2], weight_decay=0.1, d0=1e-3)
    optimizer = cls([{"params": params[:2]}, {"params": params[2:], "lr": 0}], weight_decay=0.1, d0=1e-3)
    assert_equal(train(optimizer, 8), train(alone, 8) + weights()[2:])
    optimizer.add_param_group({"params": weights([(3,)])})
    assert optimizer.param_groups[2]["d"] == alone.param_groups[0]["d"] > 1e-3


@each_estimator
def test_options_that_steer_d_cannot_differ_between_groups(cls):
    with pytest.raises(ValueError, match="d0 steers the whole optimizer"):
        cls([{"params": weights(), "d0": 1e-3}])


@pytest.mark.parametrize(
    ("dtype", "state_format", "scale"),
    [
        (torch.float32, "auto", 1),
        (torch.float32, "auto", 1e-6),
        (torch.bfloat16, "auto", 1),
        (torch.bfloat16, "8bit", 1),
        (torch.bfloat16, "4bit", 1),
    ],
)
def test_prodigy_leaves_its_starting_step_size(dtype, state_format, scale):
    param = nn.Parameter((1 + weights([(64, 64)])[0].detach()).to(dtype))
    optimizer = ravine.Prodigy([param], state_format=state_format)
    for _ in range(300):
        param.grad = scale * param.detach()
        optimizer.step()
    assert optimizer.param_groups[0]["d"] > 1e-4
    assert param.float().square().mean() < 0.01


def test_prodigy_warns_when_rounding_keeps_d_stuck():
    param = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    with pytest.warns(UserWarning, match="d is still 1e-06"):
        train(ravine.Prodigy([param], weight_rounding="nearest"), 200)


@each_estimator
def test_a_small_lr_is_warned_about_and_kept(cls):
    with pytest.warns(UserWarning, match="Use lr=1"):
        assert cls(weights(), lr=1e-4).param_groups[0]["lr"] == 1e-4
    with warnings.catch_warnings(action="error"):
        cls(weights())


def test_dadapt_logs_d(caplog):
    with caplog.at_level(logging.INFO, "ravine"):
        train(ravine.DAdaptLion(weights(), log_every=2), 4)
    assert [message.split(":")[0] for message in caplog.messages] == [
        "DAdaptLion step 1",
        "DAdaptLion step 3",
    ]


def test_adafactor_relative_steps_follow_a_scheduler():
    scheduled, scaled = ravine.Adafactor(weights()), ravine.Adafactor(weights(), lr=0.005)
    assert scheduled.effective_lr() == [0.01]
    torch.optim.lr_scheduler.LambdaLR(scheduled, lambda step: 0.5)
    assert scheduled.effective_lr() == [0.005]
    assert_equal(train(scheduled, 3), train(scaled, 3))
    assert ravine.Adafactor(weights(), warmup_init=True).effective_lr() == pytest.approx([1e-6])


@each_backend
def test_adafactor_leaves_unused_rows_alone_beside_large_gradients(backend):
    (param,) = weights([(20, 30)])
    param.grad = torch.full_like(param, 1e10)
    param.grad[3] = 0
    ravine.Adafactor([param], backend=backend).step()
    assert param.isfinite().all()
    assert_equal([param[3]], [weights([(20, 30)])[0][3]])


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (ravine.Adafactor, {"relative_step": False}, "needs an lr"),
        (ravine.Adafactor, {"lr": 1e-3, "relative_step": False, "warmup_init": True}, "needs relative_step"),
        (ravine.Adafactor, {"caution": True}, "Set beta1"),
        (ravine.SGD, {"nesterov": True}, "needs a momentum"),
        (ravine.Lamb, {"min_trust_ratio": 2, "max_trust_ratio": 1}, "above max_trust_ratio"),
        (ravine.Muon, {"adamw_lr": 1e-3}, "Pass the module"),
    ],
)
def test_options_that_do_not_go_together(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(weights(), **options)


def test_muon_sends_all_but_hidden_matrices_to_adamw():
    model = nn.Sequential(
        nn.Embedding(9, 4), nn.Conv2d(4, 8, 3), nn.LayerNorm((2, 8)), nn.Linear(8, 8), nn.Linear(8, 9)
    )
    model.pos_embed = nn.Parameter(torch.zeros(1, 5, 4))
    muon, adamw = ravine.Muon(model, lr=0.02, adamw_lr=1e-3).param_groups
    assert (muon["param_names"], muon["lr"]) == (["1.weight", "3.weight"], 0.02)
    assert (len(adamw["params"]), adamw["use_muon"], adamw["lr"]) == (8, False, 1e-3)


def test_muon_gives_adamw_torchs_step():
    groups = [{"params": weights()[:2], "use_muon": False}, {"params": weights()[2:3]}]
    ours = ravine.Muon(groups, lr=3e-3, adamw_betas=(0.8, 0.9), adamw_eps=1e-3)
    theirs = torch.optim.AdamW(weights()[:3], lr=3e-3, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    assert_follows(train(ours, 5), train(theirs, 5), weights()[:3], 1e-4)


def test_muon_takes_a_convolution_as_a_matrix():
    convolution, matrix = (train(RULES["Muon"].build(weights([s])), 3) for s in ((8, 4, 3, 3), (8, 36)))
    assert_equal(convolution, matrix)


def test_no_op_calls_the_closure_and_moves_nothing():
    optimizer = NoOp(weights())
    assert_equal(train(optimizer, 2), weights())
    assert optimizer.step(lambda: 3.0) == 3.0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ProdigyPlusScheduleFree"])
def test_an_evaluation_leaves_16_bit_weights_as_they_were_also_through_a_checkpoint(name, dtype):
    undisturbed, evaluated, resumed = (RULES[name].build(weights(dtype=dtype)) for _ in range(3))
    train(evaluated, 10)
    evaluated.eval()
    resumed.load_state_dict(through_a_file(evaluated.state_dict()))
    for source, target in zip(params_of(evaluated), params_of(resumed), strict=True):
        target.data.copy_(source)
    expected = train(undisturbed, 15)
    for optimizer in (evaluated, resumed):
        optimizer.train()
        assert_equal(train(optimizer, range(10, 15)), expected)


def test_groups_that_share_a_kernel_may_have_one_with_other_options_between_them():
    options = [{"beta1": 0.9}, {"beta1": None}, {"beta1": 0.5}]
    together, alone = weights([(8, 16)] * 3), weights([(8, 16)] * 3)
    optimizers = [
        ravine.Adafactor([{"params": [p], **own} for p, own in zip(together, options, strict=True)]),
        *(ravine.Adafactor([p], **own) for p, own in zip(alone, options, strict=True)),
    ]
    for param in together + alone:
        param.grad = gradient(param.shape, 0)
    for optimizer in optimizers * 2:
        optimizer.step()
    assert_equal(together, alone)
