"""Checks for a rule that was written with `ravine.rules`."""

import copy
import functools
import io
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine import rules

__all__ = ["check"]

_Build = Callable[..., Any]
# Two matrices that can be quantized, a vector and a stack of matrices.
_SHAPES = ((64, 96), (96, 128), (37,), (2, 17, 19))
_BEFORE, _AFTER = range(6), range(6, 12)


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _train(optimizer: Optimizer, steps: Iterable[int], scale: float = 1.0) -> Tensor:
    """On gradients that are a fixed direction plus noise. Returns all weights as one vector."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    getattr(optimizer, "train", lambda: None)()
    for step in steps:
        for index, param in enumerate(params):
            grad = _noise(param.shape, 1 + index) + _noise(param.shape, 100 * (step + 1) + index)
            param.grad = (scale * grad).to(param.dtype)
        optimizer.step()
    return torch.cat([param.detach().double().flatten() for param in params])


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


class _Cases:
    def __init__(
        self, ours: _Build, theirs: _Build | None, shapes: Sequence[Sequence[int]], tolerance: float
    ) -> None:
        self._ours, self._theirs, self._shapes, self._tolerance = ours, theirs, shapes, tolerance

    def _weights(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [nn.Parameter(_noise(shape, 0).to(dtype)) for shape in self._shapes]

    def _new(self, **options: Any) -> Any:
        return self._ours(self._weights(), **options)

    def _follows(self, runs: Iterable[Tensor], tolerance: float | None = None) -> None:
        actual, expected = runs
        moved = (expected - torch.cat([each.detach().flatten() for each in self._weights()])).norm()
        # A last bit can turn the sign of one element's step.
        error = (actual - expected).abs().sort().values[: math.ceil(0.999 * len(actual))].norm()
        _require(moved > 0, "no weight moved")
        allowed = (tolerance or self._tolerance) * moved
        _require(error <= allowed, f"off by {error / moved:.2g} of the distance moved")

    def _resumed(self, build: _Build, source: Optimizer, **options: Any) -> Any:
        torch.save(source.state_dict(), file := io.BytesIO())
        optimizer = build(copy.deepcopy(source.param_groups[0]["params"]), **options)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return optimizer

    def agrees_with_the_reference(self) -> None:
        if self._theirs:
            self._follows(_train(build(self._weights()), range(12)) for build in (self._ours, self._theirs))

    def continues_the_references_checkpoint(self) -> None:
        if self._theirs and self._new()._rule.reference:
            _train(theirs := self._theirs(self._weights()), _BEFORE)
            self._follows([_train(self._resumed(self._ours, theirs), _AFTER), _train(theirs, _AFTER)])

    def back_ends_agree(self) -> None:
        self._follows(_train(self._new(backend=name), _BEFORE) for name in ("auto", "eager"))

    def resumes_exactly_in_every_format(self) -> None:
        for name in ("fp32", "bf16", "8bit", "4bit"):
            _train(first := self._ours(self._weights(torch.bfloat16), state_format=name), _BEFORE)
            second = self._resumed(self._ours, first, state_format=name)
            is_exact = _train(second, _AFTER).equal(_train(first, _AFTER))
            _require(is_exact, f"the weights differ with {name} state")

    def quantized_state_follows_fp32(self) -> None:
        runs = (_train(self._new(state_format=name), range(12)) for name in ("8bit", "fp32"))
        self._follows(runs, tolerance=0.25)

    def stays_finite(self) -> None:
        for scale in (0, 1e-25, 1e4):
            zeros = [nn.Parameter(torch.zeros(shape)) for shape in ((4, 8), (0, 8), ())]
            weights = _train(self._ours([*self._weights(), *zeros]), _BEFORE, scale)
            _require(weights.isfinite().all(), f"not with gradients of size {scale:g}")

    def shows_a_nan_gradient(self) -> None:
        _require(not _train(self._new(), _BEFORE, math.nan).isfinite().all(), "the weights hide it")

    def lr_0_freezes_the_weights(self) -> None:
        before = _train(optimizer := self._new(), _BEFORE)
        optimizer.param_groups[0]["lr"] = 0.0
        _require(_train(optimizer, _AFTER).equal(before), "they moved")

    def skips_a_parameter_without_a_gradient(self) -> None:
        optimizer, idle = self._new(), nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [idle]})
        optimizer.register_step_pre_hook(lambda *_: setattr(idle, "grad", None))
        actual = _train(optimizer, _BEFORE)
        _require((idle == 1).all(), "it moved")
        self._follows([actual[:-3], _train(self._new(), _BEFORE)])


def check(
    cls: Callable[..., Optimizer],
    reference: Callable[..., Optimizer] | None = None,
    *,
    shapes: Sequence[Sequence[int]] = _SHAPES,
    tolerance: float = 1e-3,
    **options: Any,
) -> None:
    """Tests an optimizer on the cases in which optimizers commonly go wrong.

    Args:
        cls: A class made with `ravine.rules`.
        reference: An independent implementation, whose steps it must match.
        shapes: The shapes of the test parameters.
        tolerance: The largest error allowed, as a fraction of the distance that the weights move.
        options: Passed to both constructors. Give each a value other than its default.

    Raises:
        AssertionError: Lists each case that failed.

    Example:
        >>> ravine.testing.check(ravine.RMSprop, reference=torch.optim.RMSprop, lr=3e-3, momentum=0.5)
    """
    if not (isinstance(cls, type) and issubclass(cls, rules.Optimizer)):
        raise TypeError(f"check takes a class made with ravine.rules, not {cls!r}.")
    ours, theirs = functools.partial(cls, **options), reference and functools.partial(reference, **options)
    cases, faults = _Cases(ours, theirs, shapes, tolerance), []
    for name in (name for name in vars(_Cases) if not name.startswith("_")):
        try:
            getattr(cases, name)()
        except AssertionError as fault:
            faults.append(f"  {name.replace('_', ' ')}: {fault}")
    _require(not faults, "\n".join([f"{cls.__name__} fails these checks:", *faults]))
