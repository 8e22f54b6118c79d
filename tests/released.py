"""Checkpoints as a release saved them, with the weights that followed. They are never written again.

A new format version adds a folder. New rules add one named like `format-N-rules`, with just their cases:

    PYTHONPATH=tests torchrun --standalone --nproc-per-node 2 -m released tests/released_checkpoints/format-N
"""

import contextlib
import math
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from documented_codes import decoded
from table import RULES, assert_follows, flat
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import Shard, distribute_tensor

FOLDERS = sorted(Path(__file__).with_name("released_checkpoints").glob("format-*"))
# For each state format: the weights' dtype, their rounding, and a matrix just large enough for the format.
SETUPS = {
    "auto": (torch.bfloat16, "stochastic", (5, 8)),
    "fp32": (torch.float16, "nearest", (5, 8)),
    "bf16": (torch.float32, "stochastic", (5, 8)),
    "8bit": (torch.float32, "stochastic", (64, 64)),
    "4bit": (torch.bfloat16, "compensated", (86, 48)),
}
_MORE_STATE = {
    "Adafactor": {"beta1": 0.5},
    "SGD": {"momentum": 0.5},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5},
    "SOAP": {"max_precond_dim": 64},
    "GaLore": {"rank": 48},
    "APOLLO": {"rank": 48},
}
SAVED_STEPS, LATER_STEPS = range(6), range(6, 9)
_TOLERANCES = {"auto": 0.02, "fp32": 1e-4, "bf16": 0.02, "8bit": 0.1, "4bit": 0.3}


def pattern(shape, seed):
    """Integer arithmetic, since a later torch may change its generator."""
    index = torch.arange(math.prod(shape)) + 7 * seed
    return ((index * index * 37 + index * 101 * seed) % 251 - 125).view(shape) / 1024


def placed(tensor, mesh):
    return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) if mesh else tensor


def new_model(case, mesh=None):
    dtype, _, shape = SETUPS[case.split("-")[1]]
    return nn.ParameterList([placed(pattern(each, 1).to(dtype), mesh) for each in (shape, (3,))])


def new_optimizer(case, model):
    """With the default options, which the checkpoint replaces, except those that add state."""
    name, state_format = case.split("-")
    return RULES[name].cls(
        model.parameters(),
        state_format=state_format,
        weight_rounding=SETUPS[state_format][1],
        **_MORE_STATE.get(name, {}),
    )


def train(model, optimizer, steps, mesh=None):
    for step in steps:
        for param in model:
            grad = pattern(param.shape, 2) + pattern(param.shape, 3 + step)
            param.grad = placed(grad.to(param.dtype), mesh)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def sampled(model):
    whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model]
    return flat(each.flatten()[:: 1 + each.numel() // 128] for each in whole).float()


def assert_continues(case, model, optimizer, expected, mesh=None):
    """From the first weights, with the saved state. How the later steps round is free."""
    start, (name, state_format) = sampled(model), case.split("-")
    train(model, optimizer, LATER_STEPS, mesh)
    error = sampled(model) - expected
    if (dtype := SETUPS[state_format][0]).itemsize == 2:  # Each step may have gone to the other neighbour.
        spacing = torch.finfo(dtype).eps * start.abs().maximum(expected.abs())
        error = (error.abs() - len(LATER_STEPS) * spacing).clamp(min=0)
    tolerance = max(_TOLERANCES[state_format], 0.05 * RULES[name].uses_torch_code)
    assert_follows([expected + error], [expected], [start], tolerance, flips=0.08)


def assert_distributed_continues(folder, unpacked, mesh=None):
    plain, expected = (torch.load(folder / name, weights_only=True) for name in ("plain.pt", "weights.pt"))
    models = {case: new_model(case, mesh) for case in expected}
    optimizers = {case: new_optimizer(case, model) for case, model in models.items()}
    state = {case: get_optimizer_state_dict(models[case], optimizers[case]) for case in expected}
    dcp.load(state, checkpoint_id=unpacked)
    for case, model in models.items():
        set_optimizer_state_dict(model, optimizers[case], state[case])
        # The same run on one process, where sums differed in their last bits.
        for name, value in decoded(plain[case]["state"][0]).items():
            loaded = optimizers[case].state[model[0]][name]
            loaded = loaded.clone().full_tensor() if hasattr(loaded, "full_tensor") else loaded
            assert (loaded - value).norm() <= 0.02 * value.norm(), (case, name)
        assert_continues(case, model, optimizers[case], expected[case], mesh)


def _saved_run(case, mesh=None):
    (name, state_format), model = case.split("-"), new_model(case, mesh)
    formats = {"state_format": state_format, "weight_rounding": SETUPS[state_format][1]}
    return model, train(model, RULES[name].build(model.parameters(), **formats), SAVED_STEPS, mesh)


def _write(folder):
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    version = "-".join(folder.name.split("-")[:2])
    known = {
        case for each in FOLDERS if each.name.startswith(version) for case in torch.load(each / "weights.pt")
    }
    cases = [
        case for name in RULES for state_format in SETUPS if (case := f"{name}-{state_format}") not in known
    ]
    sharded = {case: get_optimizer_state_dict(*_saved_run(case, mesh)) for case in cases}
    scratch = [tempfile.mkdtemp()]
    dist.broadcast_object_list(scratch)
    with contextlib.chdir(scratch[0]):  # The metadata records the path.
        dcp.save(sharded, checkpoint_id=".")
    if dist.get_rank() == 0:
        folder.mkdir(parents=True)
        shutil.make_archive(folder / "distributed", "xztar", scratch[0])
        plain, expected = {case: _saved_run(case)[1].state_dict() for case in cases}, {}
        torch.save(plain, folder / "plain.pt")
        for case in cases:
            optimizer = new_optimizer(case, model := new_model(case))
            optimizer.load_state_dict(plain[case])
            train(model, optimizer, LATER_STEPS)
            expected[case] = sampled(model)
        torch.save(expected, folder / "weights.pt")
        shutil.rmtree(scratch[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    _write(Path(sys.argv[1]).resolve())
