"""Records what a step does to stand-ins. Numbers become inputs, so that a schedule compiles nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ravine import _torch
from ravine._compiler.expr import Expr, Space, as_float, lift
from ravine._compiler.functions import sqrt
from ravine._fusion.operations import CONDITIONS, ELEMENT_WISE, truth
from ravine._fusion.standins import Cell, Dims, Owner, Stack, StandIn, UnfusableError

_VIEWS = {
    "view",
    "_unsafe_view",
    "_reshape_alias",
    "unsqueeze",
    "squeeze",
    "detach",
    "alias",
    "t",
    "transpose",
    "permute",
}
_FILLED = {"zeros": 0.0, "empty": 0.0, "empty_strided": 0.0, "ones": 1.0, "full": None}
_FOREACH_NAMES = {"norm": "linalg_vector_norm"} | {
    f"{name}{suffix}": f"{clamp}{suffix}"
    for name, clamp in (("maximum", "clamp_min"), ("minimum", "clamp_max"))
    for suffix in ("", "_")
}
_REDUCTIONS = {"sum", "mean", "linalg_vector_norm", "norm", "var", "std"}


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
        flat = [
            item for each in (*args, *kwargs.values()) for item in (each if type(each) is list else [each])
        ]
        if any(isinstance(each, Stack) for each in flat):
            return self._on_items(name, func, args, kwargs)
        if any(isinstance(each, StandIn) for each in flat):
            return self._record(name, func, args, dict(kwargs))
        if name in _FILLED and math.prod(args[0]) != 1:
            return self._filled(
                name, args, kwargs, args[0], torch.get_default_dtype(), torch.device("cpu"), None
            )
        return func(*args, **kwargs)

    def _each(self, name: str, args: Any, kwargs: Any) -> Any:
        function = getattr(torch.ops.aten, _FOREACH_NAMES.get(name, name))
        count, results = next(len(each) for each in args if isinstance(each, list)), []
        with self:
            for index in range(count):
                own = [each[index] if isinstance(each, list) else each for each in args]
                factor = {"value": own.pop()} if name.startswith("addc") and len(own) == 4 else {}
                results.append(function(*own, **factor, **kwargs))
        return None if name.endswith("_") else results

    def _stack(self, tensors: Sequence[Tensor]) -> Stack:
        """It copies, as torch does."""
        if any(each.numel() != 1 for each in tensors):
            raise UnfusableError("joins tensors")
        cells = (
            replace(each.cell) if isinstance(each, StandIn) else Cell(self._value(each), None, None)
            for each in tensors
        )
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
        own = (_torch.tree_map(functools.partial(item, index), both) for index in range(count))
        results = [self._record(name, func, *each) for each in own]
        return Stack.of(results) if target is None else target

    def _filled(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        like: Cell | None,
    ) -> StandIn:
        value = _FILLED[name]
        cell = Cell(
            self._value(args[-1]) if value is None else lift(value),
            like.owner if like else None,
            like.dims if like else None,
        )
        return StandIn(cell, shape, kwargs.get("dtype") or dtype, kwargs.get("device") or device)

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
            if name.startswith("new_") and math.prod(args[1]) == 1:  # perhaps a count, to be read on the host
                return torch.full(
                    args[1],
                    args[2] if kind == "full" else _FILLED[kind] or 0,
                    dtype=kwargs.get("dtype") or first.dtype,
                )
            is_like = name.endswith("_like")
            return self._filled(
                kind,
                args,
                kwargs,
                first.shape if is_like else args[1],
                first.dtype,
                first.device,
                first.cell if is_like else None,
            )
        result = self._result(name, func, args, kwargs)
        return result if target is None else self._write(target, result)

    def _result(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> StandIn:
        first = args[0]
        if name in ("clone", "_to_copy"):
            return self._cast(first, kwargs.get("dtype") or first.dtype)
        if name in _REDUCTIONS:
            stated = (
                dict(zip((each.name for each in _torch.schema_of(func).arguments), args, strict=False))
                | kwargs
            )
            return self._reduction(name, first, stated)
        if name in ("stack", "cat") and all(each.ndim == (name == "cat") for each in first):
            return self._stack(first)
        if name == "expand":
            shape = func(torch.empty(first.shape, device="meta"), *args[1:]).shape
            return StandIn(
                Cell(first.cell.value, *_together([first], shape)), shape, first.dtype, first.device
            )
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
        x = args[0]
        if name in ("detach", "alias"):
            return x.viewed(x.shape)  # type: ignore[no-any-return]
        view = func(torch.empty(x.shape, device="meta"), *args[1:])
        if not view.is_contiguous():
            raise UnfusableError("transposes a tensor")
        if x.cell.dims is None and x.cell.owner:
            x.cell.dims = x.cell.owner.dims_of(x.shape)
        return x.viewed(view.shape)  # type: ignore[no-any-return]

    def _element_wise(self, name: str, args: Any, kwargs: dict[str, Any]) -> StandIn:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, StandIn)]
        values = list(map(self._value, args))
        if (
            name == "pow"
            and isinstance(args[1], int | float)
            and args[1] in (-2, -1, -0.5, 0.25, 0.5, 1, 1.5, 2, 3, 4)
        ):
            values[1] = lift(args[1])
        value = ELEMENT_WISE[name](*values, **{key: self._value(each) for key, each in kwargs.items()})
        shapes = [each.shape for each in args if isinstance(each, Tensor)]
        shape = shapes[0] if shapes.count(shapes[0]) == len(shapes) else _broadcast(shapes)
        floats = (
            each.dtype
            for each in sorted(tensors, key=lambda each: (not each.ndim, -each.dtype.itemsize))
            if each.dtype.is_floating_point
        )
        if (
            all(each.dtype is torch.bool for each in args if isinstance(each, Tensor))
            and name in ("add", "mul")
            and len(tensors) == 2
        ):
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
        kept = tuple(
            each
            for dim, own in enumerate(Cell(x.cell.value, owner, dims).spread(x.shape))
            if dim not in summed
            for each in own
        )
        count = math.prod(size for dim, size in enumerate(x.shape) if dim in summed)

        def total(value: Expr) -> Expr:
            return (
                value
                if kept == dims
                else Expr("total", (value,), value=(owner.space(dims), owner.space(kept)), space=Space.TENSOR)
            )

        value = _reduced(name, lift(as_float(x.cell.value)), total, count, stated)
        shape = [
            1 if dim in summed else size
            for dim, size in enumerate(x.shape)
            if stated.get("keepdim") or dim not in summed
        ]
        return StandIn(
            Cell(value, owner, kept),
            shape,
            stated.get("dtype") or (x.dtype if x.dtype.is_floating_point else torch.float32),
            x.device,
        )


def _reduced(name: str, x: Expr, total: Callable[[Expr], Expr], count: int, stated: dict[str, Any]) -> Expr:
    if name in ("sum", "mean"):
        return total(x) if name == "sum" else total(x) / number(count)
    if name in ("var", "std"):
        correction = stated.get("correction", stated.get("unbiased"))
        variance = total((x - total(x) / number(count)) ** 2) / number(
            count - (1 if correction is None else correction)
        )
        return variance if name == "var" else sqrt(variance)
    order: float | None = stated.get("ord", stated.get("p"))
    if order is None or order == 2:
        return sqrt(total(x * x))
    if not 0 < order < math.inf:
        raise UnfusableError(f"takes a norm of order {order}")
    return total(abs(x) ** order) ** (1 / order)


def _broadcast(shapes: Sequence[Sequence[int]]) -> list[int]:
    ndim = max(map(len, shapes))
    columns = zip(*([1] * (ndim - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [next((size for size in sizes if size != 1), 1) for sizes in columns]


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
    for each in known:
        for place, own in enumerate(each.cell.spread(each.shape), len(shape) - each.ndim):
            if own and covered[place] not in ((), own):
                raise UnfusableError("combines a tensor's rows with its columns")
            covered[place] = own or covered[place]
    if any(size != 1 and not own for size, own in zip(shape, covered, strict=True)):
        return owner, owner.dims_of(shape)
    dims = tuple(dim for own in covered for dim in own)
    if list(dims) != sorted(set(dims)):
        raise UnfusableError("transposes a tensor")
    return owner, dims
