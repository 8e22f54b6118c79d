"""Finds settings in a training config that will spoil the run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ravine import _rules as rules
from ravine._advice.kinds import kind_of
from ravine._config.tool import TrainingConfig

_ESTIMATING_LR = ("prodigy", "dadapt_adam", "dadapt_lion")
_ABSURD_LR = 0.1
CHECKED = "the learning rates, weight decay, betas, eps, warm-up and clipping"
# Beyond these ranges no run trains, so the value is a slip such as 1e8 for 1e-8.
_PLAUSIBLE = {
    "eps": (0, 1, "1e-8"),
    "adamw_eps": (0, 1, "1e-8"),
    "d0": (0, 1, "1e-6"),
    "d_coef": (1e-3, 100, "0.5 to 2"),
    "weight_decay": (0, 100, "0 to 0.1"),
    "max_grad_norm": (1e-7, math.inf, "1"),
}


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
    config: TrainingConfig

    @property
    def lr(self) -> float:
        """At the schedule's peak."""
        return float(self.values.get("lr") or 0.0) * self.config.run.peak_lr_scale

    @property
    def decay(self) -> float:
        return float(self.values.get("weight_decay") or 0.0)


def check_config(config: TrainingConfig) -> list[Problem]:
    """Errors first; nothing for a sound config."""
    if config.rule is rules.NoOp:
        return []
    family, values = kind_of(config.rule), config.values
    parts = [(f"In the group {pattern!r}", options) for pattern, options in config.groups]
    parts += [(f"For {key}", {"lr": lr}) for key, rates in config.part_lrs.items() for lr in rates]
    whole = _Subject(family, values, config)
    problems = [problem for check in (*_GROUP_CHECKS, *_RUN_CHECKS) for problem in check(whole)]
    if values.get("lr") == 0 and not any(options.get("lr") for _, options in parts):
        problems.append(Problem("error", "lr_zero", "The lr is 0, so no weight will change."))
    known = {problem.kind for problem in problems}
    for label, options in parts:
        problems += [
            Problem(problem.severity, problem.kind, f"{label}: {problem.message}")
            for check in _GROUP_CHECKS
            for problem in check(_Subject(family, values | options, config))
            if problem.kind not in known
        ]
    problems += [Problem("warning", "ignored_setting", str(notice)) for notice in config.notices]
    return sorted(problems, key=lambda problem: problem.severity)


def _decay_strength(subject: _Subject) -> Iterator[Problem]:
    decay, lr = subject.decay, subject.lr
    by_schedule = subject.values.get("decay_scaling") == "schedule"
    if not (decay and lr) or (subject.family in _ESTIMATING_LR and not by_schedule):
        return
    is_l2 = subject.family == "adam" and subject.values.get("decoupled_weight_decay") is False
    # LAMB's decay passes through its trust ratio, and an L2 penalty through the gradient.
    is_indirect = is_l2 or subject.family in ("lamb", "sgd", "adagrad", "rmsprop")
    # With an absurd lr the fault is the lr, not the decay.
    if not by_schedule and (is_indirect or lr >= _ABSURD_LR):
        return
    removed = decay if by_schedule else decay * lr
    # Lion's paper goes as far as 1e-3 a step, and Composer's recipes for SGD to 2e-3.
    if removed >= (1e-3 if by_schedule and subject.family != "sgd" else 5e-3):
        effect = f"weight_decay {decay:g} removes {min(removed, 1) * 100:.3g}% of every weight each step"
        if removed < 0.5:
            effect += f", half in {math.log(0.5) / math.log1p(-removed):.0f} steps"
        rescale = f"This optimizer does not multiply it by lr: for torch's {decay:g}, write {decay * lr:.3g}."
        remedy = rescale if by_schedule else f"Lower it to {1e-4 / lr:.2g} or less."
        yield Problem("error" if removed >= 5e-3 else "warning", "decay_too_strong", f"{effect}. {remedy}")
    elif not by_schedule and decay <= 2e-6 and subject.config.dialect == "llm-foundry":
        effect = f"weight_decay {decay:g} does next to nothing, since this optimizer multiplies it by lr."
        remedy = f"If it comes from a decoupled_* optimizer, write {decay / lr:.3g}."
        yield Problem("warning", "decay_too_weak", f"{effect} {remedy}")


def _lr_size(subject: _Subject) -> Iterator[Problem]:
    lr, family = subject.lr, subject.family
    is_normalised = family in ("adam", "lion", "adafactor", "rmsprop")
    if is_normalised and lr >= _ABSURD_LR and not subject.values.get("scale_parameter"):
        effect = f"With lr {lr:g} each weight moves by up to that much a step."
        usual = f"this rule takes {'1e-4' if family == 'lion' else '1e-3'} or so, and less for fine-tuning."
        yield Problem("error", "lr_too_high", f"{effect} Such a rate is for SGD or Prodigy; {usual}")
    elif lr >= (1 if family in ("lamb", "muon") else 100):
        effect = f"No model trains at lr {lr:g} with this rule."
        yield Problem("error", "lr_too_high", f"{effect} Is a minus sign missing?")
    elif 0 < lr < 1e-9 and family not in _ESTIMATING_LR:
        effect = f"At lr {lr:g} a step is lost in the rounding of the weights."
        yield Problem("error", "lr_too_low", f"{effect} Raise it.")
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
    # Beside a sound multiplier, a smaller one for a part may be deliberate.
    is_part = subject.values["lr"] != subject.config.values["lr"]
    if subject.family in _ESTIMATING_LR and 0 < subject.lr < (0.01 if is_part else 0.1):
        cause = "This rule finds its own step size and multiplies it by lr"
        effect = f"lr {subject.lr:g} all but stops training"
        yield Problem("error", "lr_too_low", f"{cause}, so {effect}. Set every lr to 1.0.")


def _slips(subject: _Subject) -> Iterator[Problem]:
    values = {"max_grad_norm": subject.config.run.max_grad_norm}
    values |= {option: value for option, value in subject.values.items() if value}
    for option, (low, high, usual) in _PLAUSIBLE.items():
        if isinstance(value := values.get(option), float) and value and not low <= value < high:
            yield Problem("error", "absurd_value", f"{option} is {value:g}, where {usual} is usual.")
    betas = subject.values.get("betas", ())
    if betas and subject.family not in ("lion", "dadapt_lion") and betas[0] ** 2 > betas[1]:
        cause = f"With betas {betas} the second moment decays faster than the momentum"
        message = f"{cause}, so a step has no bound. The usual order is (0.9, 0.999)."
        yield Problem("error" if betas[1] < 0.5 else "warning", "absurd_value", message)


def _trust_ratio(subject: _Subject) -> Iterator[Problem]:
    if subject.family == "lamb" and not subject.decay and subject.values.get("always_adapt") is False:
        cause = "This variant of LAMB skips its trust ratio where weight_decay is 0"
        remedy = "Set always_adapt to true, or weight_decay above 0."
        yield Problem("error", "trust_ratio_off", f"{cause}, which makes it plain Adam. {remedy}")


def _lamb_on_lora(subject: _Subject) -> Iterator[Problem]:
    if subject.family == "lamb" and subject.config.trains_lora and not subject.values["min_trust_ratio"]:
        cause = "LAMB moves a tensor by a share of its own size, and LoRA's B matrices start at 0"
        remedy = "Use the settings from `ravine translate`, which bound the trust ratio, or AdamW."
        yield Problem("warning", "zero_start", f"{cause}, so they hardly grow. {remedy}")


def _warmup(subject: _Subject) -> Iterator[Problem]:
    run = subject.config.run
    if (run.warmup_fraction or 0) > 1 or (run.steps and (run.warmup_steps or 0) > 10 * run.steps):
        effect = "The run ends long before its warm-up, so the lr stays far below the stated one."
        yield Problem("warning", "warmup_too_long", effect)
    if run.has_warmup is not False or subject.values.get("warmup_steps"):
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
    unclipped = subject.config.run.max_grad_norm == 0 and not subject.values.get("max_grad_norm")
    if unclipped and subject.family == "lion" and (beta := subject.values["betas"][1]) > 0.95:
        effect = f"one large gradient steers Lion's momentum (beta {beta:g}) for hundreds of steps"
        remedy = "Clip the norm at 1 or lower."
        yield Problem("warning", "no_clipping", f"Gradients are not clipped, so {effect}. {remedy}")


_GROUP_CHECKS = (_decay_strength, _lr_size, _lion_betas, _multiplier, _slips)
_RUN_CHECKS = (_trust_ratio, _lamb_on_lora, _warmup, _clipping)
