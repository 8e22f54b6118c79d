"""Finds settings in a training config that will spoil the run."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ravine import _rules as rules
from ravine._advice.translation.source import family_of
from ravine._config.reading import TrainingConfig
from ravine._config.run_plan import RunPlan

_FIND_THEIR_OWN_LR = ("prodigy", "dadapt_adam", "dadapt_lion")
_ABSURD_LR = 0.1


@dataclass(frozen=True)
class Problem:
    """An error will very likely ruin the run; a warning often costs some loss."""

    severity: Literal["error", "warning"]
    kind: str
    message: str


@dataclass(frozen=True)
class _Subject:
    family: str
    values: Mapping[str, Any]
    run: RunPlan

    @property
    def lr(self) -> float:
        """At the schedule's peak."""
        return float(self.values.get("lr") or 0.0) * self.run.peak_lr_scale

    @property
    def decay(self) -> float:
        return float(self.values.get("weight_decay") or 0.0)


def check_config(config: TrainingConfig) -> list[Problem]:
    """Errors first; nothing for a sound config."""
    if config.rule is rules.NoOp:
        return []
    family, values = family_of(config.rule), config.values
    rates = [rate for rates in config.part_lrs.values() for rate in rates if rate]
    if rates:
        values["lr"] = max(config.part_lrs["unet"] + config.part_lrs["text_encoder"]) or max(rates)
    whole = _Subject(family, values, config.run)
    group_moves = any(options.get("lr") for _, options in config.groups)
    problems = [problem for check in (*_GROUP_CHECKS, *_RUN_CHECKS) for problem in check(whole)]
    if values.get("lr") == 0 and not group_moves:
        problems.append(Problem("error", "lr_zero", "The lr is 0, so no weight will change."))
    known = {problem.kind for problem in problems}
    for pattern, options in config.groups:
        group = _Subject(family, values | options, config.run)
        problems += [
            Problem(problem.severity, problem.kind, f"In the group {pattern!r}: {problem.message}")
            for check in _GROUP_CHECKS
            for problem in check(group)
            if problem.kind not in known
        ]
    # That state is not paged concerns ravine's memory, not the config's soundness.
    notices = [str(notice) for notice in config.notices if "not paged" not in str(notice)]
    problems += [Problem("warning", "ignored_setting", notice) for notice in notices]
    return sorted(problems, key=lambda problem: problem.severity)


def _decay_strength(subject: _Subject) -> Iterator[Problem]:
    decay, lr = subject.decay, subject.lr
    by_schedule = subject.values.get("decay_scaling") == "schedule"
    if not (decay and lr) or (subject.family in _FIND_THEIR_OWN_LR and not by_schedule):
        return
    # LAMB's decay passes through its trust ratio, and an L2 penalty through the gradient.
    if not by_schedule and (subject.family in ("lamb", "sgd", "adagrad") or _is_l2(subject)):
        return
    # With such an lr the fault is the lr, not the decay.
    if not by_schedule and lr >= _ABSURD_LR:
        return
    removed = decay if by_schedule else decay * lr
    # Lion's paper goes as far as 1e-3 a step, and Composer's recipes to 5e-4.
    if removed >= (1e-3 if by_schedule else 5e-3):
        effect = f"weight_decay {decay:g} removes {min(removed, 1) * 100:.3g}% of every weight each step"
        if removed < 0.5:
            effect += f", half in {math.log(0.5) / math.log1p(-removed):.0f} steps"
        if by_schedule:
            remedy = (
                f"This optimizer does not multiply it by lr: for torch's {decay:g}, write {decay * lr:.3g}."
            )
        else:
            remedy = f"Lower it to {1e-4 / lr:.2g} or less."
        yield Problem("error" if removed >= 5e-3 else "warning", "decay_too_strong", f"{effect}. {remedy}")
    elif not by_schedule and decay <= 2e-6:
        yield Problem(
            "warning",
            "decay_too_weak",
            f"weight_decay {decay:g} does next to nothing, since this optimizer multiplies it by lr. "
            f"If it comes from Composer or llm-foundry, write {decay / lr:.3g}.",
        )


def _is_l2(subject: _Subject) -> bool:
    return subject.family == "adam" and subject.values.get("decoupled_weight_decay") is False


def _lr_size(subject: _Subject) -> Iterator[Problem]:
    lr, family = subject.lr, subject.family
    if (
        family in ("adam", "lion", "adafactor")
        and lr >= _ABSURD_LR
        and not subject.values.get("scale_parameter")
    ):
        yield Problem(
            "error",
            "lr_too_high",
            f"With lr {lr:g} each weight moves by up to that much a step. Such a rate is for SGD or Prodigy; "
            f"this rule takes {'1e-4' if family == 'lion' else '1e-3'} or so, and less for fine-tuning.",
        )
    elif family == "lion":
        # Short momentum bears a larger lr; `ravine translate` chooses that.
        short = subject.values["betas"][1] <= 0.9
        if lr >= (3e-3 if short else 1e-3):
            yield Problem(
                "warning" if short else "error",
                "lr_too_high",
                f"lr {lr:g} is of AdamW's size, but Lion moves every weight by the whole lr each step, about "
                f"four times as far. Use {lr / 10:.2g} to {lr / 3:.2g}, and raise weight_decay to match.",
            )


def _lion_betas(subject: _Subject) -> Iterator[Problem]:
    if subject.family == "lion" and subject.values["betas"][1] >= 0.999:
        yield Problem(
            "warning",
            "adam_betas",
            f"betas {subject.values['betas']} are Adam's. In Lion the second sets the momentum, which then "
            "follows gradients from 1,000 steps ago. Use (0.9, 0.99), or (0.9, 0.95) for small batches.",
        )


def _multiplier(subject: _Subject) -> Iterator[Problem]:
    if subject.family in _FIND_THEIR_OWN_LR and 0 < subject.lr < 0.1:
        yield Problem(
            "error",
            "lr_too_low",
            f"This rule finds its own step size and multiplies it by lr, so lr {subject.lr:g} all but stops "
            "training. Set every lr to 1.0.",
        )


def _trust_ratio(subject: _Subject) -> Iterator[Problem]:
    if subject.family == "lamb" and not subject.decay and subject.values.get("always_adapt") is False:
        yield Problem(
            "error",
            "trust_ratio_off",
            "This variant of LAMB skips its trust ratio where weight_decay is 0, which makes it plain Adam. "
            "Set always_adapt to true, or weight_decay above 0.",
        )


def _warmup(subject: _Subject) -> Iterator[Problem]:
    if subject.run.has_warmup is not False or subject.values.get("warmup_steps"):
        return
    if subject.family == "lamb" or (subject.family == "lion" and subject.lr > 1e-4):
        cause = "This rule takes full-size steps from the first gradient on"
        remedy = "Warm up over 5 to 10% of the steps."
    elif "warmup_steps" in subject.values:
        cause, remedy = "A schedule-free rule replaces decay, not warm-up", "Set its warmup_steps."
    else:
        return
    yield Problem("warning", "no_warmup", f"{cause}, and the run has no warm-up. {remedy}")


def _clipping(subject: _Subject) -> Iterator[Problem]:
    unclipped = subject.run.max_grad_norm == 0 and not subject.values.get("max_grad_norm")
    if unclipped and subject.family == "lion" and (beta := subject.values["betas"][1]) > 0.95:
        yield Problem(
            "warning",
            "no_clipping",
            f"Gradients are not clipped, so one large gradient steers Lion's momentum (beta {beta:g}) for "
            "hundreds of steps. Clip the norm at 1 or lower.",
        )


_Check = Callable[[_Subject], Iterator[Problem]]
_GROUP_CHECKS: tuple[_Check, ...] = (_decay_strength, _lr_size, _lion_betas)
_RUN_CHECKS: tuple[_Check, ...] = (_multiplier, _trust_ratio, _warmup, _clipping)
