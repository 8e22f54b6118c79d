"""A small noisy regression, which trains in a moment."""

import torch
from torch import nn

import ravine

INPUTS = 24
_TEACHER = torch.randn(INPUTS, 4, generator=torch.Generator().manual_seed(1)) / INPUTS**0.5


def network(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(INPUTS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    return nn.Sequential(*layers).to(dtype)


def batch(step, size=32):
    generator = torch.Generator().manual_seed(100 + step)
    inputs = torch.randn(size, INPUTS, generator=generator)
    return inputs, inputs @ _TEACHER + 0.3 * torch.randn(size, 4, generator=generator)


def loss_on(model, step, size=32):
    inputs, targets = batch(step, size)
    return nn.functional.mse_loss(model(inputs.to(next(model.parameters()).dtype)).float(), targets)


def train(model, optimizer, steps, doctor=None, factors=None, schedule=None):
    """`factors` multiplies the gradient at some steps. Returns the loss on new data."""
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss = loss_on(model, step)
        (loss * (factors or {}).get(step, 1)).backward()
        optimizer.step()
        if doctor:
            doctor.record(loss)
        if schedule:
            schedule.step()
    return loss_on(model, -1, 512).item()


def examine(rule, steps=150, dtype=torch.float32, factors=None, **options):
    """The report on a new run, and its final loss."""
    model = network(dtype)
    optimizer = rule(model.parameters(), **options)
    doctor = ravine.Doctor(optimizer, model)
    loss = train(model, optimizer, steps, doctor, factors)
    return doctor.report(), loss


def kinds(report):
    return [finding.kind for finding in report.findings]
