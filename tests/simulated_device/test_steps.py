"""Every rule and format on a device that is not the CPU."""

import pytest
import torch
from marks import each_rule, each_storage
from simulation import LIKE_CUDA, LIKE_MPS, events
from table import (
    RULES,
    STORAGES,
    assert_equal,
    assert_follows,
    on,
    params_of,
    through_a_file,
    train,
    weights,
)

import ravine
from ravine._backends.eager import backend as eager
from ravine._backends.eager.chunks import Limits


def events_of_a_step(optimizer):
    train(optimizer, 1)
    optimizer.step()
    events.clear()
    optimizer.step()
    return events.copy()


@pytest.mark.sampled
@each_rule
@each_storage
def test_results_are_the_cpus_and_the_host_never_waits(rule, dtype, storage):
    optimizer = rule.build(on(LIKE_MPS, dtype=dtype), **storage)
    events.clear()
    actual = train(optimizer, 3)
    assert events["waits"] == 0
    expected = train(rule.build(weights(dtype=dtype), backend="eager", **storage), 3)
    if rule.uses_torch_code:  # A GPU multiplies its matrices in bf16.
        assert_follows(actual, expected, weights(dtype=dtype), 0.2)
    elif rule.takes_sums or rule.cls is ravine.ScheduleFreeAdamW:
        assert_follows(actual, expected, weights(dtype=dtype), 1e-4, flips=5e-3)
    else:
        assert_equal(actual, expected)


@pytest.mark.sampled
@each_rule
@pytest.mark.parametrize("device", [LIKE_MPS, LIKE_CUDA], ids=["fp32", "fp64"])
def test_an_lr_on_the_device_is_followed_without_being_read(rule, device):
    lr = torch.tensor(rule.options["lr"]).to(device)
    shapes = [(64, 96), (37,)]  # The lr reaches every other shape as it does one of these.
    optimizer = rule.build(on(device, shapes), lr=lr, max_grad_norm=1.0)
    reference = rule.build(on(device, shapes), max_grad_norm=1.0)
    events.clear()
    for step in range(3):
        reference.param_groups[0]["lr"] = rule.options["lr"] / (1 + step)
        lr.fill_(reference.param_groups[0]["lr"])
        train(optimizer, [step])
        train(reference, [step])
    assert events["waits"] == 0
    assert optimizer.param_groups[0]["lr"] is lr
    assert_follows(params_of(optimizer), params_of(reference), weights(shapes), 1e-2, flips=5e-3)


@pytest.mark.parametrize(
    ("name", "storage"), [("AdamW", "fp32"), ("AdamW", "bf16-8bit"), ("Lamb", "fp32"), ("Prodigy", "fp16")]
)
def test_further_small_tensors_add_no_operations(name, storage):
    dtype, formats = STORAGES[storage]
    shapes = [(64, 64), (64, 96), (8, 16), (768,), (37,)]
    few, many = (
        events_of_a_step(RULES[name].build(on(LIKE_MPS, shapes * copies, dtype), **formats))["launches"]
        for copies in (2, 6)
    )
    assert 0 < few == many


@each_rule
def test_temporaries_are_no_larger_than_a_chunk(rule, monkeypatch):
    monkeypatch.setattr(eager, "_DEVICE_LIMITS", Limits(chunk=1 << 13, packed=1 << 11))
    shapes = [(128, 128), *[(32, 32)] * 9]  # Each half is more than a chunk.
    largest = events_of_a_step(rule.build(on(LIKE_MPS, shapes), state_format="8bit"))["largest"]
    # The matrix rules need their whole matrices.
    assert largest == (128 * 128 if rule.uses_torch_code else 1 << 13)


def test_an_operation_that_the_device_lacks_fails_before_any_write(monkeypatch):
    def lacking(*args, **kwargs):
        raise NotImplementedError("This device cannot subtract.")

    eager._try_out.cache_clear()
    for name in ("sub", "sub_scaled"):  # Only LAMB's last stage does.
        monkeypatch.setitem(eager.OPERATIONS, name, lacking)
    optimizer = ravine.Lamb(on(LIKE_MPS))
    with pytest.raises(NotImplementedError):
        train(optimizer, 1)
    assert not optimizer.state
    assert_equal(params_of(optimizer), weights())


def test_shared_memory_is_told_from_handles_that_lie_close():
    buffer = torch.zeros(1000).to(LIKE_MPS)
    train(ravine.Lion([torch.nn.Parameter(buffer[:500]), torch.nn.Parameter(buffer[500:])]), 1)
    with pytest.raises(ValueError, match="share memory"):
        train(ravine.Lion([torch.nn.Parameter(buffer[:600]), torch.nn.Parameter(buffer[400:])]), 1)


@each_rule
def test_a_run_moves_between_the_device_and_the_cpu_through_its_checkpoint(rule):
    options = {"state_format": "8bit", "backend": "eager"}
    first, second, third = (rule.build(on(device), **options) for device in ("cpu", LIKE_MPS, "cpu"))
    train(first, 2)
    for step, (source, target) in enumerate([(first, second), (second, third)], 2):
        with torch.no_grad():
            for old, new in zip(params_of(source), params_of(target), strict=True):
                new.copy_(old)
        saved = source.state_dict()
        assert not any(torch.is_tensor(value) for value in saved["param_groups"][0].values())
        target.load_state_dict(through_a_file(saved) if source is first else saved)
        train(target, [step])
    tolerance = 0.1 if rule.uses_torch_code else 1e-2
    assert_follows(params_of(third), train(first, [2, 3]), weights(), tolerance, flips=5e-3)


def test_quantized_state_is_offloaded_as_codes_and_edited_by_name():
    optimizer, plain = (ravine.AdamW(on(LIKE_MPS, [(64, 64)]), state_format="4bit") for _ in range(2))
    state, other = (each.state[train(each, 2)[0]] for each in (optimizer, plain))
    for device in ("cpu", LIKE_MPS):
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = state[key].to(device)
            assert state[key].codes.is_cpu == (device == "cpu")
        assert sum(value.nbytes for value in state.values() if torch.is_tensor(value)) == 4096 * 1.125
    assert_equal(train(optimizer, [2]), train(plain, [2]))
    state["exp_avg"].zero_()
    assert other["exp_avg"].any()
    assert not state["exp_avg"].any()


def test_parameters_on_several_devices_share_one_norm_and_one_d():
    devices = ["cpu", LIKE_MPS, LIKE_CUDA, "cpu", LIKE_MPS]
    spread = [torch.nn.Parameter(w.detach().to(d)) for w, d in zip(weights(), devices, strict=True)]
    optimizer, reference = (RULES["Prodigy"].build(each, max_grad_norm=0.5) for each in (spread, weights()))
    assert_follows(train(optimizer, 5), train(reference, 5), weights(), 1e-4)


def test_a_stuck_step_size_is_reported_without_waiting():
    optimizer = ravine.Prodigy(on(LIKE_CUDA, [(3,)]), d_coef=1e-9)
    train(optimizer, 1)
    optimizer.param_groups[0]["k"] = 197
    events.clear()
    with pytest.warns(UserWarning, match="still 1e-06"):
        train(optimizer, 5)
    assert events["waits"] == 0


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Prodigy", "Adafactor", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("storage", ["fp32", "bf16-4bit"])
def test_offloaded_state_stays_on_the_host_and_gives_the_same_weights(name, storage, monkeypatch):
    monkeypatch.setattr("ravine._runtime.plan._TRANSFORMED_ELSEWHERE", 5000)
    dtype, formats = STORAGES[storage]
    offloaded, plain = (
        RULES[name].build(on(LIKE_CUDA, dtype=dtype), offload=each, max_grad_norm=1.0, **formats)
        for each in (True, False)
    )
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (offloaded, plain)]
    for step in range(4):
        for schedule in schedules:
            train(schedule.optimizer, [step])
            schedule.step()
        if step == 1:  # Each takes the other's checkpoint, and keeps its own place for the state.
            saved = [each.state_dict() for each in (offloaded, plain)]
            offloaded.load_state_dict(saved[1])
            plain.load_state_dict(saved[0])
    assert_follows(params_of(offloaded), params_of(plain), weights(dtype=dtype), 1e-5, flips=1e-3)
    first = params_of(offloaded)[0]
    sizes = [
        each.numel() for each in offloaded.state[first].values() if torch.is_tensor(each) and not each.is_cpu
    ]
    assert sum(sizes) <= sum(first.shape)  # Adafactor's rows and columns


def test_a_paged_name_offloads():
    optimizer = ravine.create("paged_adamw_8bit", on(LIKE_CUDA), dialect="transformers")
    assert optimizer.state[train(optimizer, 1)[0]]["exp_avg"].codes.is_cpu
