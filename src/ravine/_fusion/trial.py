"""Runs the original beside the fused optimizer on small tensors, to catch what stand-ins cannot show."""

import contextlib
import io
import math
import random
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._compiler.roles import Role
from ravine._distributed import sharding
from ravine._fusion import clones
from ravine._fusion.kernels import Fusion
from ravine._fusion.standins import UnfusableError
from ravine._fusion.tracing import copied
from ravine._optimizer.settings import params_of

# The second is for an original that rounds its state to 16 bits, where the kernels do not.
_STEPS, _TOLERANCE, _ROUNDED_TOLERANCE = 7, 2e-3, 3e-2
_LONGEST, _SHAPES_A_GROUP = 24, 2
_PLAIN = {"state_format": "auto", "weight_rounding": "nearest", "backend": "eager", "max_grad_norm": None}


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return 0.1 * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _small(optimizer: Optimizer, param: Tensor, seed: int) -> tuple[Tensor, dict[str, Any]]:
    """A weight of noise with about the parameter's proportions, and a corner of its state."""
    long = sorted({size for size in param.shape if size > _LONGEST})
    sizes = {size: _LONGEST + 1 + index for index, size in enumerate(long)}
    weight = nn.Parameter(_noise([sizes.get(size, size) for size in param.shape], seed))
    marks = {name: x for name, x in vars(param).items() if isinstance(x, bool | int | float | str)}
    vars(weight).update(marks)
    state = {}
    for name, value in optimizer.state.get(param, {}).items():
        if isinstance(value, Tensor):
            whole: Any = value
            whole = (whole.full_tensor() if sharding.is_sharded(whole) else whole).detach()
            part = whole[tuple(slice(sizes.get(size, size)) for size in whole.shape)]
            # Another dtype than the parameter's is the optimizer's own choice, and its code may rely on it.
            value = part.to("cpu", torch.float32 if part.dtype is param.dtype else part.dtype)
        state[name] = copied(value)
    return weight, state


def _clone(optimizer: Optimizer, cls: type[Optimizer]) -> Any:
    """With two of each kind, to show a count or a sum that goes over the parameters."""
    members, state = [], dict[Tensor, Any]()
    for group in optimizer.param_groups:
        by_kind: dict[tuple[int, bool], dict[Any, Tensor]] = {}
        for param in (each for each in group["params"] if each.requires_grad):
            kind = param.ndim, bool(optimizer.state.get(param))
            by_kind.setdefault(kind, {}).setdefault(param.shape, param)
        chosen = [param for alike in by_kind.values() for param in [*alike.values()][:_SHAPES_A_GROUP] * 2]
        pairs = [_small(optimizer, param, seed) for seed, param in enumerate(chosen)]
        members.append([weight for weight, _ in pairs])
        state |= {weight: corner for weight, corner in pairs if corner}
    clone = clones.clone_of(optimizer, cls, members, state)
    for group in clone.param_groups:
        if "lr" in group and group["lr"] is not None and not group["lr"]:  # at the start of a warm-up
            group["lr"] = group.get("initial_lr") or 1e-3
    getattr(clone, "train", lambda: None)()
    return clone


def _give_gradients(clone: Optimizer, step: int) -> list[Tensor]:
    params = params_of(clone)
    for index, param in enumerate(params):
        steady, varying = _noise(param.shape, 1000 + index), _noise(param.shape, 2000 * (step + 1) + index)
        param.grad = (steady + varying) * (1 + index % 3)
    return params


def _check_close(what: str, actual: Any, expected: Any, tolerance: float, start: Any = 0) -> None:
    if isinstance(expected, dict) and isinstance(actual, dict):
        for name, value in expected.items():
            _check_close(what, actual.get(name), value, tolerance)
        return
    if not isinstance(expected, Tensor | float) or not isinstance(actual, Tensor | float):
        is_close = not isinstance(expected, int | str) or actual == expected
    else:
        actual, expected = (torch.as_tensor(each).detach().double().flatten() for each in (actual, expected))
        # Beyond fp32's rounding; a last bit can also turn the sign of an element's step.
        error = ((actual - expected).abs() - 1e-6 * expected.abs()).clamp(min=0).sort().values
        is_close = bool(error[: math.ceil(0.99 * len(error))].norm() <= tolerance * (expected - start).norm())
    if not is_close:
        guess = "perhaps from a count or a sum over all parameters"
        raise UnfusableError(f"gives another {what} than its fused form does on small tensors, {guess}")


def tried_roles(optimizer: Optimizer, cls: type[Optimizer]) -> dict[str, Role]:
    """Raises UnfusableError unless the two agree. Gives the roles that the states have shown."""
    clones.check_self_contained(optimizer)
    fusion, step, drawn = Fusion(cls, _PLAIN), clones.bare_step(cls), random.getstate()
    with (
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        fused, plain = _clone(optimizer, cls), _clone(optimizer, cls)
        start = [param.detach().double().flatten() for param in _give_gradients(plain, 0)]
        for number in range(_STEPS):
            actual, expected = _give_gradients(fused, number), _give_gradients(plain, number)
            fusion.prepare(fused, step)()
            try:
                torch.compiler.set_stance("force_eager")(step)(plain)
            except Exception as error:
                reason = f"fails on small tensors, so there is nothing to check against ({error!r})"
                raise UnfusableError(reason) from None
    if random.getstate() != drawn:
        random.setstate(drawn)
        raise UnfusableError("draws random numbers")
    is_rounded = any(dtype.itemsize == 2 for _, dtype, _ in fusion.known.values())
    tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
    for ours, theirs, first in zip(actual, expected, start, strict=True):
        _check_close("weight", ours, theirs, tolerance, first)
        for name, value in plain.state[theirs].items():
            _check_close(f"state {name!r}", fused.state[ours].get(name), value, tolerance)
    for table, original in zip(clones.settings(fused), clones.settings(plain), strict=True):
        for name, value in original.items():
            _check_close(repr(name), table.get(name), value, _TOLERANCE)
    return fusion.found_roles
