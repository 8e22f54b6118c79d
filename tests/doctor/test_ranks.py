"""Two real processes over gloo: FSDP2, a replicated mesh and DDP give what one process gives."""

import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from patient import batch, kinds, network
from torch import nn

import ravine

STEPS = 44
LAYOUTS = ("fsdp2", "replicated", "ddp")


def examine(layout=None):
    """Each rank takes half of every batch. One layer shards unevenly, and one leaves a shard empty."""
    model = nn.Sequential(network(), nn.Linear(4, 601), nn.Linear(601, 64), nn.Linear(64, 1))
    runner, half = model, slice(None) if layout is None else slice(dist.get_rank(), None, 2)
    if layout == "ddp":
        runner = nn.parallel.DistributedDataParallel(model)
    elif layout is not None:
        from torch.distributed.fsdp import fully_shard

        shape = (1, 2) if layout == "fsdp2" else (2, 1)
        fully_shard(model, mesh=dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")))
    optimizer = ravine.Lamb(list(model.parameters())[2:], lr=1e-4, max_grad_norm=0.1, backend="eager")
    # DDP needs no collective of the Doctor's, so one rank may watch alone.
    doctor = None if layout == "ddp" and dist.get_rank() else ravine.Doctor(optimizer, model)
    for step in range(STEPS):
        inputs, targets = batch(step)
        model.zero_grad()
        loss = nn.functional.mse_loss(runner(inputs[half]), targets[half, :1])
        loss.backward()
        optimizer.step()
        if doctor:
            doctor.record(loss)
    return doctor


def observed(doctor):
    report = doctor.report()
    replays = [(each.layer, each.is_wrong) for each in doctor._recorder.history.replays.values()]
    names = ("losses", "gradient_norms", "update_ratio", "growth")
    curves = {name: torch.tensor(getattr(report._curves, name)) for name in names}
    return {"kinds": kinds(report), "text": str(report), "replays": replays, **curves}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone():
    return observed(examine())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_measurements_are_those_of_one_process(ranks, alone, layout):
    seen = ranks[0][layout]
    assert seen["kinds"] == alone["kinds"] == ["parameters_left_out", "lr_too_low"]
    assert seen["replays"] == alone["replays"] == [("0.2.weight", False), ("0.4.weight", False)]
    for name in ("gradient_norms", "update_ratio", "growth", *(() if layout == "ddp" else ("losses",))):
        np.testing.assert_allclose(seen[name], alone[name], rtol=2e-3, err_msg=name)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_every_rank_gets_the_same_report(ranks, layout):
    assert ranks[0][layout]["text"] == ranks[1][layout]["text"]


def test_flattened_parameters_are_refused():
    model = network()
    model[0].weight._fsdp_flattened = True  # FSDP1's mark; FSDP1 itself needs an accelerator
    with pytest.raises(ValueError, match="fully_shard"):
        ravine.Doctor(torch.optim.SGD(model.parameters()), model)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    doctors = {layout: examine(layout) for layout in LAYOUTS}
    dist.destroy_process_group()  # A report must need no other rank.
    torch.save(
        {layout: observed(doctor) for layout, doctor in doctors.items() if doctor}, f"{folder}/{rank}.pt"
    )
