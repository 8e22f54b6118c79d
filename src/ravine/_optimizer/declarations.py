"""What a rule declares: its options, the values that it keeps in its groups, and what it branches on."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ravine._backends.select import BACKENDS
from ravine._compiler.roles import STATE_FORMATS, WEIGHT_ROUNDINGS
from ravine._optimizer.options import Parser, Range, one_of, optional, parse_flag, parse_text, several, whole


@dataclass(frozen=True, eq=False)
class Option:
    default: Any
    help: str
    parse: Parser
    annotation: Any
    for_all_groups: bool = False
    added_later: bool = False


@dataclass(frozen=True, eq=False)
class Running:
    start: Any
    for_all_groups: bool
    is_signed: bool
    multiplies_lr: bool


@dataclass(frozen=True, eq=False)
class Switch:
    decide: Callable[[Mapping[str, Any]], Any]


def _interval(text: str) -> Range:
    with contextlib.suppress(ValueError):
        low, high = map(float, text[1:-1].split(","))
        if text[0] in "[(" and text[-1] in "])":
            return Range(low, high, text[0] + text[-1])
    raise ValueError(f'An option lies within an interval such as "[0, 1)" or "(0, inf)", not {text!r}.')


def option(
    default: Any,
    help: str = "",
    within: str | Sequence[str] = "(-inf, inf)",
    *,
    kind: type = float,
    may_be_none: bool = False,
    for_all_groups: bool = False,
    added_later: bool = False,
) -> Any:
    """Declares an option of the optimizer, as the default of a transform's argument.

    Flags, names and None reach the transform as plain Python values, and each value gets its own kernel.
    Numbers reach it as expressions, so that changing them compiles nothing.

    Args:
        default: A flag, a number, a tuple of numbers, one of the names in `within`, or None.
        help: A sentence for the optimizer's docstring.
        within: The interval of a number, or the allowed names.
        kind: `int` for a whole number, or `str` for any text.
        may_be_none: Whether None is allowed. It always is if it is the default.
        for_all_groups: Whether every parameter group must have the same value.
        added_later: Set it if there are checkpoints from before the option. They then load with its
            default.

    Example:
        >>> def smooth(x, update, beta=rules.option(0.9, "The decay rate.", "[0, 1)")):
        ...     return x.average("exp_avg", update, beta)
        >>> rules.optimizer("Mine", smooth)(torch.nn.Linear(2, 2).parameters()).defaults["beta"]
        0.9
    """
    parse: Parser
    annotation: Any
    if isinstance(default, bool):
        parse, annotation = parse_flag, bool
    elif kind is str:
        parse, annotation = parse_text, str
    elif not isinstance(within, str):
        parse, annotation = one_of(*within), str
    elif isinstance(default, tuple | list):
        default, parse, annotation = tuple(default), several(len(default), _interval(within)), Sequence[float]
    else:
        parse, annotation = whole(_interval(within)) if kind is int else _interval(within), kind
    if default is None or may_be_none:
        parse, annotation = optional(parse), annotation | None
    parse("The option's default", default)
    return Option(default, help, parse, annotation, for_all_groups, added_later)


def running(
    start: bool | float | str,
    *,
    for_all_groups: bool = False,
    is_signed: bool = True,
    multiplies_lr: bool = False,
) -> Any:
    """Declares a number that each group keeps and that `advance` updates, such as Prodigy's `d`.

    Args:
        start: Its first value, or the name of the option that holds that.
        for_all_groups: Whether all groups share the running values. The first group's options then update
            them.
        is_signed: False refuses a negative value, as from a damaged checkpoint.
        multiplies_lr: Whether `effective_lr()` is the lr times this value.

    Example:
        >>> def scale(x, update, size=rules.running(1.0)):
        ...     x.report("squares", update**2)
        ...     return update / size
        >>> def advance(total):
        ...     return {"size": 1e-8 + rules.sqrt(total("squares"))}
        >>> Mine = rules.optimizer("Mine", scale, advance=advance)
    """
    return Running(start, for_all_groups, is_signed, multiplies_lr)


def switch(decide: Callable[[Mapping[str, Any]], Any]) -> Any:
    """Declares a plain Python value, computed from a group's options, that a transform can use in an `if`.

    Args:
        decide: Takes the group and returns the value. Each result gets its own kernel.

    Example:
        >>> has_momentum = rules.switch(lambda group: group["beta"] > 0)
        >>> def smooth(x, update, beta=rules.option(0.0), is_on=has_momentum):
        ...     return x.average("exp_avg", update, beta) if is_on else update
        >>> Mine = rules.optimizer("Mine", smooth)
    """
    return Switch(decide)


# Every rule has these.
SHARED: dict[str, Option] = {
    "lr": Option(1e-3, "The learning rate.", Range(0), float | Tensor),
    "weight_decay": option(0.0, "The rate of weight decay.", "[0, inf)"),
    "state_format": option(
        "auto",
        'How state is stored: "fp32", "bf16", "8bit", "4bit", or "auto" to follow the weights.',
        STATE_FORMATS,
    ),
    "weight_rounding": option(
        "stochastic",
        'How updates to 16-bit weights are rounded: "stochastic", "nearest" or "compensated".',
        WEIGHT_ROUNDINGS,
    ),
    "decay_scaling": option(
        "lr", 'Whether weight decay is multiplied by the "lr", or only by its "schedule".', ("lr", "schedule")
    ),
    "max_grad_norm": option(None, "Clips the gradients' global norm inside the step.", "(0, inf]"),
    "backend": option(
        "auto", 'What runs the step: "llvm", "triton", "eager", or "auto" to pick by device.', BACKENDS
    ),
    "capturable": option(False, "Lets a CUDA graph replay the step."),
    "cautious_decay": option(
        False,
        "Decays a weight only where the update also shrinks it (arXiv 2510.12402), and decouples the decay.",
        added_later=True,
    ),
    "offload": option(
        False, "Keeps the state in pinned host memory rather than on the GPU.", added_later=True
    ),
}
# Arguments of other packages' signatures that are checked and then dropped: `backend` does their job.
_NO_EFFECT = "Accepted for compatibility, and without effect."
_IGNORED_FLAG = Option(None, _NO_EFFECT, optional(parse_flag), bool | None)


def _not_differentiable(name: str, value: Any) -> bool:
    if parse_flag(name, value):
        raise ValueError(f"{name}=True is not supported: the kernels write past autograd. Use torch.optim.")
    return False


IMPLEMENTATION: dict[str, Option] = {
    **dict.fromkeys(("foreach", "fused", "triton"), _IGNORED_FLAG),
    **dict.fromkeys(("use_triton", "fsdp_in_use"), option(False, _NO_EFFECT)),
    "differentiable": Option(False, "Must be False.", _not_differentiable, bool),
    "capturable": SHARED["capturable"],
}
