"""Records what a step does to stand-ins. Numbers become inputs, so that a schedule compiles nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine import _torch
from ravine._compiler.expr import Expr, Space, as_float, lift
from ravine._compiler.functions import sqrt
from ravine._fusion.operations import CONDITIONS, ELEMENT_WISE, truth
from ravine._fusion.standins import Cell, Dims, Owner, Stack, StandIn, UnfusableError

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze"}
_VIEWS = _RESHAPES | {"detach", "alias", "t", "transpose", "permute"}
_FILLED = {"zeros": 0.0, "empty": 0.0, "empty_strided": 0.0, "ones": 1.0, "full": None}
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}
_FOREACH_NAMES = _CLAMPS | {"norm": "linalg_vector_norm"}
_REDUCTIONS = {"sum", "mean", "linalg_vector_norm", "norm", "var", "std"}
_CONSTANT_POWERS = (-2, -1, -0.5, 0.25, 0.5, 1, 1.5, 2, 3, 4)


def number(value: float) -> Expr:
    return Expr("number", value=float(value))


class Recorder(_torch.DispatchMode):
    """Tensors of one element that depend on no stand-in, such as step counts, stay real."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Real tensors that a stand-in's value has been written to, and what they are from then on.
        self._promoted: dict[int, tuple[Tensor, StandIn]] = {}

    def current(self, value: Any) -> Any:
        return self._promoted[id(value)][1] if id(value) in self._promoted else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnfusableError(f"draws random numbers with {name}")
        if name.startswith("_foreach_"):
            return self._each(name.removeprefix("_foreach_"), args, kwargs)
        if self._promoted:
            args, kwargs = _torch.tree_map(self.current, (args, kwargs))
        flat = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) is list else [arg])]
        if any(isinstance(item, Stack) for item in flat):
            return self._on_items(name, func, args, kwargs)
        if any(isinstance(item, StandIn) for item in flat):
            return self._record(name, func, args, dict(kwargs))
        if name in _FILLED and math.prod(args[0]) != 1:
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            device = kwargs.get("device") or torch.device("cpu")
            return StandIn(Cell(self._filling(name, args)), args[0], dtype, device)
        return func(*args, **kwargs)

    def _each(self, name: str, args: Any, kwargs: Any) -> Any:
        function = getattr(torch.ops.aten, _FOREACH_NAMES.get(name, name))
        count, results = next(len(each) for each in args if isinstance(each, list)), []
        with self:
            for index in range(count):
                items = [arg[index] if isinstance(arg, list) else arg for arg in args]
                factor = {"value": items.pop()} if name.startswith("addc") and len(items) == 4 else {}
                results.append(function(*items, **factor, **kwargs))
        return None if name.endswith("_") else results

    def _stack(self, tensors: Sequence[Tensor]) -> Stack:
        """It copies, as torch does."""
        if any(each.numel() != 1 for each in tensors):
            raise UnfusableError("joins tensors")
        cells = (replace(x.cell) if isinstance(x, StandIn) else Cell(self._value(x)) for x in tensors)
        return Stack.of([StandIn(cell, (), tensors[0].dtype, tensors[0].device) for cell in cells])

    def _on_items(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        first = args[0]
        if name == "unbind" or (name == "split" and args[1] == 1):
            return [item.viewed((1,) * (name == "split")) for item in first.items]
        if name == "select":
            return first.items[args[2]].viewed(())
        if name.removesuffix("_") not in (*ELEMENT_WISE, "clone", "_to_copy", "detach"):
            raise UnfusableError(f"combines values of several parameters with {name}")
        target = first if name.endswith("_") else kwargs.get("out")
        count = next(each.shape[0] for each in (*args, target) if isinstance(each, Stack))

        def spread(each: Any) -> Any:
            if not isinstance(each, Tensor) or isinstance(each, StandIn) or each.shape != (count,):
                return each
            stack = self._stack(each.unbind())
            if each is target:
                self._promoted[id(each)] = each, stack
            return stack

        def item(index: int, each: Any) -> Any:
            if isinstance(each, Tensor) and not isinstance(each, Stack) and each.numel() != 1:
                raise UnfusableError("combines values of several parameters")
            return each.items[index] if isinstance(each, Stack) else each

        both = _torch.tree_map(spread, (args, kwargs))
        calls = (_torch.tree_map(functools.partial(item, index), both) for index in range(count))
        results = [self._record(name, func, *arguments) for arguments in calls]
        return Stack.of(results) if target is None else target

    def _filling(self, name: str, args: Any) -> Any:
        return self._value(args[-1]) if (value := _FILLED[name]) is None else lift(value)

    def _value(self, x: Any) -> Any:
        if isinstance(x, StandIn):
            return x.cell.value
        if isinstance(x, Tensor) and x.numel() != 1:
            raise UnfusableError(f"uses a tensor of shape {tuple(x.shape)} that is not in its state")
        return number(x.item() if isinstance(x, Tensor) else x) if isinstance(x, Tensor | int | float) else x

    def _record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first, target = args[0], kwargs.pop("out", None)
        if name.endswith("_"):
            name, target = name[:-1], first
        if name in _VIEWS and target is None:
            return self._view(name, func, args)
        if name == "_local_scalar_dense":
            raise UnfusableError("reads a tensor's value on the host")
        if (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLED:
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if name.endswith("_like"):
                cell = replace(first.cell, value=self._filling(kind, args))
                return StandIn(cell, first.shape, dtype, device)
            if name.startswith("new_") and math.prod(args[1]) == 1:  # perhaps a count, to be read on the host
                return torch.full(args[1], args[2] if kind == "full" else _FILLED[kind] or 0, dtype=dtype)
            return StandIn(Cell(self._filling(kind, args)), args[1], dtype, device)
        result = self._result(name, func, args, kwargs)
        return result if target is None else self._write(target, result)

    def _result(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> StandIn:
        first = args[0]
        if name in ("clone", "_to_copy"):
            return self._cast(first, kwargs.get("dtype") or first.dtype)
        if name in _REDUCTIONS:
            names = (argument.name for argument in _torch.schema_of(func).arguments)
            return self._reduction(name, first, dict(zip(names, args, strict=False)) | kwargs)
        if name in ("stack", "cat") and all(each.ndim == (name == "cat") for each in first):
            return self._stack(first)
        if name == "expand":
            shape = func(torch.empty(first.shape, device="meta"), *args[1:]).shape
            cell = Cell(first.cell.value, *_together([first], shape))
            return StandIn(cell, shape, first.dtype, first.device)
        if name in ("dot", "vdot"):
            return self._reduction("sum", self._element_wise("mul", args, {}), {})
        if name in ("mm", "bmm") and first.shape[-1] == 1:
            name = "mul"
        if name not in ELEMENT_WISE:
            raise UnfusableError(f"calls {name}, which no kernel has")
        return self._element_wise(name, args, kwargs)

    def _cast(self, x: StandIn, dtype: torch.dtype) -> StandIn:
        """Between floats it changes nothing, since the kernels work in fp32."""
        if x.dtype.is_floating_point and not (dtype.is_floating_point or dtype is torch.bool):
            raise UnfusableError(f"rounds to {dtype}")
        value = truth(x.cell.value) if dtype is torch.bool else lift(as_float(x.cell.value))
        return StandIn(Cell(value, x.cell.owner, x.cell.dims), x.shape, dtype, x.device)

    def _view(self, name: str, func: Any, args: Any) -> StandIn:
        x: StandIn = args[0]
        if name in ("detach", "alias"):
            return x.viewed(x.shape)
        view = func(torch.empty(x.shape, device="meta"), *args[1:])
        if not view.is_contiguous():
            raise UnfusableError("transposes a tensor")
        if x.cell.dims is None and x.cell.owner:
            x.cell.dims = x.cell.owner.dims_of(x.shape)
        return x.viewed(view.shape)

    def _element_wise(self, name: str, args: Any, kwargs: dict[str, Any]) -> StandIn:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, StandIn)]
        values = list(map(self._value, args))
        if name == "pow" and isinstance(args[1], int | float) and args[1] in _CONSTANT_POWERS:
            values[1] = lift(args[1])
        value = ELEMENT_WISE[name](*values, **{key: self._value(each) for key, each in kwargs.items()})
        operands = [arg for arg in args if isinstance(arg, Tensor)]
        shapes = [operand.shape for operand in operands]
        shape = shapes[0] if shapes.count(shapes[0]) == len(shapes) else np.broadcast_shapes(*shapes)
        by_precedence = sorted(tensors, key=lambda tensor: (not tensor.ndim, -tensor.dtype.itemsize))
        floats = (tensor.dtype for tensor in by_precedence if tensor.dtype.is_floating_point)
        if name in ("add", "mul") and len(tensors) == 2 and all(x.dtype is torch.bool for x in operands):
            value = truth(value)
        dtype = torch.bool if name in CONDITIONS or value.kind == "bool" else next(floats, torch.float32)
        return StandIn(Cell(value, *_together(tensors, shape)), shape, dtype, tensors[0].device)

    def _write(self, target: Tensor, result: StandIn) -> Tensor:
        result = self._cast(result, target.dtype)
        if not isinstance(target, StandIn):
            self._promoted[id(target)] = target, result.viewed(target.shape)
        else:
            owner, dims = _together([target, result], target.shape)
            target.cell.value, target.cell.owner, target.cell.dims = result.cell.value, owner, dims
        return target

    def _reduction(self, name: str, x: StandIn, stated: dict[str, Any]) -> StandIn:
        owner, dims = _together([x], x.shape)
        if owner is None or dims is None:
            raise UnfusableError(f"takes the {name} of a tensor that belongs to no parameter")
        summed = {dim % max(x.ndim, 1) for dim in stated.get("dim") or range(x.ndim)}
        spread = Cell(x.cell.value, owner, dims).spread(x.shape)
        kept = tuple(dim for place, covered in enumerate(spread) if place not in summed for dim in covered)
        count = math.prod(size for dim, size in enumerate(x.shape) if dim in summed)

        def total(value: Expr) -> Expr:
            if kept == dims:
                return value
            return Expr("total", (value,), value=(owner.space(dims), owner.space(kept)), space=Space.TENSOR)

        value = _reduced(name, lift(as_float(x.cell.value)), total, count, stated)
        left = [dim for dim in range(x.ndim) if stated.get("keepdim") or dim not in summed]
        shape = [1 if dim in summed else x.shape[dim] for dim in left]
        dtype = stated.get("dtype") or (x.dtype if x.dtype.is_floating_point else torch.float32)
        return StandIn(Cell(value, owner, kept), shape, dtype, x.device)


def _reduced(name: str, x: Expr, total: Callable[[Expr], Expr], count: int, stated: dict[str, Any]) -> Expr:
    if name in ("sum", "mean"):
        return total(x) if name == "sum" else total(x) / number(count)
    if name in ("var", "std"):
        correction = stated.get("correction", stated.get("unbiased"))
        freedom = count - (1 if correction is None else correction)
        variance = total((x - total(x) / number(count)) ** 2) / number(freedom)
        return variance if name == "var" else sqrt(variance)
    order: float | None = stated.get("ord", stated.get("p"))
    if order is None or order == 2:
        return sqrt(total(x * x))
    if not 0 < order < math.inf:
        raise UnfusableError(f"takes a norm of order {order}")
    return total(abs(x) ** order) ** (1 / order)


def _together(tensors: Sequence[StandIn], shape: Sequence[int]) -> tuple[Owner | None, Dims]:
    """Whose an element-wise result of these is, and which of that parameter's dimensions it runs over."""
    owners = {each.cell.owner for each in tensors} - {None}
    if len(owners) > 1:
        raise UnfusableError("combines values of several parameters")
    if (owner := next(iter(owners), None)) is None:
        return None, None
    known = [each for each in tensors if each.cell.dims is not None]
    if known and all(each.cell.dims == known[0].cell.dims and each.shape == tuple(shape) for each in known):
        return owner, known[0].cell.dims
    covered: list[tuple[int, ...]] = [()] * len(shape)
    for tensor in known:
        for place, run in enumerate(tensor.cell.spread(tensor.shape), len(shape) - tensor.ndim):
            if run and covered[place] not in ((), run):
                raise UnfusableError("combines a tensor's rows with its columns")
            covered[place] = run or covered[place]
    if any(size != 1 and not run for size, run in zip(shape, covered, strict=True)):
        return owner, owner.dims_of(shape)
    dims = tuple(dim for run in covered for dim in run)
    if list(dims) != sorted(set(dims)):
        raise UnfusableError("transposes a tensor")
    return owner, dims
