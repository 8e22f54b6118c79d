"""Runs traced steps as kernels, and keeps the optimizer's state the same tensors as the store's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ravine._compiler.roles import Role
from ravine._compiler.trace import Traits, Varying
from ravine._distributed import sharding
from ravine._fusion import clones
from ravine._fusion.graphs import Graph, key_of, replay
from ravine._fusion.roles import roles_of, still_hold
from ravine._fusion.standins import StandIn, UnfusableError
from ravine._fusion.tracing import Alike, Known, copied, is_for_kernels, trace
from ravine._optimizer.interrupts import DeferredInterrupts
from ravine._optimizer.planner import Planner
from ravine._optimizer.settings import params_of
from ravine._runtime.counts import Clock, Count
from ravine._runtime.host import leaves_of
from ravine._runtime.layout import Layout
from ravine._runtime.plan import Batch, PlannedStep
from ravine._runtime.quantized import QuantizedTensor
from ravine._runtime.store import Store

# More paths than this, and a step would spend its time compiling.
_MOST_PATHS, _PLANS_KEPT = 256, 8


class _Numbers:
    def __init__(self, numbers: tuple[float, ...], max_grad_norm: float | None) -> None:
        self.values: dict[str, Any] = {"numbers": numbers, "max_grad_norm": max_grad_norm}
        self.leaves = leaves_of("option", self.values)


class _Key:
    """A graph among a kernel's traits, which are compared and hashed on every step."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.weight, self.stores, self.states = graph


_key = functools.cache(_Key)


class Fusion:
    def __init__(
        self, cls: type[Optimizer], options: Mapping[str, Any], roles: Mapping[str, Role] | None = None
    ) -> None:
        """Without `roles` it finds them as it goes, for a later Fusion to use."""
        self.cls, self.options, self.store = cls, dict(options), Store({}, Clock())
        self.roles, self.found_roles = dict(roles or {}), dict[str, Role]()
        self._finds_roles = roles is None
        self.known, self.has_warned = Known(), False
        self.planner = Planner(replay)
        self.planner.keeps_plans = _PLANS_KEPT
        self._shown: dict[Tensor, dict[str, tuple[Any, Any]]] = {}  # the store's tensor, and the optimizer's
        self._graphs: dict[Graph, _Key] = {}
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self._batch = Batch([], [], [], False)

    def _traits(self, alike: Alike) -> Traits:
        assert alike.graph
        if (key := self._graphs.get(alike.graph)) is None:
            if len(self._graphs) >= _MOST_PATHS:
                raise UnfusableError("takes a new path on most steps")
            key = self._graphs[alike.graph] = _key(alike.graph)
            self.roles = still_hold(self.roles, alike.graph, alike.numbers)
        if self._finds_roles:
            held = still_hold(self.found_roles, alike.graph, alike.numbers)
            self.found_roles = held | roles_of(alike.graph, alike.numbers)
        options = self.options | {"max_grad_norm": self.options["max_grad_norm"] and Varying()}
        options |= {"graph": key, "roles": tuple(self.roles.items()), "numbers": Varying(len(alike.numbers))}
        return tuple(options.items())

    def _layout(self, param: Tensor, traits: Traits) -> Layout:
        if (key := (traits, param.shape, param.dtype)) not in self._layouts:
            try:
                self._layouts[key] = Layout(replay, traits, param)
            except (KeyError, AssertionError):
                raise UnfusableError("combines sums in a way that no kernel can") from None
        return self._layouts[key]

    def prepare(self, optimizer: Optimizer, call: Callable[[Any], Any]) -> Callable[[], None]:
        """Gives what takes the step. Raises UnfusableError, before anything has changed, if nothing can."""
        sets, clone, shown = trace(optimizer, self.cls, self.known, call)
        traits = {alike: self._traits(alike) for alike in sets if alike.graph}
        layouts = {alike: self._layout(alike.params[0], path) for alike, path in traits.items()}

        def take_step() -> None:
            known, limit = self.known | shown, self.options["max_grad_norm"]
            for alike, layout in layouts.items():
                for param in alike.params:
                    self._take(param, optimizer.state.get(param, {}), layout, known)
            batch = self._batch_for(traits)
            groups = {index: _Numbers(alike.numbers, limit) for index, alike in enumerate(traits)}
            if not self.store.clock.steps:
                self.store.clock.start(batch.params)
            plan, gathered = self.planner.prepare(optimizer, batch, self.store)
            with DeferredInterrupts(), np.errstate(all="ignore"):
                (step := PlannedStep(plan, gathered, groups, self.store.clock.now())).begin()
                step.finish({})
                self.store.clock.tick()
                self.known = known
                clones.adopt_settings(optimizer, clone)
                for alike in sets:
                    for param in alike.params if alike.state else ():
                        self._show(param, optimizer.state[param], alike.state)

        return take_step

    def _batch_for(self, traits: Mapping[Alike, Traits]) -> Batch:
        params = [param for alike in traits for param in alike.params]
        batch = Batch(params, [len(alike.params) for alike in traits], list(traits.values()), False)
        if batch[1:3] != self._batch[1:3] or list(map(id, params)) != list(map(id, self._batch.params)):
            self._batch = batch
        return self._batch

    def _take(self, param: Tensor, theirs: Mapping[str, Any], layout: Layout, known: Known) -> None:
        """Hands the store the tensors that it has not made itself: loaded, edited or from a plain step."""
        state = self.store.states.setdefault(param, {"step": Count(0)})
        shown = self._shown.setdefault(param, {})
        for name in shown.keys() - theirs.keys():
            del shown[name]
            state.pop(key_of(name), None)
        for name, value in theirs.items():
            is_new = name not in shown or shown[name][1] is not value
            if is_new and is_for_kernels(name, value, param, known) and key_of(name) in layout.states:
                key = key_of(name)
                array = layout.states[key].format.arrays(key)[0]._replace(dtype="float32")
                shape = layout.array_shape(array, layout.shape)
                state[key] = (value if value.is_floating_point() else value.float()).reshape(shape)

    def _show(self, param: Tensor, theirs: dict[str, Any], traced: Mapping[str, Any]) -> None:
        state, shown = self.store.states.get(param, {}), self._shown.get(param, {})
        for name in theirs.keys() - traced.keys():
            del theirs[name]
        for name, value in traced.items():
            if not isinstance(value, StandIn):
                theirs[name] = copied(value)
            elif param.grad is not None:
                if (kept := state[key_of(name)]) is not shown.get(name, (None,))[0]:
                    # A shard cannot lose the dimension that it is split on, even if its size is 1.
                    stays = kept.shape == value.shape or sharding.is_sharded(kept)
                    shown[name] = kept, kept if stays else kept.reshape(value.shape)
                theirs[name] = shown[name][1]

    def as_theirs(self, state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
        """A parameter's state as the optimizer's own code would hold it."""
        return {name: self._as_made(name, value, param) for name, value in state.items()}

    def _as_made(self, name: str, value: Any, param: Tensor) -> Any:
        found = self.known.get((name, tuple(param.shape)))
        if found is None or not is_for_kernels(name, value, param, self.known):
            return value
        is_quantized = isinstance(sharding.local(value), QuantizedTensor)
        _, dtype, shape = found
        if sharding.is_sharded(value) and value.shape != shape:
            value = value.full_tensor().reshape(shape)
        return (value.clone() if is_quantized else value).to(dtype)

    def rounds(self, optimizer: Optimizer) -> bool:
        """Whether any rounding is stochastic."""
        has_16_bit_weights = any(param.dtype.itemsize == 2 for param in params_of(optimizer))
        return has_16_bit_weights or self.options["state_format"] in ("bf16", "8bit", "4bit")

    def hand_back(self, optimizer: Optimizer) -> None:
        """Before the optimizer's own code works on its state."""
        for param, state in optimizer.state.items():
            if isinstance(param, Tensor):
                state.update(self.as_theirs(state, param))
