import gc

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
