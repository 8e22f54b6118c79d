"""Steps parameters from inside the backward pass, and frees their gradients."""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ravine import _torch
from ravine._backends.devices import current_stream
from ravine._distributed import sharding
from ravine._optimizer.hooks import freed_gradient_watches
from ravine._optimizer.settings import Group, GroupSettings, params_of, tensors_in
from ravine._runtime.plan import Totals

# Gradients wait until there are this many bytes of them, so that small ones share the cost of a launch.
_BYTES_AT_ONCE = 4 << 20
_live: "weakref.WeakSet[BackwardHooks]" = weakref.WeakSet()
_watching_all_steps: list[RemovableHandle] = []


@dataclass
class EarlySteps:
    """Of the parameters that have stepped one by one since the last whole step."""

    params: set[int] = field(default_factory=set)  # their ids
    values: dict[int, Group] = field(default_factory=dict)  # their groups' options then
    totals: Totals = field(default_factory=dict)


def check_steps_alone(optimizer: Optimizer, params: Sequence[Tensor]) -> None:
    """Refuses what needs every gradient before the first update."""
    if any(group["max_grad_norm"] is not None for group in optimizer.param_groups):
        raise ValueError(
            "max_grad_norm needs every gradient before the first update, so parameters cannot step one at a "
            "time. Pass max_grad_norm=None, or use the plain step."
        )
    if sharding.any_sharded(params) or any(map(_torch.is_flattened, params)):
        raise ValueError(
            "FSDP reduces a gradient after it is complete, so its parameters need the plain step."
        )


def check_one_process() -> None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ValueError(
            "DDP and FSDP average a gradient after it is complete, so a step in the backward pass would "
            "use each rank's own. Use the plain step on several processes."
        )


@dataclass
class _Waiting:
    params: list[Tensor] = field(default_factory=list)
    size: int = 0


def take_over(optimizer: Optimizer, its_hooks: "BackwardHooks | None") -> None:
    """A parameter's gradient is for the optimizer that was last built or told to zero it."""
    if not _live and _watching_all_steps:
        _watching_all_steps.pop().remove()
    for hooks in list(_live):
        if hooks is not its_hooks:
            hooks.release(params_of(optimizer))


def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    for hooks in list(_live):
        hooks.check_left_for(optimizer)


class BackwardHooks:
    """In a loop that calls `zero_grad()`, only the passes between that and `step()` update. In a GAN, the
    gradients that the generator's loss gives the critic are then discarded, as in the plain loop."""

    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        check_one_process()
        check_steps_alone(optimizer, params_of(optimizer))
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._accumulation_steps = accumulation_steps
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._arrivals: Counter[int] = Counter()
        self._waiting: dict[Hashable, _Waiting] = defaultdict(_Waiting)  # by device and stream
        self._freed: set[int] = set()  # the ids of the parameters whose last gradient was used here
        self._watches = [watch() for watch in freed_gradient_watches]
        self._is_armed, self._is_new, self._was_zeroed = True, True, False
        weakref.finalize(optimizer, self.remove)

    def attach(self, optimizer: Optimizer) -> None:
        """Starts counting backward passes anew, and hooks parameters that have become trainable."""
        _live.add(self)
        if not _watching_all_steps:
            hook = torch.compiler.disable(_before_any_step)
            _watching_all_steps.append(register_optimizer_step_pre_hook(hook))
        self._arrivals.clear()
        self._waiting.clear()
        for watch in self._watches:
            watch.stop()
        for param in params_of(optimizer):
            if param.requires_grad and param not in self._handles:
                self._handles[param] = param.register_post_accumulate_grad_hook(self._on_gradient)
        take_over(optimizer, self)

    def on_zero_grad(self, optimizer: Optimizer, is_before_step: bool) -> None:
        if is_before_step:
            warnings.warn(
                "zero_grad() came before step(), but step_in_backward() had already applied those gradients. "
                "If they were meant for another optimizer, as in a GAN, call backward(inputs=...); if they "
                "were to be discarded, use the plain step. Otherwise call step() after each backward pass.",
                RuntimeWarning,
                stacklevel=3,
            )
        self.attach(optimizer)
        self._freed.clear()
        self._is_armed, self._is_new, self._was_zeroed = True, False, True
        for other in list(_live):  # So this loop calls zero_grad(), and the next pass is not for those.
            other._is_armed &= not other._is_new

    def on_step(
        self, optimizer: Optimizer, used: Mapping[int, Group], now: Mapping[int, GroupSettings]
    ) -> None:
        for index, values in used.items():
            for name, value in values.items() if values is not now[index].values else ():
                if not (tensors_in(value) or tensors_in(new := now[index].values[name])) and value != new:
                    warnings.warn(
                        f"{name} changed between backward() and step(), but step_in_backward() had already "
                        "used the old value. Change it after step().",
                        RuntimeWarning,
                        stacklevel=2,
                    )
        self.attach(optimizer)
        self._is_armed, self._is_new, self._was_zeroed = not self._was_zeroed, False, False

    def check_left_for(self, other: Optimizer) -> None:
        groups = getattr(self._optimizer(), "param_groups", None)
        if not (self._freed and groups and other.param_groups) or other.param_groups[0] is groups[0]:
            return  # A wrapper has the groups of the optimizer that it wraps.
        if any(id(param) in self._freed and param.grad is None for param in params_of(other)):
            raise RuntimeError(
                f"{type(other).__name__} finds no gradients, because another optimizer has used them in the "
                "backward pass. Call step_in_backward(enabled=False) on that one first."
            )

    def release(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if handle := self._handles.pop(param, None):
                handle.remove()
                self._freed.discard(id(param))

    def remove(self) -> None:
        self.release(list(self._handles))
        for watch in self._watches:
            watch.stop()
        _live.discard(self)

    def _on_gradient(self, param: Tensor) -> None:
        if not self._is_armed:
            return
        self._arrivals[id(param)] = arrivals = self._arrivals[id(param)] + 1
        if arrivals < self._accumulation_steps:
            return
        if arrivals > self._accumulation_steps:
            raise RuntimeError(
                f"A parameter got more than {self._accumulation_steps} gradient(s) before step(), and has "
                "already moved. Set accumulation_steps to the number of backward passes in a step, and "
                "checkpoint shared layers with use_reentrant=False. With several optimizers, as in a GAN, "
                "call each one's zero_grad() before its own backward pass."
            )
        device = param.device
        waiting = self._waiting[device, current_stream(device) if param.is_cuda else 0]
        waiting.params.append(param)
        waiting.size += param.nbytes
        if waiting.size >= _BYTES_AT_ONCE:
            self._step(waiting)
        elif len(waiting.params) == 1:
            _torch.at_end_of_backward(partial(self._step, waiting))

    def _step(self, waiting: _Waiting) -> None:
        params, waiting.params, waiting.size = waiting.params, [], 0
        if params and (optimizer := self._optimizer()):
            check_one_process()
            optimizer._step_some(params)
            for param in params:
                param.grad = None
            self._freed.update(map(id, params))
            self._is_new = False
            for watch in self._watches:
                watch.watch(params)
