"""Runs a rule's torch code on batches of equally shaped matrices, with the state that it keeps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine._backends.interface import Scalar
from ravine._compiler.floats import Float
from ravine._compiler.noise import shape_key
from ravine._compiler.trace import Transform
from ravine._runtime.bucket import Member
from ravine._runtime.conversion import Encoded, convert
from ravine._runtime.matrices import matrices_of
from ravine._runtime.saved_form import StateDict

# On a CPU, larger batches would only fall out of the cache.
_ELEMENTS_ON_A_CPU = 1 << 19


class Item(NamedTuple):
    """A whole tensor, which is to be replaced by the result, and whose it is."""

    tensor: Tensor
    member: Member
    state: StateDict


class MatrixState:
    """The state of a batch of matrices: `state[name]` reads a stack, and assigning to it keeps one.

    Attributes:
        count: The matrices' number of steps, this one included.
        seeds: For each matrix, a number that no other has, the same on every rank and in every run.

    Example:
        >>> def difference(batch, group, state: rules.MatrixState):
        ...     change, state["last"] = batch - state["last"], batch
        ...     return change
        >>> def step(x, update):
        ...     keeps = lambda rows, columns: {"last": ((rows, columns), "exact")}
        ...     return x.apply(difference, update, state=keeps) if x.is_matrix else update
        >>> Mine = rules.optimizer("Mine", step)
    """

    def __init__(self, items: Sequence[Item], count: int, now: Scalar) -> None:
        self._items, self._now = items, now
        self.count = int(items[0].state["step"]) + 1
        self.seeds = [item.member.number + 1 + (index << 32) for item in items for index in range(count)]

    def _held(self, item: Item, name: str) -> Encoded:
        tensor = item.state[name]
        return Encoded(item.member.layout.states[name].format, getattr(tensor, "parts", (tensor,)))

    def __contains__(self, name: str) -> bool:
        return name in self._items[0].member.layout.matrix_states

    def is_rounded(self, name: str) -> bool:
        """Whether this state is kept in fewer bits than the batch has."""
        return self._held(self._items[0], name).parts[0].itemsize < self._items[0].tensor.itemsize

    def __getitem__(self, name: str) -> Tensor:
        layout, like, stacks = self._items[0].member.layout.of(name), self._items[0].tensor, []
        for item in self._items:
            if len((held := self._held(item, name)).parts) > 1:
                decoded = Encoded(Float(layout.precision), (like.new_empty(layout.shape),))
                convert(held, decoded, layout)
                held = decoded
            stacks.append(held.parts[0].view(math.prod(layout.shape[:-2]), *layout.shape[-2:]))
        return (torch.cat(stacks) if len(stacks) > 1 else stacks[0]).to(like.dtype)

    def __setitem__(self, name: str, value: Tensor) -> None:
        layout = self._items[0].member.layout.of(name)
        for item, new in zip(self._items, value.reshape(len(self._items), *layout.shape), strict=True):
            if (held := self._held(item, name)).parts[0].dtype == new.dtype:
                held.parts[0].copy_(new)
            else:
                seed = {("parameter_key",): np.float64(shape_key(layout.shape)), ("clock",): self._now}
                floats = Encoded(Float(layout.precision), (new.to(item.tensor).contiguous(),))
                convert(floats, held, layout, seed.copy)


def run(transform: Transform, items: Iterable[Item], groups: Mapping[int, Any], now: Scalar) -> None:
    batches: dict[tuple[Any, ...], list[tuple[Item, Sequence[Tensor]]]] = defaultdict(list)
    for item in items:
        blocks = matrices_of(item.member.layout.shape, transform.matrices).blocks(item.tensor)
        if transform.state:  # A parameter's blocks stay together, as their state does.
            key = item.member.group, item.member.layout.shape, int(item.state["step"])
            batches[key].append((item, blocks))
        for block in () if transform.state else blocks:
            batches[item.member.group, block.shape[1:]].append((item, [block]))
    for (group, *_), entries in batches.items():
        if not (size := sum(block.numel() for block in entries[0][1])):
            continue
        at_once = max(_ELEMENTS_ON_A_CPU // size, 1) if entries[0][0].tensor.is_cpu else len(entries)
        for start in range(0, len(entries), at_once):
            owners, parts = zip(*entries[start : start + at_once], strict=True)
            blocks = tuple(block for each in parts for block in each)
            batch = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
            state = [MatrixState(owners, len(batch) // len(owners), now)] if transform.state else []
            with torch.autocast(batch.device.type, enabled=False):  # The rule picks its precision.
                result = transform.function(batch, groups[group].values, *state)
            for block, part in zip(blocks, result.split(list(map(len, blocks))), strict=True):
                block.copy_(part)
