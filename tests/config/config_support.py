"""A small model, and a comparison of two optimizers by the weights that they produce."""

import copy
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

SAMPLES = Path(__file__).parent / "samples"


def small_model(dtype=torch.float64):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(64, 64), "hidden": nn.Linear(64, 64), "norm": nn.LayerNorm(64)}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(64, 8))).to(dtype)


def train(model, optimizer, steps=4):
    if hasattr(optimizer, "train"):
        optimizer.train()
    tokens = torch.arange(64)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens % 8).backward()
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def assert_trains_alike(build, build_reference, dtype=torch.float64, tolerance=1e-6):
    """Both take a model. The tolerance is a share of the distance moved."""
    model = small_model(dtype)
    twin = copy.deepcopy(model)
    start = torch.cat([param.detach().flatten() for param in model.parameters()])
    weights, expected = train(model, build(model)), train(twin, build_reference(twin))
    assert (weights - expected).norm() < tolerance * (expected - start).norm()


def names_by_group(model, optimizer):
    names = {param: name for name, param in model.named_parameters()}
    return [[names[param] for param in group["params"]] for group in optimizer.param_groups]
