"""accelerate, whose wrapper saves and reloads the optimizer's state as soon as it gets it."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn

import ravine


@pytest.fixture(autouse=True)
def fresh_accelerator_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()  # An earlier Trainer's last batch would make every step sync.
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def prepare(name, dtype, accelerator=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1)).to(dtype)
    optimizer = ravine.create(name, model, lr=1e-2, weight_decay=0.1)
    parts = model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator.prepare(*parts) if accelerator else parts


def loss_of(model, index):
    batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(index)).to(model[0].weight.dtype)
    return (model(batch) - batch[:, :1]).square().mean()


def train(accelerator, parts, batches):
    model, optimizer, scheduler = parts
    optimizer.train()
    for index in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, index))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("adamw8bit", torch.bfloat16), ("lamb", torch.float32), ("schedule_free_adamw", torch.float32)],
)
def test_equals_a_plain_loop_through_save_and_resume(name, dtype, tmp_path):
    model, optimizer, scheduler = prepare(name, dtype)
    getattr(optimizer, "train", lambda: None)()
    for step in range(4):
        for index in (2 * step, 2 * step + 1):
            (loss_of(model, index) / 2).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    first = Accelerator(cpu=True, gradient_accumulation_steps=2)
    train(first, prepare(name, dtype, first), range(4))
    first.save_state(tmp_path)
    second = Accelerator(cpu=True, gradient_accumulation_steps=2)
    parts = prepare(name, dtype, second)
    second.load_state(tmp_path)
    assert torch.equal(train(second, parts, range(4, 8)), nn.utils.parameters_to_vector(model.parameters()))
