"""The sizes of an optimizer's weights, updates and gradients, read from its state."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ravine._optimizer.optimizer import RuleOptimizer

# Before this, Adam's averages show little but the first gradients.
SETTLED_STEPS = 30


@dataclass(frozen=True)
class Measured:
    """Each is None where the optimizer does not show it. "Typical" is the median over matrices."""

    weight_rms: float | None = None
    # Of Adam's m / sqrt(v), before lr.
    update_rms: float | None = None
    gradient_rms: float | None = None
    # The norm over all tensors, after any clipping.
    gradient_norm: float | None = None
    steps: int = 0
    has_run: bool = False


@dataclass(frozen=True)
class _TensorSizes:
    is_matrix: bool
    weight_rms: float
    update_rms: float
    gradient_rms: float
    gradient_squares: float
    steps: int


def trainable(group: Mapping[str, Any]) -> list[Tensor]:
    return [param for param in group["params"] if param.requires_grad and param.numel()]


@torch.no_grad()
def measure(optimizer: Optimizer) -> Measured:
    placed = [(group, param) for group in optimizer.param_groups for param in trainable(group)]
    sizes = [_measure_tensor(optimizer, group, param) for group, param in placed if not param.is_meta]
    if not all(math.isfinite(each.weight_rms + each.update_rms + each.gradient_squares) for each in sizes):
        raise ValueError(
            "The optimizer's weights, gradients or state hold NaN or Inf. "
            "Translate from a healthy run, or before the first step."
        )
    matrices = [each for each in sizes if each.is_matrix] or sizes
    steps = max((each.steps for each in sizes), default=0)
    has_run = steps >= SETTLED_STEPS
    return Measured(
        weight_rms=_typical(each.weight_rms for each in matrices),
        update_rms=_typical(each.update_rms for each in matrices) if has_run else None,
        gradient_rms=_typical(each.gradient_rms for each in matrices),
        gradient_norm=math.sqrt(sum(each.gradient_squares for each in sizes)) or None if has_run else None,
        steps=steps,
        has_run=has_run,
    )


def _typical(values: Iterable[float]) -> float | None:
    positive = [value for value in values if value > 0]
    return median(positive) if positive else None


def _rms(tensor: Tensor) -> float:
    return _norm(tensor.coalesce().values() if tensor.is_sparse else tensor) / math.sqrt(tensor.numel())


def _norm(tensor: Tensor) -> float:
    norm = torch.linalg.vector_norm(tensor.float() if tensor.element_size() < 4 else tensor)
    # A sharded tensor's norm is complete only once the ranks have combined theirs.
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _measure_tensor(optimizer: Optimizer, group: Mapping[str, Any], param: Tensor) -> _TensorSizes:
    state = optimizer.state.get(param, {})
    steps = int(state.get("step", group.get("step", group.get("k", 0)))) if state else 0
    if state and isinstance(optimizer, RuleOptimizer):
        state = optimizer._decoded_state(param)
    moments = {
        key: value.float()
        for key, value in state.items()
        if type(value) is type(param.data) and value.is_floating_point() and value.shape == param.shape
    }
    update_rms = 0.0
    if steps and "exp_avg_sq" in moments and "betas" in group:
        beta1, beta2 = map(float, group["betas"][:2])
        root = (moments["exp_avg_sq"] / (1 - beta2**steps or 1)).sqrt()
        # Prodigy's moments are those of the gradient times its step size.
        scale = float(group["d"]) if "p0" in state else 1.0
        gradient_rms = _rms(root) / scale
        if "exp_avg" in moments and "d" not in group:
            # Rows that never had a gradient, as in an embedding, say nothing about the size of a step.
            moved = _norm((root > 0).float())
            ratio = _norm(moments["exp_avg"] / (root + 1e-12)) / (1 - beta1**steps or 1)
            update_rms = ratio / moved if moved else 0.0
    elif "momentum_buffer" in moments and "dampening" in group:
        gradient_rms = _rms(moments["momentum_buffer"]) * math.sqrt(max(1 - group["momentum"] ** 2, 0))
    else:
        gradient_rms = 0.0 if param.grad is None else _rms(param.grad)
    squares = gradient_rms**2 * param.numel()
    return _TensorSizes(param.ndim > 1, _rms(param), update_rms, gradient_rms, squares, steps)
