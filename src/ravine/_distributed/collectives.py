"""What a step sends between ranks: sums, and Muon's matrices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ravine._compiler.expr import Space
from ravine._distributed.sharding import Sharding, Split


def all_reduce(sums: Iterable[tuple[Tensor, Space, Split]]) -> None:
    """Completes flat buffers of sums over the given axes, with one collective for each process group.

    Replicas are left alone, and so are cuts along axes that a sum keeps.
    """
    pending: dict[tuple[Any, str], list[Tensor]] = defaultdict(list)
    for buffer, summed, split in sums:
        for group, axis in zip(split.groups, split.axes, strict=True):
            if axis & summed:
                pending[group, split.device_type].append(buffer)
    for (group, device), buffers in pending.items():
        # In fp64 the order of addition, which may differ between two replicas' groups, leaves no trace.
        joined = torch.cat([buffer.to(device, torch.float64) for buffer in buffers])
        if joined.numel():
            dist.all_reduce(joined, group=group)
        for buffer, reduced in zip(buffers, joined.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(reduced)


# Replaces each of some whole tensors, which it gets by their number, with its result.
Work = Callable[[list[tuple[int, Tensor]]], None]


class Share(NamedTuple):
    number: int
    sharding: Sharding | None
    part: Tensor


def _exchange(sent: list[list[Tensor]], received: list[list[Tensor]], group: Any, like: Tensor) -> None:
    """Each list has the tensors for, or from, each rank of the group."""

    def buffer_for(tensors: list[list[Tensor]]) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        flat = [tensor for theirs in tensors for tensor in theirs]
        sizes = [sum(tensor.numel() for tensor in theirs) for theirs in tensors]
        buffer = like.new_empty(sum(sizes))
        slots = buffer.split([tensor.numel() for tensor in flat]) if flat else ()
        return buffer, sizes, [(slot.view(t.shape), t) for slot, t in zip(slots, flat, strict=True)]

    outgoing, outgoing_sizes, to_pack = buffer_for(sent)
    incoming, incoming_sizes, to_unpack = buffer_for(received)
    for slot, tensor in to_pack:
        slot.copy_(tensor)
    dist.all_to_all_single(incoming, outgoing, incoming_sizes, outgoing_sizes, group=group)
    for slot, tensor in to_unpack:
        tensor.copy_(slot)


def transform(jobs: Sequence[Share], split: Split | None, work: Work) -> None:
    """Deals the tensors out, so that each is put together and worked on by one rank, and sends the
    results back. The mesh's last cut is undone first."""
    if not (split and split.groups and jobs):
        return work([(job.number, job.part) for job in jobs])
    group, depth = split.groups[-1], len(split.groups) - 1
    ranks, like = dist.get_world_size(group), jobs[0].part.new_empty(0, device=split.device_type)
    parts: list[list[Tensor]] = [[] for _ in range(ranks)]  # of this rank, by who works on them
    places: list[list[Tensor]] = [[] for _ in range(ranks)]  # in this rank's own jobs, by who holds them
    kept_jobs = []
    for index, job in enumerate(jobs):
        assert job.sharding
        cut, shape = job.sharding.cuts[depth], job.sharding.shapes[depth]
        held = [range(shape[cut.dim])]
        if runs := cut.share(held, cut.rank):
            parts[index % ranks] += job.part.split(list(map(len, runs)), cut.dim)
        if index % ranks == cut.rank:
            kept_jobs.append(job._replace(part=(wider := like.new_empty(shape))))
            for rank in range(ranks):
                places[rank] += [wider.narrow(cut.dim, run.start, len(run)) for run in cut.share(held, rank)]
    _exchange(parts, places, group, like)
    transform(kept_jobs, split._replace(groups=split.groups[:-1]), work)
    _exchange(places, parts, group, like)


def transform_replicated(jobs: Sequence[Share], group: Any, work: Work) -> None:
    """Each rank has every tensor, works on its share of them, and sends the results to all others."""
    ranks, this_rank = dist.get_world_size(group), dist.get_rank(group)
    work([(job.number, job.part) for job in jobs[this_rank::ranks]])
    shares = [[job.part for job in jobs[rank::ranks]] for rank in range(ranks)]
    sent = [[] if rank == this_rank else shares[this_rank] for rank in range(ranks)]
    _exchange(sent, [*shares[:this_rank], [], *shares[this_rank + 1 :]], group, jobs[0].part)


def transform_everywhere(jobs: Sequence[Share], split: Split, work: Work) -> None:
    """Each rank puts every tensor together, since each keeps all the state that the work needs."""
    wholes = []
    for _, sharding, part in jobs:
        assert sharding
        shard: Any = sharding.wrap(part.to(split.device_type), sharding.shapes[0], range(part.ndim))
        wholes.append(shard.full_tensor().to(part.device).contiguous())
    work([(job.number, whole) for job, whole in zip(jobs, wholes, strict=True)])
    for (_, sharding, part), whole in zip(jobs, wholes, strict=True):
        assert sharding
        part.copy_(sharding.local_part(whole, range(part.ndim)))
