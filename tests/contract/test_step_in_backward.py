import contextlib
import gc
import warnings
from functools import partial

import pytest
import torch
from table import RULES, assert_equal, flat, through_a_file
from torch import nn

import ravine

ESTIMATE_D = {"Prodigy"}


def tied_model(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(80, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 80))
    model[3].weight = model[0].weight
    return model.to(dtype)


def loss_of(model, seed):
    tokens = torch.randint(80, (16,), generator=torch.Generator().manual_seed(seed))
    return nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 80)


def loop(model, optimizer, steps, accumulation=1, after_backward=lambda: None):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for step in range(steps):
        for part in range(accumulation):
            loss_of(model, 10 * step + part).backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return list(model.parameters())


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(RULES.keys() - ESTIMATE_D))
@pytest.mark.parametrize(
    ("dtype", "state_format", "accumulation"), [(torch.float32, "auto", 1), (torch.bfloat16, "4bit", 3)]
)
def test_weights_equal_the_plain_loops_and_no_gradient_is_left(name, dtype, state_format, accumulation):
    model, twin = tied_model(dtype), tied_model(dtype)
    optimizer, plain = (
        RULES[name].build(own.parameters(), state_format=state_format) for own in (model, twin)
    )
    optimizer.step_in_backward(accumulation)

    def none_left():
        assert all(param.grad is None for param in model.parameters())

    assert_equal(loop(model, optimizer, 4, accumulation, none_left), loop(twin, plain, 4, accumulation))


def test_prodigy_finds_the_plain_loops_step_size():
    model, twin = tied_model(), tied_model()
    optimizer, plain = ravine.Prodigy(model.parameters()), ravine.Prodigy(twin.parameters())
    optimizer.step_in_backward()
    loop(model, optimizer, 30)
    loop(twin, plain, 30)
    assert 1e-4 < optimizer.param_groups[0]["d"] == pytest.approx(plain.param_groups[0]["d"], rel=0.05)


def test_onetrainers_convention():
    model, twin = tied_model(), tied_model()
    optimizer = ravine.Lamb(model.parameters())
    for group in optimizer.param_groups:
        for i, param in enumerate(group["params"]):

            def hook(tensor, group=group, i=i):
                optimizer.step_parameter(tensor, group, i)
                tensor.grad = None

            param.register_post_accumulate_grad_hook(hook)
    assert_equal(loop(model, optimizer, 3), loop(twin, ravine.Lamb(twin.parameters()), 3))


def test_a_short_last_accumulation_is_applied_by_step():
    model, twin = tied_model(), tied_model()
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward(4)
    assert_equal(loop(model, optimizer, 2, 3), loop(twin, ravine.AdamW(twin.parameters()), 2, 3))


def test_it_stays_on_through_a_load_and_ends_with_the_optimizer():
    model = tied_model()
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward()
    loop(model, optimizer, 1)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    loss_of(model, 0).backward()
    assert model[1].weight.grad is None
    del optimizer
    gc.collect()
    before = flat(model.parameters())
    loss_of(model, 0).backward()
    assert model[1].weight.grad is not None
    assert torch.equal(flat(model.parameters()), before)


def test_global_clipping_is_refused():
    with pytest.raises(ValueError, match="max_grad_norm"):
        ravine.Lamb(tied_model().parameters(), variant="nvidia").step_in_backward()


def test_a_loss_scaler_is_refused():
    model, scaler = tied_model(), torch.amp.GradScaler("cpu")
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward()
    scaler.scale(loss_of(model, 0)).backward()
    with pytest.raises(RuntimeError, match="loss scaler"):
        scaler.step(optimizer)


def test_a_backward_pass_too_many_is_refused():
    model = tied_model()
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward()
    with pytest.raises(RuntimeError, match="accumulation_steps"):
        loop(model, optimizer, 1, accumulation=2)


def with_hooks_of_ones_own(optimizer):
    def hook(param):
        optimizer.step_parameter(param)
        param.grad = None

    for param in optimizer.param_groups[0]["params"]:
        param.register_post_accumulate_grad_hook(hook)


@pytest.mark.parametrize("name", ["Prodigy", "DAdaptAdam", "ScheduleFreeAdamW", "AdamW"])
def test_a_step_ends_by_itself_where_step_is_never_called(name):
    models = [tied_model(torch.bfloat16) for _ in range(3)]
    called, kohyas, zeroed = (RULES[name].build(model.parameters()) for model in models)
    called.step_in_backward()
    zeroed.step_in_backward()
    with_hooks_of_ones_own(kohyas)
    for step in range(6):
        for model in models:
            loss_of(model, step).backward()
        called.step()
        with pytest.warns(RuntimeWarning, match=r"zero_grad\(\) came before step"):
            zeroed.zero_grad()
    with warnings.catch_warnings(action="error"):
        for model, optimizer in zip(models[1:], (kohyas, zeroed), strict=True):
            assert_equal(model.parameters(), models[0].parameters())
            assert optimizer.state_dict()["param_groups"] == called.state_dict()["param_groups"]


@pytest.mark.parametrize("how", ["turned off", "another in backward", "another plain"])
def test_the_hooks_end_when_turned_off_or_when_another_optimizer_takes_over(how):
    model, twin = tied_model(), tied_model()
    first, plain = ravine.AdamW(model.parameters()), ravine.AdamW(twin.parameters())
    first.step_in_backward()
    assert_equal(loop(model, first, 2), loop(twin, plain, 2))
    if how == "turned off":
        first.step_in_backward(enabled=False)
    second = (torch.optim.SGD if how == "turned off" else ravine.SGD)(model.parameters(), lr=0.125)
    if how == "another in backward":
        second.step_in_backward()
    torch.testing.assert_close(
        loop(model, second, 2), loop(twin, torch.optim.SGD(twin.parameters(), lr=0.125), 2)
    )
    assert {state["step"] for state in first.state.values()} == {2}


def test_an_optimizer_of_torchs_that_finds_its_gradients_used_is_told():
    model = tied_model()
    first = ravine.AdamW(model.parameters())
    first.step_in_backward()
    with pytest.raises(RuntimeError, match=r"SGD finds no gradients.*enabled=False"):
        loop(model, torch.optim.SGD(model.parameters()), 1)


def gan(in_backward, critic_first, zero_grad=lambda optimizer, module: optimizer.zero_grad()):
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    turns = [(module, ravine.AdamW(module.parameters(), lr=0.01)) for module in (generator, critic)]
    for _, optimizer in turns:
        optimizer.step_in_backward(enabled=in_backward)
    for _ in range(5):
        for module, optimizer in turns[::-1] if critic_first else turns:
            zero_grad(optimizer, module)
            score = critic(generator(torch.randn(6, 4))).mean()
            (-score if module is generator else score - critic(torch.ones(8)).sum()).backward()
            assert not in_backward or all(param.grad is None for param in module.parameters())
            optimizer.step()
    return [*generator.parameters(), *critic.parameters()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("critic_first", [False, True])
def test_a_gan_trains_as_in_the_plain_loop_or_is_told(critic_first):
    assert_equal(gan(True, critic_first), gan(False, critic_first))
    with pytest.raises(RuntimeError, match="GAN"):
        gan(True, critic_first, lambda optimizer, module: module.zero_grad())


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_is_refused_and_measuring_is_not(clip):
    for limit in (torch.inf, 1.0):
        model = tied_model()
        optimizer = ravine.AdamW(model.parameters())
        optimizer.step_in_backward()
        measures = limit == torch.inf
        call = partial(nn.utils.clip_grad_norm_ if measures else clip, list(model.parameters()), limit)
        with contextlib.nullcontext() if measures else pytest.raises(RuntimeError, match="cannot be clipped"):
            loop(model, optimizer, 2, after_backward=call)
        optimizer.step_in_backward(enabled=False)
        assert {type(param) for param in model.parameters()} == {nn.Parameter}


def test_an_lr_that_is_set_after_the_backward_pass_is_pointed_out():
    model = tied_model()
    optimizer = ravine.AdamW(model.parameters())
    optimizer.step_in_backward()
    with pytest.warns(RuntimeWarning, match="lr changed between"):
        loop(model, optimizer, 1, after_backward=lambda: optimizer.param_groups[0].update(lr=0.5))
