"""Prodigy with schedule-free averaging."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ravine import rules
from ravine._rules import distance
from ravine._rules.schedule_free import BETAS_HELP, Averaging, check_training, towards_average
from ravine.rules import Expr, Step, at_least, at_most, mean, option, running, sqrt, where

_STRIDE = 11
_LACKING = "split_groups_mean use_speed use_cautious use_grams use_adopt use_orthograd use_focus"


def _rates(lr: Expr, betas: tuple[Expr, Expr], d: Expr, k: Expr, is_rectified: bool) -> tuple[Expr, Expr]:
    """The step size, with RAdam's warm-up if asked for, and the second moment's decay rate."""
    limit, power = 2 / (1 - betas[1]) - 1, betas[1] ** k
    rho = limit - 2 * k * power / (1 - power)
    factor = where(rho > 4, sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)), 0)
    return (d * lr * factor, (betas[1] - power) / (1 - power)) if is_rectified else (d * lr, betas[1])


def _step(
    x: Step,
    update: Expr,
    lr: Expr,
    betas: tuple[Expr, Expr] = option((0.9, 0.99), BETAS_HELP, "(0, 1)"),
    beta3: Expr | None = option(None, "The decay rate of d's sums; by default sqrt(beta2).", "[0, 1)"),
    weight_decay_by_lr: bool = option(True, "Multiplies the weight decay by the step size."),
    d0: Expr = option(1e-6, "The first step size.", "(0, inf)"),
    schedulefree_c: Expr = option(0.0, "Above 0, scales each step's share of the average.", "[0, inf)"),
    eps: Expr | None = option(
        1e-8,
        "Multiplied by d and added to the divisor. None uses atan2 instead.",
        "(0, inf)",
        may_be_none=True,
    ),
    factored: bool = option(True, "Keeps a matrix's second moment by row and column."),
    use_bias_correction: bool = option(False, "Warms up as RAdam does."),
    use_stableadamw: bool = option(True, "Damps an update whose root mean square is above 1."),
    d: Expr = running("d0", is_signed=False, multiplies_lr=True),
    k: Expr = running(1),
    weight_sum: Expr = running(0.0, is_signed=False),
) -> Expr:
    sampled, scaled = where(x.index() % _STRIDE == 0, d * d / sqrt(d0) * update, 0), d * update
    x.report("numerator", sampled * (x.state("p0", "weights") - x.state("z", "weights")))
    s = distance.sums_decay(beta3, betas) * x.state("s", "slow_average") + sampled
    x.report("denominator", abs(x.store("s", s)))
    size, beta2 = _rates(lr, betas, d, k, use_bias_correction)
    if factored and x.ndim == 2:
        rows = x.average("exp_avg_sq_row", mean(scaled**2, "row"), beta2, "squares", "row")
        columns = x.average("exp_avg_sq_col", mean(scaled**2, "column"), beta2, "squares", "column")
        root = sqrt(rows / (mean(rows, "matrix") + 1e-30)) * sqrt(columns)
    else:
        root = sqrt(x.average("exp_avg_sq", scaled**2, beta2, "squares"))
    update = 4 / math.pi * rules.atan2(scaled, root) if eps is None else scaled / (root + d * eps)
    if use_stableadamw and eps is not None:
        update = update * (1 / sqrt(at_least(rules.rms(update), 1)))
    x.weight_decay *= 1 if weight_decay_by_lr else where(size > 0, 1 / size, 0)
    share = where(size > 0, size**2 / (weight_sum + size**2), 0)
    share = where(schedulefree_c > 0, at_most(share * (1 - betas[0]) * schedulefree_c, 1), share)
    return towards_average(x, update, size, betas[0], share)


def _advance(
    total: distance.Total,
    lr: Expr,
    betas: tuple[Expr, Expr],
    beta3: Expr | None,
    use_bias_correction: bool,
    d0: Expr,
    d: Expr,
    k: Expr,
    weight_sum: Expr,
    d_coef: Expr = option(1.0, "Multiplies the estimate of d.", "(0, inf)"),
    d_limiter: bool = option(True, "Lets the estimate be at most 2**0.25 times d."),
    prodigy_steps: Expr = option(0, "Above 0, the step from which d stays as it is.", "[0, inf)", kind=int),
    split_groups: bool = option(True, "Gives each group a d of its own.", for_all_groups=True),
    d_numerator: Expr = running(0.0),
    train_mode: bool = running(True),
) -> dict[str, Expr]:
    new, denominator = (total(name, of_group=split_groups) for name in ("numerator", "denominator"))
    numerator = distance.sums_decay(beta3, betas) * d_numerator + where(d > d0, new, at_least(new, 0))
    estimate = d_coef * at_most(numerator / denominator, d * 2**0.25 if d_limiter else math.inf)
    adapts = (denominator > 0) & ((prodigy_steps == 0) | (k < prodigy_steps))
    weight_sum += _rates(lr, betas, d, k, use_bias_correction)[0] ** 2
    d = where(adapts, at_least(d, estimate), d)
    return {"d": d, "d_numerator": numerator, "k": k + 1, "weight_sum": weight_sum}


def _prepare(arguments: dict[str, Any]) -> None:
    for name, lacking in (dict.fromkeys(_LACKING.split(), True) | {"use_schedulefree": False}).items():
        if (value := arguments[name]) == lacking:
            raise ValueError(f"ravine has no {name}={value} for this rule. Leave it out, or use Prodigy.")
    if not arguments["stochastic_rounding"]:
        arguments["weight_rounding"] = "nearest"


class _Original(rules.Reference):
    """It keeps every 11th element of `s` and `p0`, and factors tensors by their size."""

    def matches(self, groups: Sequence[dict[str, Any]]) -> bool:
        return all(group["use_schedulefree"] for group in groups)

    def read_state(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        state = saved | {name: param.new_zeros(param.shape) for name in ("s", "p0")}
        for name in saved.keys() & {"s", "p0"}:
            state[name].view(-1)[::_STRIDE] = saved[name]
        if (squares := saved.get("exp_avg_sq")) is None:
            rows, columns = saved["exp_avg_sq_row"], saved["exp_avg_sq_col"]
            squares = rows / (rows.mean(saved["exp_avg_sq_metadata"][1], keepdim=True) + 1e-30) * columns
        if group["factored"] and param.ndim == 2:
            return state | {"exp_avg_sq_row": squares.mean(1), "exp_avg_sq_col": squares.mean(0)}
        return state | {"exp_avg_sq": squares}


_UNUSED = "factored_fp32 stochastic_rounding fused_back_pass optimiser_version effective_lr d_prev d_denom "
_UNUSED += "shared_d prev_d_numerator max_d_numerator running_d_numerator running_d_denom running_weight_sum"


class ProdigyPlusScheduleFree(
    Averaging,
    transforms=[_step],
    advance=_advance,
    names="prodigy_plus_schedule_free",
    kind="prodigy",
    signature="lr betas beta3 weight_decay weight_decay_by_lr d0 d_coef d_limiter prodigy_steps "
    "schedulefree_c eps split_groups",
    presets={
        **dict.fromkeys(_LACKING.split(), option(False, "Must be False.")),
        "use_schedulefree": option(True, "Must be True."),
        "stochastic_rounding": option(True, 'False means weight_rounding="nearest".'),
        "factored_fp32": option(True, "Without effect: rows and columns are always kept in fp32."),
        "fused_back_pass": option(False, "Without effect: any step may be taken in the backward pass."),
    },
    prepare=_prepare,
    after_init=distance.warn_of_small_lr,
    before_step=check_training,
    reference=_Original(
        "prodigyplus' ProdigyPlusScheduleFree",
        "prodigyplus.ProdigyPlusScheduleFree",
        options="lr betas beta3 weight_decay weight_decay_by_lr d0 d_coef d_limiter prodigy_steps "
        "schedulefree_c eps split_groups factored use_bias_correction use_stableadamw use_schedulefree d "
        "d_numerator k train_mode",
        optional="weight_sum",
        shared="split_groups",
        inert=dict.fromkeys(_UNUSED.split() + _LACKING.split()),
        off=_LACKING,
        state="z s p0 exp_avg_sq exp_avg_sq_row exp_avg_sq_col exp_avg_sq_metadata",
        step=None,
        is_exported=False,
    ),
    lr=1.0,
):
    """Schedule-free AdamW with Prodigy's step size, as in prodigy-plus-schedule-free 2.0.

    It takes the step of `ScheduleFreeAdamW`, with the estimate `d * lr` of `Prodigy` as its step size.
    Leave `lr` at 1, and call `eval()` and `train()` around evaluation. With `factored`, every matrix keeps
    its second moment by row and column and no other tensor does; that package decides by size.

    State: 12 bytes per parameter in fp32. `z` and `p0` are at least as precise as the weights.

    Example:
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> optimizer = ravine.ProdigyPlusScheduleFree([weight])
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     weight.square().sum().backward()
        ...     optimizer.step()
        >>> print(f"{optimizer.effective_lr()[0]:.1g}")  # it started at 1e-06
        5e-06
    """
