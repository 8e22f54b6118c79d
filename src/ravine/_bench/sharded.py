"""What sharding adds to a step, on CPU processes over gloo."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import start_processes

from ravine._bench.cases import CASES
from ravine._bench.shapes import workload
from ravine._bench.timing import FEWEST_ROUNDS, in_lockstep

SHARDED_CASES = ("adamw", "lamb", "prodigy", "adafactor", "adamw-8bit", "adamw-lora", "lamb-lora")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ShardedRow:
    """Times are in seconds, on the first rank."""

    case: str
    seconds: float
    local: float  # the same local tensors, as plain parameters
    collectives: float  # all-reduces of the same sizes, alone
    all_reduces: int


_Results = SimpleQueue[list[ShardedRow]]


def _reduced_buffers(step: Callable[[], object]) -> list[torch.Tensor]:
    step()  # The first also has the ranks agree on the plan.
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        step()
    return [torch.zeros_like(call.args[0]) for call in all_reduce.call_args_list]


def _row(name: str, model: str, seconds: float, mesh: Any) -> ShardedRow:
    from torch.distributed.tensor import Shard, distribute_tensor

    shard = partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)], src_data_rank=None)
    case, sharded, plain = CASES[name], [], []
    for whole in workload(case.shapes or model, case.dtype, _CPU).params:
        assert whole.grad is not None
        weight, grad = shard(whole.detach()), shard(whole.grad)
        sharded.append(torch.nn.Parameter(weight))
        plain.append(torch.nn.Parameter(weight.to_local()))
        sharded[-1].grad, plain[-1].grad = grad, grad.to_local()
    step = case.build(sharded).step
    buffers = _reduced_buffers(step)
    work = (step, case.build(plain).step, lambda: [dist.all_reduce(buffer) for buffer in buffers])
    rounds = [round(seconds / in_lockstep(work, 1, dist.barrier)[0])]
    dist.broadcast_object_list(rounds)
    taken, local, collectives = in_lockstep(work, max(rounds[0], FEWEST_ROUNDS), dist.barrier)
    return ShardedRow(name, taken, local, collectives, len(buffers))


def _rank(
    rank: int, ranks: int, store: str, names: Sequence[str], model: str, seconds: float, results: _Results
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    rows = [_row(name, model, seconds, mesh) for name in names]
    if rank == 0:
        results.put(rows)
    dist.destroy_process_group()


def sharded_rows(names: Sequence[str], model: str, ranks: int, seconds: float) -> list[ShardedRow]:
    if unfit := [name for name in names if name not in SHARDED_CASES]:
        raise ValueError(f"{unfit[0]!r} has no sharded row. Choose from: {', '.join(SHARDED_CASES)}.")
    results: _Results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (ranks, Path(folder, "store").as_uri(), names, model, seconds, results), ranks)
    return results.get()
