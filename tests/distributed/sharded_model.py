"""One small model with every awkward shape, the ways to shard it, and its run on a single process."""

import functools

import torch
import torch.distributed as dist
from table import RULES, STORAGES, assert_equal, assert_follows, gradient, params_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS = 20
# (how, ranks). Four ranks form a 2x2 mesh.
SHARDINGS = [("fsdp", 1), ("fsdp", 2), ("fsdp", 3), ("offload", 2), ("tp", 2), ("hsdp", 4), ("fsdp+tp", 4)]
LOW_PRECISION = [name for name in STORAGES if name != "fp32"]


def low_precision_storage(rule, turn):
    """In five turns, each rule meets every low-precision storage."""
    return LOW_PRECISION[(list(RULES).index(rule) + turn) % len(LOW_PRECISION)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(96, 128)
        self.down = nn.Linear(128, 35)  # uneven shards
        self.one_row = nn.Parameter(torch.empty(1, 4096))  # empty shards
        self.kernels = nn.Parameter(torch.empty(5, 32, 2, 16))
        self.no_blocks = nn.Parameter(torch.empty(15, 130))  # too small to be quantized
        self.plain = nn.Parameter(torch.empty(7, 6))
        self.scalar = nn.Parameter(torch.empty(()))
        for index, param in enumerate(self.parameters()):
            param.data = gradient(param.shape, 77, index)

    def forward(self, x):
        others = sum(
            param.square().mean()
            for param in (self.one_row, self.kernels, self.no_blocks, self.plain, self.scalar)
        )
        return self.down(self.up(x).tanh()).square().mean() + others


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def sharded(model, how):
    world = mesh(2, 2) if dist.get_world_size() == 4 else mesh(dist.get_world_size())
    if "tp" in how:
        parallelize_module(model, world["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if how != "tp":
        fully_shard(
            model,
            mesh=world["outer"] if how == "fsdp+tp" else world,
            ignored_params={model.plain, model.scalar},
            **({"offload_policy": CPUOffloadPolicy(pin_memory=False)} if how == "offload" else {}),
        )
    return model


def build(rule, storage="fp32", how=None, **options):
    dtype, formats = STORAGES[storage]
    model = Model().to(dtype)
    model = sharded(model, how) if how else model
    return model, RULES[rule].build(model.parameters(), **formats | options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(params):
    return [whole(param.detach()) for param in params]


def distributed_like(param, tensor):
    if not isinstance(param, DTensor):
        return tensor
    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


@functools.cache
def lopsided_gradient(shape, step, index):
    """A hundred times larger in the last row than in the first, so that no shard is like the whole."""
    rows = torch.logspace(-1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1)) if shape else 1
    return rows * gradient(shape, step, index)


_gradients = {}  # Distributing takes longer than the step.


def give_gradients(params, step):
    for index, param in enumerate(params):
        spread = (param.device_mesh, param.placements) if isinstance(param, DTensor) else None
        if (key := (param.shape, param.dtype, spread, step, index)) not in _gradients:
            tensor = lopsided_gradient(param.shape, step, index).to(param.dtype)
            _gradients[key] = distributed_like(param, tensor)
        param.grad = _gradients[key]


def train(optimizer, steps=range(STEPS)):
    params = params_of(optimizer)
    for step in steps:
        give_gradients(params, step)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


@functools.cache
def unsharded(rule, storage="fp32", **options):
    return train(build(rule, storage, **options)[1])


def whole_state(optimizer):
    states = optimizer.state_dict()["state"]
    return [
        {key: whole(value) for key, value in states.get(number, {}).items()}
        for number in range(len(params_of(optimizer)))
    ]


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_weights(actual, expected, start, rule, storage, takes_sums=False):
    if not (takes_sums or RULES[rule].takes_sums):
        assert_equal(actual, expected)
    else:  # A sum's last bit can tip a sign, or a quantized value's rounding.
        flips = 1e-3 if RULES[rule].signs else 0
        assert_follows(actual, expected, start, 1e-5 if storage == "fp32" else 1e-2, flips)


def assert_as_unsharded(optimizer, rule, storage="fp32", takes_sums=False, **options):
    reference = unsharded(rule, storage, **options)
    start = list(Model().to(STORAGES[storage][0]).parameters())
    weights = gathered(params_of(optimizer))
    assert_same_weights(weights, params_of(reference), start, rule, storage, takes_sums)
    return weights


def assert_same_on_all_ranks(tensors):
    own = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    first = own.clone()
    dist.broadcast(first, 0)
    assert_equal([own], [first])
