"""Repeats a step of a ravine optimizer in fp64, on a reference that holds one tensor or its first rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer

from ravine._advice.doctor.history import Replayed
from ravine._advice.doctor.sampling import Probe
from ravine._compiler.expr import Space
from ravine._distributed.sharding import is_sharded
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.steps import step_alone
from ravine._runtime.saved_form import others, packed
from ravine._runtime.store import decoded

FIRST_REPLAY, SHORTEST_WAIT, STEPS_PER_WAIT = 8, 256, 8
SLICE_SIZE, LARGEST_WHOLE, MODEL_PER_WHOLE = 2**13, 2**20, 64
# Of the update. Muon's direction passes through bf16, in the reference as well.
TOLERANCE, BF16_TOLERANCE = 0.02, 0.2


def _wide(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole.detach().to("cpu").to(torch.float64, memory_format=torch.contiguous_format, copy=True)


class Replay:
    """Made just before a step. `rows` limits it to the first rows, for a rule that treats elements alone."""

    def __init__(self, optimizer: RuleOptimizer, probe: Probe, rows: int | None) -> None:
        param = probe.param
        self._optimizer, self._probe, self._rows = optimizer, probe, rows
        self._live_group, rule = optimizer._group_of(param), optimizer._rule
        self._group = rule.plain(self._live_group) | {"max_grad_norm": None}
        layout = rule.layout(self._part(param), self._group)
        self._uses_torch_code = layout.program.has_transforms
        saved = packed(optimizer.state[param])
        saved = {key: self._part(saved[key]) for key in saved.keys() - {"step", *others(saved, layout)}}
        self._state: dict[str, Any] = {name: _wide(decoded(saved, name, layout)) for name in layout.states}
        self._state["step"] = int(optimizer.state[param]["step"])
        self._before = _wide(self._part(param))
        self._grad = _wide(self._part(param.grad)) * _clip_factor(optimizer)
        self._expected: Tensor | None = None

    def _part(self, tensor: Any) -> Any:
        return tensor if self._rows is None else tensor.detach()[: self._rows]

    def _run_reference(self) -> Tensor:
        rule, weight = self._optimizer._rule, self._before.clone()
        weight.grad, moved_on = self._grad, rule.plain(self._live_group)
        group = self._group | {"backend": "eager", "state_format": "auto"}
        # Running values come from all tensors together, so the reference is told them.
        step_alone(rule, group, weight, self._state, {name: moved_on[name] for name in rule.running})
        return weight

    def compare(self, step: int) -> Replayed | None:
        """Called after the step. None if the step itself is not finite."""
        if self._expected is None:
            self._expected = self._run_reference()
        actual, expected = _wide(self._part(self._probe.param)), self._expected
        update, error = expected - self._before, actual - expected
        size = float(update.square().mean().sqrt())
        if not math.isfinite(size):
            return None
        limits = torch.finfo(self._probe.param.dtype)
        spacing = limits.eps * torch.maximum(self._before.abs(), expected.abs()).clamp(min=limits.tiny)
        tolerance = BF16_TOLERANCE if self._uses_torch_code else TOLERANCE
        allowed = 2 * spacing + tolerance * (update.abs() + size)
        # Rounding can turn the sign in Lion's step for an element here and there.
        misplaced = int((~(error.abs() <= allowed)).sum())
        is_wrong = misplaced > max(2, error.numel() / 100) or misplaced == error.numel()
        is_stochastic = limits.bits == 16 and self._group["weight_rounding"] == "stochastic"
        if is_stochastic or self._uses_torch_code:
            # A wrong length hides in each element's rounding or tolerance, but not in the average.
            rounding = 3 * (update * spacing).norm() if is_stochastic else (update * spacing).abs().sum()
            # Another device multiplies in another precision than the reference, which can change the length.
            share = 2 * (TOLERANCE if self._probe.param.is_cpu else tolerance)
            drift = abs(float((error * update).sum()))
            is_wrong |= drift > float(rounding) + share * float(update.square().sum())
        return Replayed(step, self._probe.layer.name, size, float(error.square().mean().sqrt()), is_wrong)


def _clip_factor(optimizer: Optimizer) -> float:
    limit = optimizer.param_groups[0]["max_grad_norm"]
    if limit is None:
        return 1.0
    grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
    dense = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads if grad is not None)
    norms = (vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in dense)
    return 1 / max(1.0, math.hypot(*(float(_wide(norm)) for norm in norms)) / float(limit))


class Replayer:
    """Picks the steps to replay, and a different tensor each time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._due, self._done = FIRST_REPLAY, 0

    def begin(self, steps: int, probes: Sequence[Probe]) -> Replay | None:
        optimizer = self._optimizer
        if steps < self._due or not isinstance(optimizer, RuleOptimizer):
            return None
        self._due = steps + min(3 * steps, max(SHORTEST_WAIT, steps // STEPS_PER_WAIT))
        weights = sum(probe.layer.size for probe in probes)
        whole = min(LARGEST_WHOLE, max(2 * SLICE_SIZE, weights // MODEL_PER_WHOLE))
        stepping = [
            probe
            for probe in probes
            if probe.param.grad is not None
            and not probe.param.grad.is_sparse
            and not probe.param.is_complex()
            and "step" in optimizer.state.get(probe.param, ())
            # A basis that is found in fp64 may be another, and no less right.
            and not optimizer._layout(probe.param).program.has_matrix_state
        ]
        # Matrices come first: they hold most weights, and only they have quantized state.
        stepping.sort(key=lambda probe: not probe.layer.is_matrix)
        turn = self._done % max(1, len(stepping))
        for skipped, probe in enumerate(stepping[turn:] + stepping[:turn]):
            rows = _rows_to_replay(optimizer, probe)
            if probe.layer.size // (1 if rows is None else len(probe.param)) * (rows or 1) <= whole:
                self._done += skipped + 1
                return Replay(optimizer, probe, rows)
        return None


def _rows_to_replay(optimizer: RuleOptimizer, probe: Probe) -> int | None:
    """None where only the whole tensor will do."""
    if probe.layer.size <= SLICE_SIZE or probe.sharded:
        return None
    group = optimizer._group_of(probe.param) | {"max_grad_norm": None}
    program = optimizer._rule.layout(probe.param, group).program
    only_reports = set(program.scratch) <= set(program.reports.values())
    is_elementwise = only_reports and all(array.space is Space.ELEMENTS for array in program.arrays)
    return math.ceil(SLICE_SIZE * len(probe.param) / probe.layer.size) if is_elementwise else None
