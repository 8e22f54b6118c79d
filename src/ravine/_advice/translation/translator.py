"""Translates an optimizer's settings into those of another rule."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ravine import _rules as rules
from ravine._advice.kinds import decays_by_schedule, unwrapped
from ravine._advice.translation.measure import SETTLED_STEPS, measure, trainable
from ravine._advice.translation.source import NO_MATRIX, Source, adamw_lr, decay_per_step, family_of
from ravine._advice.translation.targets import TARGETS, Setting, Settings, rounded, with_projection
from ravine._config.names import NATIVE, RECIPES, find_recipe
from ravine._config.recipes import Dialect, Recipe, rule_defaults
from ravine._optimizer.options import POSITIVE

_CHOICES = ("adamw", "lion", "lamb", "adafactor", "prodigy", "muon", "normuon", "soap", "galore", "apollo")
# When the rule stays the same, every option is kept but those that are set anew or belong to the name.
_SET_ANEW = ("lr", "weight_decay", "decay_scaling", "decoupled_weight_decay", "max_grad_norm", "variant")
_STORAGE = ("state_format", "weight_rounding", "offload")
_EXECUTION = ("backend", "foreach", "fused", "use_triton", "fsdp_in_use")


class Translation(dict[str, Any]):
    """Options for `ravine.create`. `print` shows each with its reason.

    Attributes:
        reasons: One line for each option.
        notes: What lies outside the optimizer, such as the schedule.
        groups: The old parameter groups, each with its own translated `lr` and `weight_decay`. If they
            differ, pass these to `create` in place of the model.
    """

    def __init__(self, settings: Settings, notes: list[str], groups: list[dict[str, Any]]) -> None:
        super().__init__({key: setting.value for key, setting in settings.items()})
        self.reasons = {key: setting.reason for key, setting in settings.items()}
        self.notes = notes
        self.groups = groups

    def __str__(self) -> str:
        lines = [f"{key}={value!r}  # {self.reasons.get(key, 'yours')}" for key, value in self.items()]
        return "\n".join([*lines, *self.notes])


def translate(optimizer: Optimizer, to: str, *, batch_ratio: float = 1.0) -> Translation:
    """Converts an optimizer's settings into those with which another algorithm trains about as well.

    The result is for a new run with the same schedule, and the optimizer is not changed. After about 50
    steps the conversion uses the measured sizes of its updates and gradients; before that, their expected
    sizes. With sharded weights, call this on every rank.

    Args:
        optimizer: From ravine, torch or another package. Under a scheduler, its peak lr is converted.
        to: The name, as for `create`, of AdamW, Lion, LAMB, Adafactor, Prodigy, Muon, NorMuon, SOAP,
            GaLore or APOLLO.
        batch_ratio: The new batch size divided by the old. The step size grows with its square root.

    Returns:
        A dict of options for `create`. Printing it shows the reason for each value.

    Example:
        >>> model = torch.nn.Linear(64, 96)
        >>> options = ravine.translate(torch.optim.AdamW(model.parameters(), lr=1e-3), "lion")
        >>> lion = ravine.create("lion", model, **options)
        >>> options["lr"]
        0.000344
    """
    target = find_target(to)
    batch_ratio = POSITIVE("batch_ratio", batch_ratio)
    if not isinstance(optimizer := unwrapped(optimizer), Optimizer):
        raise TypeError(
            f"translate takes an optimizer, not {type(optimizer).__name__}. "
            "For a config, use the command `ravine translate`."
        )
    groups = [group for group in optimizer.param_groups if trainable(group)]
    if not groups:
        raise ValueError("The optimizer has no trainable parameters.")
    family, measured = family_of(type(optimizer)), measure(optimizer)
    sources = [Source(family, _values(optimizer, each), measured, _typical_shape(each)) for each in groups]
    main = max(sources, key=_rank)
    translator = Translator(main, target, batch_ratio)
    options = [translator.group_options(source) for source in sources]
    notes = [schedule_advice(batch_ratio)]
    if not measured.has_run and family == "adam":
        notes.append(f"The optimizer has run under {SETTLED_STEPS} steps, so its update size is an estimate.")
    if any(each != options[0] for each in options):
        notes.append("The groups differ and these are the largest one's options: pass .groups to create.")
        if target.rule._rule.route:
            flag = "use_muon=False" if target.rule._rule.kind == "muon" else "use_adamw=True"
            notes[-1] += f" It cannot tell embeddings and the output layer in them: give those {flag}."
    if any(each["lr"] != options[0]["lr"] for each in options):
        warnings.warn(notes[-1], stacklevel=2)
    new_groups = [{"params": list(old["params"]), **new} for old, new in zip(groups, options, strict=True)]
    return Translation(translator.settings(), notes, new_groups)


def find_target(name: str, table: Dialect = NATIVE) -> Recipe:
    recipe = find_recipe(name, table)
    if recipe.rule not in (*(RECIPES[choice].rule for choice in _CHOICES), rules.AdaLRLion, rules.ClipLion):
        choices = ", ".join(_CHOICES)
        raise ValueError(f"Cannot translate to {name!r}. Choose from: {choices}, or a form such as lion8bit.")
    return recipe


class Translator:
    """One translation, worked out for the main group and applied to the others in proportion."""

    def __init__(self, source: Source, target: Recipe, batch_ratio: float) -> None:
        if not (source.lr or source.values.get("relative_step")):
            raise ValueError("The lr is 0, so there is no step size to translate. Set it to its peak first.")
        self.source, self.target, self.family = source, target, family_of(target.rule)
        # The factor that a change of batch size puts on the step size.
        self.scale = math.sqrt(batch_ratio)
        scaling = "" if batch_ratio == 1 else f" x sqrt({batch_ratio:g}) for the batch"
        is_same = self.family == source.family and self.family not in ("adam", "adafactor")
        # In one step, decay removes `decay_lr` times weight_decay.
        self.proposed, self.decay_lr = self._same_rule(scaling) if is_same else self._through_adamw(scaling)

    def _through_adamw(self, scaling: str) -> tuple[Settings, float]:
        lr, origin = adamw_lr(self.source)
        if self.source.family != "adam":
            origin = f"AdamW's lr {lr:.3g} (from {origin})"
        propose = with_projection if "rank" in self.target.rule._rule.parsers else TARGETS[self.family]
        factor = self.source.lion_factor if self.family == "lion" else 1.0
        return propose(self.source, lr * self.scale, origin + scaling), lr * self.scale * factor

    def _same_rule(self, scaling: str) -> tuple[Settings, float]:
        """Settings that work with a rule need no detour through AdamW."""
        source = self.source
        if source.family == "prodigy":
            lr = Setting(source.lr, "unchanged: Prodigy finds the step size for the batch")
        else:
            lr = Setting(rounded(source.lr * self.scale), f"the peak lr {source.lr:g}{scaling}")
        kept = {
            key: Setting(tuple(value) if isinstance(value, list) else value, "unchanged")
            for key, default in rule_defaults(self.target.rule).items()
            if key not in _SET_ANEW + _STORAGE + _EXECUTION
            and (value := source.values.get(key, default)) != self.target.options.get(key, default)
        }
        # A decay_lr of 0 keeps weight_decay as it is, which is right unless its convention changes.
        by_schedule = source.values.get("decay_scaling") == "schedule"
        step_size = adamw_lr(source)[0] if by_schedule and source.family == "lamb" else source.lr
        return {"lr": lr, **kept}, step_size * self.scale if by_schedule else 0.0

    def settings(self) -> Settings:
        settings = {"lr": self.proposed["lr"], "weight_decay": self._decay(self.source)} | self.proposed
        if clip := self.source.values.get("max_grad_norm"):
            settings.setdefault("max_grad_norm", Setting(float(clip), "unchanged"))
        if self.source.values.get("maximize"):
            if "maximize" not in rule_defaults(rule := self.target.rule):
                raise ValueError(f"{rule.__name__} has no maximize=True. Negate the loss instead.")
            settings["maximize"] = Setting(True, "unchanged")
        return settings

    def group_options(self, group: Source) -> dict[str, Any]:
        lr = rounded(self.proposed["lr"].value * self._share(group))
        return {"lr": lr, "weight_decay": self._decay(group).value}

    def _share(self, group: Source) -> float:
        if group.family == self.family and self.source.lr:
            return group.lr / self.source.lr
        return adamw_lr(group)[0] / adamw_lr(self.source)[0]

    def _decay(self, group: Source) -> Setting:
        by_schedule = self.target.options.get("decay_scaling") == "schedule"
        if not self.decay_lr and not by_schedule:
            return Setting(float(group.values.get("weight_decay") or 0.0), "unchanged")
        removed, doubt = decay_per_step(group)
        if not removed:
            return Setting(0.0, "there was no decay")
        removed *= self.scale
        how = "as before" if self.scale == 1 else "scaled with the step size"
        kept = f"removes {removed:.3g} of each weight a step, {how}"
        if by_schedule:
            return Setting(rounded(removed), f"{kept}; this name does not multiply it by lr{doubt}")
        return Setting(rounded(removed / (self.decay_lr * self._share(group))), kept + doubt)


def schedule_advice(batch_ratio: float, steps: float | None = None, warmup_steps: float | None = None) -> str:
    """As in the LAMB paper, the warm-up keeps its steps, so at equal samples its share of the run grows."""
    if batch_ratio == 1:
        if warmup_steps:
            return f"Schedule: keep yours, with its warm-up of {warmup_steps:,.0f} steps."
        return "Schedule: keep yours; if it has no warm-up, add a linear one over 5 to 10% of the steps."
    if not steps:
        length = f"{warmup_steps:,.0f} steps" if warmup_steps else "as many steps as before"
        return (
            f"Schedule: for the same samples, divide the steps by {batch_ratio:g}. Warm up linearly for "
            f"{length}, but for at most 30% of the run; then decay linearly to 0."
        )
    total = math.ceil(steps / batch_ratio)
    warmup = math.ceil(min(warmup_steps or 0.1 * total, 0.3 * total))
    shape = f"Warm up linearly for {warmup:,} steps, then decay linearly to 0."
    return f"Schedule: {total:,} steps see the same samples. {shape}"


def _values(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group, with what other packages keep elsewhere or under other names."""
    values = dict(group)
    values.setdefault("max_grad_norm", getattr(optimizer, "max_grad_norm", None))
    if "betas" not in values and values.get("beta1") is not None and "beta2" in values:
        values["betas"] = (values["beta1"], values["beta2"])
    if "decay_scaling" not in values and decays_by_schedule(optimizer, group):
        values["decay_scaling"] = "schedule"
        values["decay_base_lr"] = getattr(optimizer, "_init_lr", values.get("max_lr"))
    return values


def _typical_shape(group: Mapping[str, Any]) -> tuple[int, int]:
    shapes = [(len(each), each.numel() // len(each)) for each in trainable(group) if each.ndim > 1]
    return sorted(shapes, key=lambda shape: shape[1])[len(shapes) // 2] if shapes else NO_MATRIX


def _rank(source: Source) -> tuple[bool, bool, int]:
    """The main group is the largest of those that move by the optimizer's own rule."""
    size = sum(param.numel() for param in trainable(source.values))
    return source.lr > 0, source.values.get("use_muon", True), size
