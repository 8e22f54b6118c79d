"""llm-foundry's two Lions that react to outliers, each tensor to its own."""

import math

from ravine import rules
from ravine._rules.lion import scale_by_lion
from ravine.rules import Expr, Step, at_least, at_most, average, norm, option, total, where

_HISTORY, _DELAY = 1000, 500
_THRESHOLD = option(5.0, "A norm is an outlier above this multiple of its earlier mean.", "(0, inf)")


def _ages(x: Step, length: int) -> Expr:
    """How many steps ago each entry of a ring was written; 0 for the one that this step takes."""
    age = (x.count - 1) % length - x.history(length)
    return where(age < 0, age + length, age)


def _limit(x: Step, name: str, observed: Expr, age: Expr, threshold: Expr) -> Expr:
    """Records an observation, and returns the size above which it is an outlier: the threshold times
    the mean of those from 500 to 999 steps ago."""
    history = x.state(name, "squares", "history")
    x.store(name, where(age == 0, observed, history))
    baseline = total(where((age >= _DELAY) & (age < _HISTORY), history, 0))
    scale = threshold / at_most(x.count - _DELAY, _HISTORY - _DELAY)
    return where(x.count > _DELAY, baseline * scale, math.inf)


def _clip_outliers(x: Step, update: Expr, outlier_threshold: Expr = _THRESHOLD) -> Expr:
    size = norm(update)
    limit = _limit(x, "grad_norms", size, _ages(x, _HISTORY), outlier_threshold)
    x.store("clipped_batches", x.state("clipped_batches", "accumulator", "tensor") + (size > limit))
    x.grad = update * where(size > limit, limit / size, 1)
    return x.grad


def _slow_after_outliers(
    x: Step,
    update: Expr,
    betas: tuple[Expr, Expr],
    outlier_threshold: Expr = _THRESHOLD,
    timeout: Expr = option(100, "For how many steps an outlier counts.", "[0, inf)", kind=int),
    lr_penalty: Expr = option(0.707, "What each outlier multiplies the lr by.", "[0, 1]"),
    min_scale: Expr = option(1e-4, "The smallest factor to which outliers can reduce the lr.", "[0, 1]"),
    ring: int = rules.switch(lambda group: max(_HISTORY, group["timeout"] + 1)),
) -> Expr:
    size, age = norm(average(x.state("exp_avg"), update, betas[1])), _ages(x, ring)
    is_outlier = where(size > _limit(x, "moment_norms", size, age, outlier_threshold), 1, 0)
    outliers = x.state("outliers", "accumulator", "history")
    x.store("outliers", where(age == 0, is_outlier, outliers))
    recent = is_outlier + total(where((age > 0) & (age <= timeout), outliers, 0))
    x.state("lr_scale", "squares", "tensor")  # kept for loggers
    x.lr *= x.store("lr_scale", at_least(lr_penalty**recent, min_scale))
    return update


class ClipLion(
    rules.Optimizer,
    transforms=[_clip_outliers, scale_by_lion, rules.cautious],
    names="clip_lion",
    kind="lion",
    signature="lr betas weight_decay outlier_threshold",
    lr=1e-4,
    decay_scaling="schedule",
):
    """Lion that scales a tensor's gradient down to the outlier limit when its norm exceeds that limit.

    Weight decay follows Composer's convention.

    State: 4 bytes per parameter in fp32, plus 1,000 norms for each tensor.
    """


class AdaLRLion(
    rules.Optimizer,
    transforms=[_slow_after_outliers, scale_by_lion, rules.cautious],
    names="adalr_lion",
    kind="lion",
    signature="lr betas weight_decay outlier_threshold timeout lr_penalty min_scale",
    lr=1e-4,
    outlier_threshold=10.0,
    decay_scaling="schedule",
):
    """Lion that lowers a tensor's lr after outliers in the norm of its momentum.

    Each outlier in the last `timeout` steps multiplies the lr by `lr_penalty`, down to `min_scale`. Weight
    decay follows Composer's convention.

    State: 4 bytes per parameter in fp32, plus 2,000 values for each tensor.
    """
