"""People read, reset, prune and extend state, and wrappers keep their own beside it."""

import copy

import pytest
import torch
from marks import each_backend, each_format, each_rule
from peers import timm_optim
from table import (
    RULES,
    assert_equal,
    assert_follows,
    flat,
    gradient,
    params_of,
    through_a_file,
    train,
    weights,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ravine

MOMENTS = ("exp_avg", "exp_avg_sq")
each_quantized = pytest.mark.parametrize("state_format", ["8bit", "4bit"])


def after_three_steps(state_format, shape=(200, 48), **options):
    optimizer = ravine.AdamW(weights([shape]), state_format=state_format, **options)
    (param,) = train(optimizer, 3)
    return optimizer, param, optimizer.state[param]


@each_rule
def test_a_count_is_an_int_that_also_answers_item(rule):
    optimizer = rule.build(weights())
    step = optimizer.state[train(optimizer, 2)[0]]["step"]
    assert (step.item(), step + 1, f"{step:d}", isinstance(step, int)) == (2, 3, "2", True)
    assert type(optimizer.state_dict()["state"][0]["step"]) is int


def in_place(state):
    for key in MOMENTS:
        if key in state:
            state[key].zero_()


def among_the_items(state):
    for key, value in state.items():
        if key in MOMENTS and torch.is_tensor(value):
            value.mul_(torch.zeros_like(value))


def through_views(state):
    for key in MOMENTS:
        state[key][:100] = 0
        state[key].data.view(2, -1)[1, :48].fill_(0)
        state.get(key)[torch.arange(200) > 100] = 0


def assigned(state):
    state.update({key: torch.zeros_like(state[key]) for key in MOMENTS})


def every_tensor(state):
    state.update({key: torch.zeros_like(value) for key, value in state.items() if key != "step"})


def in_the_codes(state):
    for key in MOMENTS:
        getattr(state[key], "scales", state[key]).zero_()


def through_data(state):
    state["exp_avg"].data = torch.zeros_like(state["exp_avg"])
    other = after_three_steps("8bit")[2]["exp_avg_sq"].zero_()
    state["exp_avg_sq"].data = (
        other if hasattr(state["exp_avg_sq"], "codes") else other.to(state["exp_avg"].dtype).clone()
    )


def at_once(state):
    torch._foreach_zero_([state[key] for key in MOMENTS])


def one_deleted(state):
    del state["exp_avg"]
    torch.mul(state["exp_avg_sq"], 0, out=state["exp_avg_sq"])


@each_format
@pytest.mark.parametrize(
    "reset",
    [
        in_place,
        among_the_items,
        through_views,
        assigned,
        every_tensor,
        in_the_codes,
        through_data,
        at_once,
        one_deleted,
    ],
)
def test_moments_are_reset_by_their_usual_names(reset, state_format):
    ours, param, state = after_three_steps(state_format)
    theirs = torch.optim.AdamW(weights([param.shape]))
    (other,) = train(theirs, 3)
    in_place(theirs.state[other])
    reset(state)
    if reset is not one_deleted:
        resumed = ravine.AdamW([nn.Parameter(param.detach().clone())], state_format=state_format)
        resumed.load_state_dict(through_a_file(ours.state_dict()))
        assert not any(resumed.state[params_of(resumed)[0]][key].any() for key in MOMENTS)
    start = other.data.copy_(param).clone()
    assert_follows(train(ours, [3]), train(theirs, [3]), [start], 1e-4)
    assert ours.state[param] is state


@each_quantized
def test_quantized_state_reads_as_floats_and_takes_no_more_memory(state_format):
    optimizer, param, state = after_three_steps(state_format)
    exact = after_three_steps("fp32")[2]
    before = copy.deepcopy(optimizer.state_dict())
    for key in MOMENTS:
        assert (state[key].shape, state[key].dtype) == (param.shape, torch.float32)
        assert_follows([state[key]], [exact[key]], [0 * exact[key]], 0.1 if state_format == "8bit" else 0.6)
        for plain in (
            through_a_file(state[key]),
            copy.deepcopy(state[key]),
            torch.tensor(state[key].numpy()),
        ):
            assert type(plain) is torch.Tensor
            assert torch.equal(plain, state[key])
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert not before["state"][0].keys() & set(MOMENTS)
    size = sum(value.numel() * value.element_size() for value in state.values() if torch.is_tensor(value))
    assert size == param.numel() * {"8bit": 2.25, "4bit": 1.25}[state_format]
    assert set(MOMENTS) <= next(iter(copy.deepcopy(optimizer).state.values())).keys()
    with pytest.raises(RuntimeError, match="Assign a new tensor"):
        state["exp_avg"].t_()


@each_quantized
def test_quantized_state_is_one_entry_under_its_usual_name(state_format):
    optimizer, _, state = after_three_steps(state_format)
    assert state.keys() == {"step", *MOMENTS}
    saved = optimizer.state_dict()["state"][0]
    assert saved["exp_avg_codes"] is state["exp_avg"].codes
    assert saved["exp_avg_scales"] is state["exp_avg"].scales


def test_momentum_that_was_set_aside_is_not_read_against_a_later_second_moment():
    optimizer, param, state = after_three_steps("4bit")
    kept = state.pop("exp_avg")
    state["exp_avg_sq"], before = 100 * state["exp_avg_sq"], kept.clone()
    train(optimizer, [3])
    state["exp_avg"] = kept
    optimizer.param_groups[0]["betas"], param.grad = (1 - 1e-9, 0.999), 0 * param.grad
    optimizer.step()
    assert_follows([state["exp_avg"]], [before], [0 * before], 0.2)


@each_format
def test_state_can_be_given_to_another_parameter_by_name(state_format):
    optimizer = ravine.Lion(weights([(64, 64)] * 2), state_format=state_format)
    first, second = (optimizer.state[param] for param in train(optimizer, 2))
    second["exp_avg"] = first["exp_avg"]
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    train(optimizer, [2])
    assert_follows([second["exp_avg"]], [first["exp_avg"]], [0 * first["exp_avg"]], 0.1)
    second["exp_avg"].zero_()
    assert first["exp_avg"].any()


@each_format
@each_backend
def test_rows_are_pruned_and_appended(state_format, backend):
    """As in Gaussian splatting. The rows that stay go on as they would have."""
    optimizer, param, _ = after_three_steps(state_format, backend=backend)
    uncut, whole, _ = after_three_steps(state_format)

    def resized(edit):
        group = optimizer.param_groups[0]
        state = optimizer.state.pop(group["params"][0])
        for key in state.keys() - {"step"}:
            state[key] = edit(state[key])
        group["params"][0] = new = nn.Parameter(edit(group["params"][0].detach()))
        optimizer.state[new] = state
        return new

    edits = (
        lambda x: x[:50],
        lambda x: torch.cat([x, x.new_zeros(150, x.shape[1])]),
        lambda x: x[torch.arange(100)],
    )
    for step, edit in enumerate(edits, 3):
        param = resized(edit)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        start = whole.data[:50].copy_(param[:50]).clone()
        whole.grad = gradient(whole.shape, step)
        param.grad = whole.grad[: len(param)].clone()
        optimizer.step()
        uncut.step()
        is_exact = step == 3 and state_format in ("auto", "fp32")
        tolerance = 1e-4 if is_exact else {"4bit": 0.5}.get(state_format, 0.1)
        assert_follows([param[:50]], [whole[:50]], [start], tolerance)
        assert param.isfinite().all()
    assert hasattr(optimizer.state[param]["exp_avg"], "codes") == state_format.endswith("bit")


def cleared(optimizer, fresh):
    optimizer.state.clear()


def count_set_to_zero(optimizer, fresh):
    for state in optimizer.state.values():
        state["step"] = 0


def loaded(optimizer, fresh):
    optimizer.load_state_dict(fresh)


@pytest.mark.parametrize("reset", [cleared, count_set_to_zero, loaded])
@pytest.mark.parametrize("capturable", [False, True])
def test_rounding_stays_unbiased_however_often_state_is_reset(reset, capturable):
    param = nn.Parameter(torch.full((1024,), 1.5, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = ravine.Lion([param], lr=1e-3, capturable=capturable)
    fresh = optimizer.state_dict()
    for _ in range(200):
        optimizer.step()
        reset(optimizer, fresh)
    # With repeated noise, most would not move at all and the others by 1.5.
    assert float(param.detach().float().mean()) == pytest.approx(1.3, abs=0.005)
    assert param.float().std() < 0.05


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "fused"])
@pytest.mark.parametrize("copies_the_model", [False, True])
def test_rounding_stays_unbiased_with_a_new_optimizer_for_each_round(name, copies_the_model):
    """As in federated learning. A copy of the model has no history, but its gradients are new."""
    param = nn.Parameter(torch.full((64, 64), 0.04, dtype=torch.bfloat16))
    start, options = param.detach().float(), {"optimizer": "torch.optim.AdamW"} if name == "fused" else {}
    for round_number in range(8 if name == "fused" else 60):
        param = copy.deepcopy(param) if copies_the_model else param
        optimizer = ravine.create(
            name, [param], lr=7.5e-5 if name == "fused" else 1e-5, weight_decay=0, **options
        )
        for step in range(5):
            param.grad = (1 + copies_the_model * gradient(param.shape, 5 * round_number + step)).bfloat16()
            optimizer.step()
    moved = start - param.detach().float()
    assert float(moved.mean()) == pytest.approx(3e-3, rel=0.03)
    assert (moved == 0).float().mean() < 0.005
    assert moved.std() < 1.2e-3


@each_format
def test_rounding_does_not_depend_on_the_order_of_the_parameters(state_format):
    def trained(order):
        params = weights([(64, 96), (64, 96), (37,)], torch.bfloat16)
        optimizer = ravine.AdamW(params[::order], state_format=state_format)
        for step in range(3):
            for index, param in enumerate(params):
                param.grad = gradient(param.shape, step, index).bfloat16()
            optimizer.step()
        return params

    assert_equal(trained(1), trained(-1))


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg_sq"].mul_(16),
        lambda state: state["exp_avg_sq"].zero_(),
        lambda state: state.update(exp_avg_sq=16 * state["exp_avg_sq"]),
        lambda state: state.pop("exp_avg_sq"),
        lambda state: state.update(exp_avg_sq=state["exp_avg_sq"].detach()),
    ],
)
def test_editing_a_4_bit_second_moment_leaves_the_momentum_that_is_stored_relative_to_it(edit):
    optimizer, param, state = after_three_steps("4bit")
    before = state["exp_avg"].clone()
    edit(state)
    optimizer.param_groups[0]["betas"], param.grad = (1 - 1e-9, 0.999), 0 * param.grad
    optimizer.step()
    assert_follows([state["exp_avg"]], [before], [0 * before], 0.2)


def test_a_run_that_was_reset_resumes_bit_for_bit():
    first, second = (ravine.AdamW(weights(dtype=torch.bfloat16), state_format="8bit") for _ in range(2))
    train(first, 3)
    first.state.clear()
    for source, target in zip(train(first, [3]), params_of(second), strict=True):
        target.data.copy_(source)
    second.load_state_dict(through_a_file(first.state_dict()))
    third = copy.deepcopy(first)
    assert_equal(train(second, range(4, 6)), train(first, range(4, 6)))
    assert_equal(train(third, range(4, 6)), params_of(first))


@each_quantized
def test_small_edits_of_quantized_state_add_up(state_format):
    _, _, state = after_three_steps(state_format)
    before = state["exp_avg_sq"].clone()
    for _ in range(60):
        state["exp_avg_sq"].mul_(0.98)
    ratios = state["exp_avg_sq"] / before
    assert float(ratios.mean()) == pytest.approx(0.98**60, rel=0.05)
    assert (ratios == 1).float().mean() < 0.2


@pytest.mark.parametrize("name", ["Prodigy", "ScheduleFreeAdamW"])
def test_a_deleted_copy_of_the_weights_starts_again_from_them(name):
    optimizer = RULES[name].build(weights())
    params = train(optimizer, 3)
    for state in optimizer.state.values():
        state.pop("p0" if name == "Prodigy" else "z")
    before = flat(params)
    assert (flat(train(optimizer, [3])) - before).norm() < 0.2 * before.norm()


@each_rule
@pytest.mark.parametrize("is_first", [False, True])
def test_a_wrappers_own_state_survives_steps_and_checkpoints(rule, is_first):
    optimizer, resumed, plain = (rule.build(weights(), state_format="8bit") for _ in range(3))
    own = {"slow": torch.ones(3, dtype=torch.int16), "nested": {"count": 2}}
    param = train(optimizer, 0 if is_first else 1)[0]
    optimizer.state[param] |= own
    assert_equal(train(optimizer, range(0 if is_first else 1, 3)), train(plain, 3))
    resumed.load_state_dict(optimizer.state_dict())
    state = resumed.state[train(resumed, [3])[0]]
    torch.testing.assert_close({key: state[key] for key in own}, own)
    assert state["slow"].data_ptr() != own["slow"].data_ptr()


def test_timms_lookahead_resumes():
    lookahead = timm_optim("lookahead").Lookahead
    first, second = (lookahead(ravine.AdamW(weights()), k=2) for _ in range(2))
    for source, target in zip(train(first, 3), params_of(second), strict=True):
        target.data.copy_(source)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_equal(train(second, range(3, 7)), train(first, range(3, 7)))


@pytest.mark.sampled
@each_rule
def test_the_hidden_step_of_distributed_checkpoint_only_creates_state(rule):
    model = nn.ParameterList(weights(dtype=torch.bfloat16))
    optimizer = rule.build(model.parameters(), state_format="8bit")
    saved = get_optimizer_state_dict(model, optimizer)
    assert [state["step"] for state in saved["state"].values()] == [0] * len(model)
    assert_equal(
        train(optimizer, 5), train(rule.build(weights(dtype=torch.bfloat16), state_format="8bit"), 5)
    )
