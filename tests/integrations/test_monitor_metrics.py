"""The methods for Composer's OptimizerMonitor. test_composer.py runs them under Composer itself."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ravine


def stepped(name, place=lambda tensor: tensor, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    weight = place(torch.randn(65, 64, generator=generator).to(dtype)).requires_grad_()
    optimizer = ravine.create(name, [{"params": [], "lr": 0.5}, {"params": [weight]}], weight_decay=1e-3)
    for _ in range(3):
        weight.grad = place(torch.randn(65, 64, generator=generator).to(dtype))
        optimizer.step()
    return weight, optimizer


@pytest.mark.parametrize(
    "name", ["lion8bit", "lamb", "adafactor", "prodigy", "muon", "adalr_lion", "clip_lion"]
)
def test_reports_the_next_update_and_changes_nothing(name):
    weight, optimizer = stepped(name)
    before, saved = weight.detach().clone(), copy.deepcopy(optimizer.state_dict())
    metrics = optimizer.report_per_parameter_metrics(weight, "w", {})
    assert torch.equal(weight, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == saved["param_groups"]

    optimizer.step()
    assert all(value.shape == () for value in metrics.values())
    assert metrics["l2_norm/update/w"] == (weight - before).norm() > 0
    assert (metrics["l2_norm/param/w"], metrics["l2_norm/grad/w"]) == (before.norm(), weight.grad.norm())
    assert ("l2_norm/moment/w" in metrics) == (name != "adafactor")


def reduced_metrics(weight, optimizer):
    metrics = optimizer.report_per_parameter_metrics(weight, "w", {})
    return optimizer.dist_reduce_metrics(optimizer.pre_reduce_metrics(metrics))


def check_rank(rank, store, expected):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    as_dtensor = stepped("adalr_lion", lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]))
    as_fsdp1_slice = stepped("adalr_lion", lambda tensor: tensor.flatten().chunk(2)[rank].clone())
    for each in (as_dtensor, as_fsdp1_slice):
        torch.testing.assert_close(reduced_metrics(*each), expected)
    only_on_one_rank = {"l2_norm/grad/x": torch.tensor(9.0)} if rank else {}
    assert as_fsdp1_slice[1].dist_reduce_metrics(only_on_one_rank) == {"l2_norm/grad/x": 3}
    dist.destroy_process_group()


@pytest.mark.exhaustive
def test_sharded_metrics_equal_the_unsharded(tmp_path):
    expected = reduced_metrics(*stepped("adalr_lion"))
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store", expected), nprocs=2)
