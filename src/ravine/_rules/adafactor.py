"""Adafactor."""

from typing import Any

from ravine import rules
from ravine._rules.shared import CAUTION, unless_frozen
from ravine.rules import Expr, Step, at_least, at_most, mean, option, rms, sqrt

_PEAK_RELATIVE_STEP = 1e-2
_FLATTEN = "Factors a convolution as one matrix, with a row for each output channel, rather than each filter."


def flattened(x: Step, update: Expr, flatten: bool = option(False, _FLATTEN, added_later=True)) -> Expr:
    if flatten:
        x.flatten()
    return update


def over_factored_root(x: Step, value: Expr, name: str, squares: Expr, beta: Expr) -> Expr:
    """Divides by the root of an average of squares that has rank one: a matrix keeps its rows and columns."""
    rows = x.average(f"{name}_row", mean(squares, "row"), beta, "squares", "row")
    columns = x.average(f"{name}_col", mean(squares, "column"), beta, "squares", "column")
    # Two roots, not the root of a ratio: an unused row's 1e-30 over a large mean would underflow.
    return value * (sqrt(mean(rows, "matrix")) / sqrt(rows)) * (1 / sqrt(columns))


def over_root(x: Step, grad: Expr, squares: Expr, beta: Expr) -> Expr:
    if x.is_matrix:
        return over_factored_root(x, grad, "exp_avg_sq", squares, beta)
    return grad / sqrt(x.average("exp_avg_sq", squares, beta, "squares"))


def _adafactor(
    x: Step,
    update: Expr,
    lr: Expr,
    eps: tuple[Expr, Expr] = option(
        (1e-30, 1e-3), "Added to g**2, and the lower limit of rms(p).", "[0, inf)"
    ),
    clip_threshold: Expr = option(1.0, "The largest root mean square of an update.", "(0, inf)"),
    decay_rate: Expr = option(-0.8, "The second moment decays at the rate 1 - t**decay_rate.", "(-inf, 0]"),
    beta1: Expr | None = option(None, "The decay rate of a momentum, or None for none.", "[0, 1)"),
    scale_parameter: bool = option(True, "Multiplies the lr by the tensor's root mean square."),
    relative_step: bool = option(True, "Uses the rule's own schedule."),
    warmup_init: bool = option(False, "Starts the built-in schedule with a warm-up."),
    caution: bool = CAUTION,
) -> Expr:
    size = lr
    if relative_step:
        ceiling = 1e-6 * x.count if warmup_init else _PEAK_RELATIVE_STEP
        size = lr / _PEAK_RELATIVE_STEP * at_most(1 / sqrt(x.count), ceiling)
    if scale_parameter:
        size = size * at_least(rms(x.weight), eps[1])
    x.lr, x.weight_decay = 1, size * x.weight_decay
    update = over_root(x, update, update * update + eps[0], 1 - x.count**decay_rate)
    update = update * (size / at_least(rms(update) / clip_threshold, 1))
    if beta1 is None:
        return update
    return rules.cautious(x, x.average("exp_avg", update, beta1), caution) * unless_frozen(1, lr)


def _prepare(arguments: dict[str, Any]) -> None:
    if arguments["lr"] is None:
        if not arguments["relative_step"]:
            raise ValueError("relative_step=False needs an lr, such as 1e-3.")
        arguments["lr"] = _PEAK_RELATIVE_STEP


def _check(group: dict[str, Any]) -> None:
    if group["warmup_init"] and not group["relative_step"]:
        raise ValueError("warmup_init=True needs relative_step=True. With a fixed lr, use a scheduler.")
    if group["caution"] and group["beta1"] is None:
        raise ValueError("caution=True acts on a momentum. Set beta1 too.")


class Adafactor(
    rules.Optimizer,
    transforms=[flattened, _adafactor],
    # A trainer's lr is a step size, at which a relative step scaled by the weights would stand still.
    names={"adafactor": {"relative_step": False, "scale_parameter": False}},
    kind="adafactor",
    signature="lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init",
    prepare=_prepare,
    check=_check,
    lr=None,
):
    """Adafactor (Shazeer and Stern, arXiv 1804.04235), with the arguments of `transformers.Adafactor`.

        R, C = moving averages of g**2 + eps[0], by row and by column
        u = g / sqrt(R_i * C_j / mean(R))
        a = lr * max(eps[1], rms(p))      (a = lr without scale_parameter)
        p <- p - a * (u / max(1, rms(u) / clip_threshold) + weight_decay * p)

    `torch.optim.Adafactor` is a different algorithm. With `relative_step`, the step size follows the
    built-in schedule `min(0.01, 1 / sqrt(t))` and `lr` is its peak: None means 0.01, and another value or
    a scheduler scales the whole schedule. AdamW's lr carries over with `relative_step=False,
    scale_parameter=False`.

    State: one row and one column for each matrix. Vectors keep 4 bytes per parameter, and `beta1` adds 4
    to every tensor. Each filter of a convolution counts as a matrix, unless you set `flatten`.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.Adafactor([weight], lr=0.1, relative_step=False, scale_parameter=False)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([ 0.9000, -1.9000])
    """

    def effective_lr(self) -> list[float]:
        """Each group's step size, before `scale_parameter` multiplies it by a tensor's own size."""
        rates = super().effective_lr()
        for index, group in enumerate(self.param_groups):
            if group["relative_step"]:
                t = 1 + max((int(self.state.get(p, {}).get("step", 0)) for p in group["params"]), default=0)
                ceiling = 1e-6 * t if group["warmup_init"] else _PEAK_RELATIVE_STEP
                rates[index] *= min(ceiling, t**-0.5) / _PEAK_RELATIVE_STEP
        return rates
