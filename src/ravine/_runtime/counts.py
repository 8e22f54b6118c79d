"""Each parameter's count of steps: a number on the host, or for CUDA graphs a tensor on the device."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from operator import is_, is_not, setitem
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ravine._backends.devices import Uploads
from ravine._backends.interface import Active, Scalar

States = Sequence[dict[str, Any]]


class _SameAsInt(type):
    """YAML writers and `torch.testing` look a value's exact type up in a table."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class Count(int, metaclass=_SameAsInt):
    """An int that also answers `.item()`, as the tensor does that torch's optimizers count in."""

    __slots__ = ()

    def item(self) -> int:
        return int(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As such a tensor, since `torch.load(weights_only=True)` would refuse a call of `int`."""
        return torch.tensor(self, dtype=torch.int64, device="cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> int:
        return int(self)

    __copy__ = __deepcopy__


_count = functools.lru_cache(1 << 12)(Count)


def checked(step: Any) -> Count:
    try:
        count = Count(step)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        count = Count(-1)
    if not 0 <= count < 2**53 or count != step:
        raise ValueError(f"A parameter's state has step={step!r}. Set it to a whole number, 0 or more.")
    return count


def most_steps(states: Iterable[Any]) -> int:
    return max((checked(state.get("step", 0)) for state in states if isinstance(state, Mapping)), default=0)


_last_clocks = WeakIdKeyDictionary()  # by parameter


class Clock:
    """Counts steps for the rounding noise, which would be biased if it repeated. So unlike a state's `step`,
    this count outlasts a reset, and a new optimizer goes on from that of its parameters' last one."""

    def __init__(self, steps: int = 0) -> None:
        self.steps: int | Tensor = steps  # a tensor where a CUDA graph must move it on
        self._edits = 0

    def start(self, params: Iterable[Tensor], steps: int = 0) -> None:
        """`steps` is what the state shows, if there is any."""
        # Replicas must round alike even if one has a past of its own, so there only the gradients tell.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        earlier = {_last_clocks.get(param) for param in params if is_alone} - {None}
        self.steps = steps or max((int(clock.steps) for clock in earlier), default=0)

    def claim(self, params: Iterable[Tensor]) -> None:
        _last_clocks.update(dict.fromkeys(params, self))

    def now(self) -> Scalar:
        """With the step that is being taken."""
        return self.steps + 1 if isinstance(self.steps, Tensor) else np.float64(self.steps + 1)

    def tick(self) -> None:
        self.steps += 1
        self._edits = 0

    def for_an_edit(self) -> dict[tuple[Any, ...], Scalar]:
        """New noise for each time that state is rounded between two steps."""
        self._edits += 1
        return {("parameter_key",): np.float64(self._edits), ("clock",): self.now()}


class Counted(NamedTuple):
    now: Scalar  # with the step that is being taken
    starting: Sequence[int]  # the places, among the active tensors, of those for which it is the first


class Counts(Protocol):
    """`steps` has what each active tensor's state holds as its `step`."""

    def unfit(self, steps: list[Any], active: Active) -> list[int]:
        """The places of those that need `adopt`."""

    def adopt(self, index: int, step: Any) -> Any:
        """What the state is to hold in its place."""

    def begin(self, steps: list[Any], active: Active) -> Counted: ...

    def end(self, states: States, active: Active, now: Any) -> None: ...


class HostCounts:
    """The state's own `step` is the only record, so its owner may change it."""

    def unfit(self, steps: list[Any], active: Active) -> list[int]:
        # After a step for all, they hold one and the same object.
        distinct = steps[:1] if all(map(is_, steps, itertools.repeat(steps[0]))) else steps
        if all(map(isinstance, distinct, itertools.repeat(int))) and min(distinct) >= 0:
            return []
        return [place for place, step in enumerate(steps) if not isinstance(step, int) or step < 0]

    def adopt(self, index: int, step: Any) -> Any:
        return checked(step)

    def begin(self, steps: list[Any], active: Active) -> Counted:
        if steps.count(steps[0]) == len(steps):
            return Counted(np.float64(steps[0] + 1), () if steps[0] else range(len(steps)))
        before = np.fromiter(steps, np.int64, len(steps))
        now = np.ones(active.end - active.first)
        now[slice(None) if active.mask is None else active.mask] += before
        return Counted(now, np.flatnonzero(before == 0).tolist())

    def end(self, states: States, active: Active, now: Any) -> None:
        if not now.ndim:
            counts: Iterable[Count] = itertools.repeat(Count(now))
        else:
            counts = map(_count, (now if active.mask is None else now[active.mask]).astype(np.int64).tolist())
        deque(map(setitem, states, itertools.repeat("step"), counts), 0)


class DeviceCounts:
    """Each state's `step` is a view of one tensor, which a replayed graph moves on."""

    def __init__(self, tensors: int, upload: Uploads) -> None:
        with torch.inference_mode(False):
            self._counts = torch.zeros(tensors, dtype=torch.int64, device=upload.device)
            self._views = [self._counts[index] for index in range(tensors)]
        self._upload = upload
        self._unstarted: set[int] = set()

    def unfit(self, steps: list[Any], active: Active) -> list[int]:
        views = map(self._views.__getitem__, active.indices)
        return list(itertools.compress(itertools.count(), map(is_not, steps, views)))

    def adopt(self, index: int, step: Any) -> Any:
        if step is not self._views[index]:
            self._views[index].fill_(count := checked(step))
            (self._unstarted.discard if count else self._unstarted.add)(index)
        return self._views[index]

    def begin(self, steps: list[Any], active: Active) -> Counted:
        starting = [place for place, index in enumerate(active.indices) if index in self._unstarted]
        counts: Tensor = self._counts[active.first : active.end]
        return Counted(counts + (1 if active.mask is None else self._upload("active", active.mask)), starting)

    def end(self, states: States, active: Active, now: Any) -> None:
        self._counts[active.first : active.end].copy_(now)
        self._unstarted.difference_update(active.indices)
