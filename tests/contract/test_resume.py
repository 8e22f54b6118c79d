"""A checkpoint resumes bit for bit, or is refused and leaves the optimizer as it was."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch
from marks import each_rule, each_storage
from table import RULES, SHAPES, assert_equal, assert_follows, params_of, through_a_file, train, weights
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import ravine


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def state_tensors(optimizer):
    return [value for own in optimizer.state.values() for value in own.values() if torch.is_tensor(value)]


@pytest.mark.sampled
@each_rule
@each_storage
def test_resumes_bit_for_bit(rule, dtype, storage):
    first = rule.build(weights(dtype=dtype), **storage)
    resumed = rule.build(copies(train(first, 3)), **storage, lr=0.5)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    torch.testing.assert_close(resumed.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    assert resumed.state_dict()["param_groups"] == first.state_dict()["param_groups"]
    assert_equal(train(resumed, range(3, 6)), train(first, range(3, 6)))


def test_a_count_that_bf16_cannot_hold_survives():
    first = ravine.AdamW(weights([(64, 128), (5001,)], torch.bfloat16), state_format="8bit")
    resumed = ravine.AdamW(copies(train(first, 301)), state_format="8bit")
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert [own["step"] for own in resumed.state.values()] == [301, 301]
    assert_equal(train(resumed, [301]), train(first, [301]))


@each_rule
def test_groups_are_plain_and_name_the_rule_and_format(rule):
    optimizer = rule.build(weights())
    train(optimizer, 2)
    (group,) = optimizer.state_dict()["param_groups"]
    assert (group["ravine_rule"], group["ravine_format"]) == (rule.cls.__name__, 3)
    values = [
        item for value in group.values() for item in (value if type(value) in (tuple, list) else [value])
    ]
    assert {type(value) for value in values} <= {int, float, bool, str, type(None)}


@each_rule
def test_state_follows_the_parameters_device(rule):
    first = rule.build(weights(), state_format="8bit")
    elsewhere = rule.build([param.detach().to("meta") for param in train(first, 2)], state_format="8bit")
    elsewhere.load_state_dict(first.state_dict())
    assert {tensor.device.type for tensor in state_tensors(elsewhere)} == {"meta"}


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_continues_alike_and_shares_nothing(rule, duplicate):
    optimizer = rule.build(weights(dtype=torch.bfloat16), state_format="8bit")
    train(optimizer, 2)
    other = duplicate(optimizer)
    assert_equal(train(other, range(2, 4)), train(optimizer, range(2, 4)))
    assert repr(other) == repr(optimizer)


def storages(states):
    tensors = (x for state in states.values() for key, x in state.items() if key != "step")
    return [part.untyped_storage() for x in tensors for part in getattr(x, "parts", [x])]


@pytest.mark.parametrize("build", [torch.optim.AdamW, ravine.AdamW, ravine.AdamW8bit, ravine.AdamW4bit])
def test_a_resume_needs_one_tensors_worth_of_memory(build, monkeypatch):
    train(first := build(weights()), 2)
    resumed = (ravine.AdamW if build is torch.optim.AdamW else build)(weights())
    saved = through_a_file(first.state_dict())
    loaded = weakref.WeakSet(storages(saved["state"]))
    resumed.load_state_dict(state_dict=saved)
    assert set(storages(resumed.state)) == set(loaded)
    del saved
    alive, count, zeros = [], len(loaded), ravine._runtime.loans.zeros
    monkeypatch.setattr("ravine._runtime.loans.zeros", lambda *x: alive.append(len(loaded)) or zeros(*x))
    train(resumed, [2])
    assert (alive, len(loaded)) == (list(range(count, 0, -1)), 0)
    before = set(storages(resumed.state))
    resumed.load_state_dict(resumed.state_dict())  # as accelerate does
    train(resumed, [3])
    assert set(storages(resumed.state)) == before


@pytest.mark.parametrize("steps", [0, 1])
def test_a_file_that_was_loaded_with_mmap_can_be_saved_over(steps, tmp_path):
    train(first := ravine.AdamW(weights()), 2)
    torch.save(first.state_dict(), path := tmp_path / "optimizer.pt")
    (resumed := ravine.AdamW(copies(params_of(first)))).load_state_dict(torch.load(path, mmap=True))
    train(resumed, range(2, 2 + steps))
    torch.save(resumed.state_dict(), path)
    assert_equal(train(resumed, range(2 + steps, 4)), train(first, range(2, 4)))


def test_the_old_state_is_freed_before_converted_state_takes_its_place(monkeypatch):
    train(first := ravine.AdamW(weights()), 2)
    train(resumed := ravine.AdamW8bit(weights()), 2)
    old = weakref.ref(resumed.state[params_of(resumed)[1]]["exp_avg"].codes)
    is_alive, zeros = [], ravine._runtime.store._allocate
    monkeypatch.setattr(
        "ravine._runtime.store._allocate", lambda *x: is_alive.append(old() is not None) or zeros(*x)
    )
    resumed.load_state_dict(first.state_dict())
    assert set(is_alive) == {False}


@pytest.mark.parametrize("build", [torch.optim.AdamW, ravine.AdamW, ravine.AdamW4bit])
@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_and_one_that_has_loaded_its_state_go_on_apart(build, order):
    first, unbroken = build(weights()), build(weights())
    second = (ravine.AdamW if build is torch.optim.AdamW else build)(copies(start := copies(train(first, 2))))
    second.load_state_dict(first.state_dict())
    expected = train(unbroken, 4)
    for optimizer in (first, second)[::order]:
        assert_follows(train(optimizer, range(2, 4)), expected, start, 1e-5)


def test_a_snapshot_can_be_returned_to_again_and_again():
    optimizer = ravine.AdamW8bit(weights())
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state
    start, snapshot, ends = copies(train(optimizer, 2)), copy.deepcopy(optimizer.state_dict()), []
    for _ in range(3):
        ends.append(copies(train(optimizer, range(2, 4))))
        optimizer.load_state_dict(snapshot)
        for param, value in zip(params_of(optimizer), start, strict=True):
            param.data.copy_(value)
        optimizer.state[params_of(optimizer)[1]]["exp_avg"].mul_(1)
    assert_equal(ends[1], ends[2])
    assert_follows(ends[0], ends[1], start, 0.02)


@pytest.mark.parametrize(
    "storage", [{}, {"state_format": "8bit"}, {"state_format": "4bit", "weight_rounding": "compensated"}]
)
def test_a_wrapper_that_saves_the_live_state_loads_with_weights_only(storage):
    def wrapped(params):
        wrapper = torch.optim.Optimizer(params, {})
        inner = ravine.AdamW(wrapper.param_groups, lr=0.01, **storage)
        wrapper.param_groups, wrapper.state = inner.param_groups, inner.state
        return wrapper, inner

    wrapper, first = wrapped(weights(dtype=torch.bfloat16 if storage else torch.float32))
    other, second = wrapped(copies(start := copies(train(first, 3))))
    other.load_state_dict(through_a_file(wrapper.state_dict()))
    second.param_groups, second.state = other.param_groups, other.state
    assert_follows(train(second, range(3, 6)), train(first, range(3, 6)), start, 0.15 * bool(storage))
    assert [state["step"] for state in second.state.values()] == [6] * len(SHAPES)


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda p: ravine.AdamW(p, weight_rounding="compensated"), "weight_rounding='stochastic' in place"),
        (lambda p: ravine.create("adamw8bit", p, lr=0.5), "lr=0.001 in place of 0.5"),
        (lambda p: ravine.AdamW([{"params": p, "weight_decay": 0.5}]), "weight_decay=0.01 in place of 0.5"),
        (lambda p: ravine.AdamW(p, cautious_decay=True), "cautious_decay=False"),
    ],
)
def test_an_option_that_the_checkpoint_overrides_is_named(build, change):
    with pytest.warns(UserWarning, match=change):
        build(weights()).load_state_dict(saved_by(ravine.AdamW))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule", [partial(OneCycleLR, max_lr=0.1, total_steps=9), partial(StepLR, step_size=1)]
)
@pytest.mark.parametrize("build", [ravine.AdamW, torch.optim.AdamW])
def test_an_ordinary_resume_warns_of_nothing(build, schedule):
    first, second = (each(weights(), lr=0.02, betas=(0.8, 0.9)) for each in (build, ravine.AdamW8bit))
    first.param_groups[0]["eps"] = 1e-3  # which the second was not given
    scheduler, _ = schedule(first), schedule(second)
    for step in range(3):
        train(first, [step])
        scheduler.step()
    second.load_state_dict(first.state_dict())


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize(("saved", "live"), [("fp32", "8bit"), ("8bit", "fp32"), ("4bit", "8bit")])
def test_state_is_converted_to_the_live_format(rule, saved, live):
    first, fresh = rule.build(weights(), state_format=saved), rule.build(weights(), state_format=live)
    resumed = rule.build(copies(train(first, 4)), state_format=live)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    fresh.init_state()
    assert [t.dtype for t in state_tensors(resumed)] == [t.dtype for t in state_tensors(fresh)]
    ours, theirs = (o._decoded_state(params_of(o)[0]) for o in (resumed, first))
    assert ours.pop("step") == 4
    for name, value in ours.items():
        assert (value - theirs[name]).norm() <= 0.06 * theirs[name].norm()


def test_a_group_keeps_its_own_format():
    def build(params):
        groups = [{"params": params[:1], "state_format": "fp32"}, {"params": params[1:]}]
        return ravine.AdamW(groups, state_format="8bit")

    first = build(weights())
    resumed = build(copies(train(first, 3)))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    embedding, other, *_ = train(resumed, range(3, 6))
    assert_equal([embedding], train(ravine.AdamW(weights()), 6)[:1])
    assert resumed.state[other]["exp_avg"].codes.dtype == torch.int8


def test_load_hooks_see_the_state():
    first, second, seen = ravine.Lion(weights()), ravine.Lion(weights()), []
    train(first, 1)
    second.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    second.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    second.load_state_dict(first.state_dict())
    assert seen == [len(SHAPES)] * 2


def saved_by(build, shapes=SHAPES):
    optimizer = build(weights(shapes))
    train(optimizer, 2)
    return optimizer.state_dict()


def from_the_future():
    saved = saved_by(ravine.AdamW)
    saved["param_groups"][0]["ravine_format"] = 4
    return saved


def lacking_a_moment():
    saved = saved_by(ravine.AdamW)
    del saved["state"][4]["exp_avg_sq"]
    return saved


@pytest.mark.parametrize("state_format", ["fp32", "8bit"])
@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: saved_by(ravine.Prodigy), "Prodigy.*AdamW"),
        (lambda: saved_by(lambda params: torch.optim.SGD(params, momentum=0.9)), "AdamW"),
        (lambda: saved_by(ravine.AdamW, (*SHAPES[:3], (2, 19, 17), ())), r"\(2, 19, 17\).*\(2, 17, 19\)"),
        (lambda: saved_by(lambda p: ravine.AdamW(p, state_format="8bit"), ((96, 64), *SHAPES[1:])), "shape"),
        (lambda: saved_by(ravine.AdamW, SHAPES[:2]), r"hold \[2\] parameters"),
        (from_the_future, "format 4.*Upgrade"),
        (lacking_a_moment, "exp_avg_sq"),
        (lambda: torch.nn.Linear(2, 2).state_dict(), "param_groups"),
    ],
)
def test_a_refused_checkpoint_leaves_the_optimizer_usable(checkpoint, message, state_format):
    optimizer, twin = (RULES["AdamW"].build(weights(), state_format=state_format) for _ in range(2))
    train(optimizer, 2)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint())
    assert_equal(train(optimizer, range(2, 4)), train(twin, 4))


def test_torchs_adamw_checkpoint_continues_as_in_torch():
    theirs = torch.optim.AdamW(weights(), lr=3e-3, betas=(0.8, 0.95), weight_decay=0.1)
    start = copies(train(theirs, 3))
    ours = ravine.AdamW(copies(start))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_follows(train(ours, range(3, 6)), train(theirs, range(3, 6)), start, 1e-5)
