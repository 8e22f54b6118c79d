"""Runs an optimizer's own `step` on one stand-in for each set of parameters that are alike."""

import copy
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ravine._compiler.expr import Expr, Space, as_float, lift
from ravine._compiler.trace import GRAD, WEIGHT
from ravine._distributed import sharding
from ravine._fusion import clones
from ravine._fusion.graphs import Graph, graph_of, is_input, key_of, named_input
from ravine._fusion.operations import truth
from ravine._fusion.recorder import Recorder
from ravine._fusion.standins import Cell, Dims, Owner, Stack, StandIn, UnfusableError, Weight

# For each state that kernels keep, by its name and the parameter's shape: its dimensions, and the dtype and
# shape in which the optimizer made it.
Known = dict[tuple[str, tuple[int, ...]], tuple[Dims, torch.dtype, torch.Size]]
_PLAIN = (int, float, bool, str, type(None), torch.dtype)
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


@dataclass(eq=False)
class Alike:
    """Parameters of one group, shape and dtype whose state differs only in its tensors' values."""

    group: int
    params: list[Tensor] = field(default_factory=list)
    # After the step:
    graph: Graph | None = None
    numbers: tuple[float, ...] = ()
    state: dict[str, Any] = field(default_factory=dict)  # with stand-ins for what the kernels keep


def _hashable(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item(), value.dtype, value.ndim
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    if any(isinstance(leaf, Tensor) for leaf in clones.leaves(value)):
        raise UnfusableError(f"keeps tensors in a {type(value).__name__} within its state")
    return id(value)


def is_for_kernels(name: str, value: Any, param: Tensor, known: Known) -> bool:
    return isinstance(value, Tensor) and (value.numel() != 1 or (name, tuple(param.shape)) in known)


def _marks(param: Tensor) -> dict[str, Any]:
    """What users set on a parameter for their optimizer to read."""
    return {name: value for name, value in getattr(param, "__dict__", {}).items() if type(value) in _PLAIN}


def _sets(optimizer: Optimizer, known: Known) -> list[Alike]:
    found: dict[Hashable, Alike] = {}
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            grad, state = param.grad, optimizer.state.get(param, {})
            if grad is not None and (grad.is_sparse or param.is_complex()):
                raise UnfusableError("has a sparse gradient or a complex parameter")
            entries = tuple(
                (name, value.shape if is_for_kernels(name, value, param, known) else _hashable(value))
                for name, value in state.items()
            )
            kind = param.shape, param.dtype, param.device, param.requires_grad, grad is None or grad.dtype
            key = index, kind, entries, *_marks(param).items()
            (found.get(key) or found.setdefault(key, Alike(index))).params.append(param)
    sets = list(found.values())
    # A sum over all parameters shows only where there are two stand-ins.
    stepping = [alike for alike in sets if alike.params[0].grad is not None]
    if len(stepping) == 1 and len(stepping[0].params) > 1:
        sets.insert(sets.index(stepping[0]) + 1, Alike(stepping[0].group, [stepping[0].params.pop()]))
    return sets


def _stand_ins(optimizer: Optimizer, param: Tensor, known: Known) -> tuple[Weight, dict[str, Any]]:
    owner = Owner(shape := tuple(param.shape))
    weight = Weight(Cell(named_input(WEIGHT), owner, owner.dims), shape, param.dtype, param.device)
    vars(weight).update(_marks(param), requires_grad=param.requires_grad)
    if param.grad is not None:
        grad = Cell(named_input(GRAD), owner, owner.dims)
        weight.grad = StandIn(grad, shape, param.grad.dtype, param.device)
    state = {}
    for name, value in optimizer.state.get(param, {}).items():
        if is_for_kernels(name, value, param, known):
            as_found = owner.dims_of(value.shape), value.dtype, value.shape
            dims, dtype, made = known.get((name, shape), as_found)
            old = named_input(key_of(name))
            cell = Cell(truth(old) if dtype is torch.bool else old, owner, dims)
            size = made if sharding.is_sharded(value) else value.shape
            state[name] = StandIn(cell, size, dtype, param.device)
        else:
            state[name] = copied(value)
    return weight, state


def copied(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _holds_stand_ins(value: Any, recorder: Recorder) -> bool:
    return any(isinstance(recorder.current(leaf), StandIn) for leaf in clones.leaves(value))


def _outcome(alike: Alike, weight: Weight, owner: Owner, state: dict[str, Any], recorder: Recorder) -> Known:
    alike.state, known = {name: recorder.current(value) for name, value in state.items()}, Known()
    stores: dict[str, Expr] = {}
    spaces: dict[str, Space] = {}
    cells = [weight.cell]
    for name, value in alike.state.items():
        if isinstance(value, Stack):
            raise UnfusableError(f"keeps values of several parameters in its state {name!r}")
        if not isinstance(value, StandIn):
            if _holds_stand_ins(value, recorder):
                raise UnfusableError(f"keeps tensors in a {type(value).__name__} within its state")
            continue
        if value.cell in cells or value.cell.owner not in (None, owner):
            raise UnfusableError(f"lets its state {name!r} share memory with another tensor")
        cells.append(value.cell)
        dims = owner.dims_of(value.shape) if value.cell.dims is None else value.cell.dims
        spaces[name], known[name, owner.shape] = owner.space(dims), (dims, value.dtype, value.shape)
        if not is_input(value.cell.value, key_of(name)):
            stores[name] = lift(as_float(value.cell.value))
    if weight.grad is None and (stores or not is_input(weight.cell.value, WEIGHT)):
        raise UnfusableError("changes a parameter that has no gradient, or its state")
    if alike.params[0].grad is not None:
        alike.graph, alike.numbers = graph_of(weight.cell.value, stores, spaces)
    return known


def _located(error: Exception) -> UnfusableError:
    what = str(error) if isinstance(error, UnfusableError) else f"fails on stand-in tensors ({error!r})"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_theirs = not frame.filename.startswith(_LIBRARIES) or "optim" in Path(frame.filename).parts
        if is_theirs and frame.name not in ("wrapper", "_use_grad"):
            return UnfusableError(f"{what}, in `{frame.line}` ({frame.filename}, line {frame.lineno})")
    return UnfusableError(what)


def trace(
    optimizer: Optimizer, cls: type[Optimizer], known: Known, call: Callable[[Any], Any]
) -> tuple[list[Alike], Optimizer, Known]:
    """Changes nothing. Gives the sets with their graphs, the clone that took the step, and what it
    has shown."""
    sets, recorder = _sets(optimizer, known), Recorder()
    pairs = [_stand_ins(optimizer, each.params[0], known) for each in sets]
    owners = [weight.cell.owner for weight, _ in pairs]
    members = [
        [weight for each, (weight, _) in zip(sets, pairs, strict=True) if each.group == index]
        for index in range(len(optimizer.param_groups))
    ]
    clone = clones.clone_of(optimizer, cls, members, {weight: state for weight, state in pairs if state})
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), recorder:
            call(clone)
    except Exception as error:
        raise _located(error) from None
    has_other_keys = not all(isinstance(key, Weight | str) for key in clone.state)
    if has_other_keys or _holds_stand_ins(clones.settings(clone), recorder):
        raise UnfusableError("keeps values of its parameters outside their own state")
    shown = Known()
    for each, (weight, _), owner in zip(sets, pairs, owners, strict=True):
        assert owner
        shown |= _outcome(each, weight, owner, clone.state.get(weight, {}), recorder)
    return sets, clone, shown
