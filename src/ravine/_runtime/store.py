"""Every parameter's state, in the formats and on the devices that its layout asks for."""

import copy
import weakref
from collections.abc import Collection, Container, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ravine._backends.fingerprints.portable import is_freed
from ravine._compiler.expr import Space, Stored
from ravine._compiler.floats import Float
from ravine._compiler.roles import Role, is_relative
from ravine._compiler.uses import second_moment
from ravine._distributed import sharding
from ravine._runtime import loans
from ravine._runtime.conversion import Encoded, convert, format_of
from ravine._runtime.counts import Clock, Count, checked
from ravine._runtime.layout import Layout, torch_dtype
from ravine._runtime.memory import zeros
from ravine._runtime.plain import as_real, holds_its_values, is_plain
from ravine._runtime.saved_form import StateDict, held, local_part, missing, others, packed, unpacked
from ravine._torch import tree_map, tree_map_only

# For each tensor of state: the clock of the optimizer that writes to it, the parameter's id, and its key.
_writers = WeakIdKeyDictionary()


def _fits(value: Any, array: Stored, layout: Layout) -> bool:
    if not (isinstance(value, Tensor) and holds_its_values(part := sharding.local(value))):
        return False
    part = as_real(part)
    return (
        as_real(value).shape == layout.array_shape(array, layout.shape)
        and sharding.is_sharded(value) == bool(layout.sharding and layout.dims(array))
        and list(sharding.cuts_of(value).values()) == layout.cuts_of(array)
        and part.shape == layout.array_shape(array, layout.local_shape)
        and (part.dtype, part.device) == (torch_dtype(array), layout.device_of(array))
        and (not layout.is_pinned(array) or part.is_pinned() or not part.numel())
        and not (is_freed(part) or part.is_inference() or part.requires_grad)
        and (is_plain(part) or not layout.is_fusable)
        and (layout.ordered(part) if array.space is Space.ELEMENTS else part).is_contiguous()
    )


def _allocate(array: Stored, layout: Layout) -> Tensor:
    shape = layout.array_shape(array, layout.local_shape)
    order = layout.order if array.space is Space.ELEMENTS else None
    return zeros(shape, order, torch_dtype(array), layout.device_of(array), layout.is_pinned(array))


def _converted(
    source: Encoded | None, target: Encoded, name: str, layout: Layout, clock: Clock | None = None
) -> StateDict:
    """New tensors in the target's format; zeros without a source."""
    arrays = target.format.arrays(name)
    target = target._replace(parts=tuple(_allocate(array, layout) for array in arrays))
    if source:
        is_exact = isinstance(target.format, Float) and len(source.parts) == 1
        if source.formats == target.formats or (is_exact and arrays[0].dtype != "bfloat16"):
            for part, old in zip(target.parts, source.parts, strict=True):
                part.copy_(old)
        else:
            convert(source.to(target.parts[0].device), target, layout, clock.for_an_edit if clock else None)
    return {
        array.name: layout.distributed(part, array) for array, part in zip(arrays, target.parts, strict=True)
    }


@torch.no_grad()
def decoded(saved: Mapping[str, Any], name: str, layout: Layout) -> Tensor:
    """A copy of one of the rule's states in the floats that the step computes in."""
    floats = Float(layout.precision, space=layout.states[name].format.arrays(name)[0].space)
    result: Tensor = _converted(held(saved, name, layout), Encoded(floats, ()), name, layout.of(name))[name]
    return result


def copy_weights(state: StateDict, layout: Layout, weight: Tensor, names: Container[str]) -> None:
    """Starts those of these states that are copies of the weight."""
    for name, (role, *_) in layout.states.items():
        if role is Role.WEIGHTS and name in names:
            as_real(sharding.local(state[name])).copy_(as_real(weight).detach())


class Store(NamedTuple):
    """A parameter's dict has `step`, a whole number, and one tensor for each of the rule's states. Its owner
    may replace any of them between two steps, and no two entries are ever written through one tensor."""

    states: MutableMapping[Tensor, StateDict]
    clock: Clock

    def _writer(self, value: Any) -> tuple[Clock | None, int, str]:
        clock, *place = _writers.get(sharding.local(value), (lambda: None, 0, ""))
        return clock(), *place

    def _can_use(self, value: Any, param: Tensor, array: Stored, layout: Layout) -> bool:
        if not _fits(value, array, layout):
            return False
        clock, *place = self._writer(value)
        return clock is None or place == [id(param), array.name]

    def _put(self, param: Tensor, saved: StateDict, layout: Layout) -> None:
        for key in saved.keys() - {"step"}:
            _writers[sharding.local(saved[key])] = weakref.ref(self.clock), id(param), key
        state = self.states.setdefault(param, {})  # Others may hold this dict.
        entries = unpacked(saved, layout, self.clock) | others(state, layout)
        state.clear()
        state.update(entries)

    def is_ready(self, param: Tensor, layouts: Collection[Layout]) -> bool:
        """Whether kernels can go on using the memory of these parts of its state."""
        saved = packed(state := self.states.get(param, {}))
        return all(state.keys() >= {"step", *layout.states} for layout in layouts) and all(
            _fits(value := saved.get(array.name), array, layout)
            and self._writer(value) == (self.clock, id(param), array.name)
            for layout in layouts
            for array in layout.program.arrays
        )

    def repair(self, param: Tensor, layout: Layout, weight: Tensor) -> None:
        """Creates or converts whatever does not fit the layout. What is missing starts anew."""
        saved = packed(self.states.get(param, {}))
        new = self._conformed(param, saved, layout, self.clock)
        if (absent := missing(saved, layout)) and checked(new["step"]):
            copy_weights(new, layout, weight, absent)
        self._put(param, new, layout)

    def restore(self, param: Tensor, saved: StateDict, layout: Layout, keeps_codes: bool = False) -> None:
        """With `keeps_codes`, quantized state stays in its code, and so keeps exactly its values."""

        def borrowed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            return value if self._writer(value)[0] is self.clock else loans.borrow(value)

        new = self._conformed(param, saved := tree_map(borrowed, saved), layout, None, keeps_codes)
        self.states[param] = tree_map_only(Tensor, lambda x: x.to(layout.device), others(saved, layout))
        self._put(param, new | {"step": checked(new["step"])}, layout)

    def _conformed(
        self, param: Tensor, saved: StateDict, layout: Layout, clock: Clock | None, keeps_codes: bool = False
    ) -> StateDict:
        is_new = layout.states and missing(saved, layout) == list(layout.states)
        result: StateDict = {"step": Count(0) if is_new else saved.get("step", Count(0))}
        squares, taken = second_moment(layout.states), set[int]()

        def take(arrays: tuple[Stored, ...], part: Layout) -> bool:
            tensors = {array.name: saved.get(array.name) for array in arrays}
            fit = (self._can_use(tensors[array.name], param, array, part) for array in arrays)
            if not all(fit) or not taken.isdisjoint(map(id, tensors.values())):
                return False
            taken.update(map(id, tensors.values()))
            result.update(tensors)
            return True

        with torch.inference_mode(False), torch.no_grad():
            for name in sorted(layout.states, key=lambda name: name != squares):  # Others may refer to it.
                part, (role, wanted, _) = layout.of(name), layout.states[name]
                if keeps_codes and not isinstance(wanted, Float):
                    wanted = format_of(saved.get(f"{name}_codes"), role, part) or wanted
                new_squares = held(result, squares, layout) if squares and is_relative(wanted) else None
                is_current = not new_squares or id(result.get(f"{squares}_codes")) in taken
                if not (is_current and take(wanted.arrays(name), part)):
                    target = Encoded(wanted, (), new_squares)
                    result |= _converted(held(saved, name, layout), target, name, part, clock)
            for array in layout.program.arrays:  # The weight's residual is left.
                if array.name == "weight_residual" and not take((array,), layout):
                    residual = _allocate(array, layout)
                    if array.name in saved:
                        residual.copy_(local_part(saved[array.name], array, layout))
                    result[array.name] = layout.distributed(residual, array)
        return result


def in_current_formats(saved: StateDict, param: Tensor, layout: Layout) -> StateDict:
    """The rule's state as the next step would keep it. Only what does not fit is copied."""
    return Store({}, Clock())._conformed(param, saved, layout, None)
