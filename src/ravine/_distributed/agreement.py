"""Before each step, the ranks agree that none refuses it and that all have gradients for the same tensors."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ravine._backends.devices import Download, is_capturing, upload
from ravine._distributed.sharding import is_sharded

Groups = dict[Any, Any]  # process groups, and the device that each one's buffers must be on
_LONGEST_REASON = 512
_EXACT_IN_A_FLOAT = 1 << 24


def groups_of(params: Iterable[Any]) -> Groups:
    """The groups that link this rank to all others that hold a part or a replica of these parameters."""
    meshes = {id(param.device_mesh): param.device_mesh for param in params if is_sharded(param)}
    return {
        mesh.get_group(dim): mesh.device_type
        for mesh in meshes.values()
        for dim, size in enumerate(mesh.shape)
        if size > 1 and mesh.get_coordinate() is not None
    }


def _runs_on_cpus(group: Any) -> bool:
    return "cpu:" in dist.get_backend_config(group)


class Agreement:
    """Over a group that runs only on GPUs, reading the answer would make the host wait. After the first
    step it is read when it has arrived, and so the other ranks raise in a later step."""

    def __init__(self, groups: Groups) -> None:
        self._is_on_cpus = all(map(_runs_on_cpus, groups))
        self._groups = {
            group: torch.device("cpu" if self._is_on_cpus else to) for group, to in groups.items()
        }
        self._unread: deque[Download] | None = None

    def _largest(self, values: Sequence[int]) -> Tensor:
        tensor = torch.tensor(values, dtype=torch.float32, device="cpu")
        for group, device in self._groups.items():
            tensor = upload(tensor, device) if tensor.is_cpu and device.type != "cpu" else tensor
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor

    def _vote(self, error: Exception | None, facts: list[Any]) -> None:
        if any(is_capturing(device.type) for device in self._groups.values()):
            return
        digest = hash(tuple(facts)) % _EXACT_IN_A_FLOAT
        votes = self._largest([dist.get_rank() if error else -1, digest, -digest])
        if self._unread is not None:
            self._unread.append(Download(votes))
            while not error and self._unread and (arrived := self._unread[0].arrived()):
                self._unread.popleft()
                _check(arrived, "see its error. This rank has taken that step, so resume from a checkpoint.")
            return
        self._unread = None if self._is_on_cpus else deque()
        result, reason = votes.tolist(), b""
        if result[0] >= 0:
            text = str(error).encode()[:_LONGEST_REASON] if dist.get_rank() == result[0] else b""
            reason = bytes(self._largest(list(text.ljust(_LONGEST_REASON, b"\0"))).int().tolist()).rstrip(
                b"\0"
            )
        if not error:
            _check(result, reason.decode(errors="ignore"))

    @contextlib.contextmanager
    def together(self) -> Iterator[list[Any]]:
        """If the block raises on one rank, or leaves other whole numbers in the list, all ranks raise."""
        facts: list[Any] = []
        try:
            yield facts
        except Exception as error:
            if self._groups:
                self._vote(error, facts)
            raise
        if self._groups:
            self._vote(None, facts)


def _check(votes: Sequence[float], reason: str) -> None:
    refuser, highest, negated_lowest = votes
    if refuser >= 0:
        raise ValueError(f"Rank {refuser:.0f} cannot go on: {reason}")
    if highest != -negated_lowest:
        raise ValueError(
            "The ranks would step different tensors. Give every rank the same sharded parameters, in the "
            "same order and groups, and gradients for the same ones."
        )
