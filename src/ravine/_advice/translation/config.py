"""Translates a training config, and writes the result in that tool's own keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ravine._advice.translation.measure import Measured
from ravine._advice.translation.source import Source, family_of
from ravine._advice.translation.targets import Setting, rounded
from ravine._advice.translation.translator import Translator, find_target, schedule_advice
from ravine._config.layouts import LAYOUTS, Layout
from ravine._config.lookup import defines, fold
from ravine._config.reading import TrainingConfig
from ravine._config.recipes import Recipe, rule_defaults
from ravine._config.sections import list_sections
from ravine._optimizer.options import POSITIVE, optional

# llm-foundry's own names for these rules, which bring its convention for weight decay.
_FOUNDRY_NAMES = {"lion": "decoupled_lionw", "adamw": "decoupled_adamw", "lion8bit": "decoupled_lionw_8b"}


@dataclass
class Block:
    """Keys to put into the config. A key inside `args_key` or llm-foundry's block has the path of both."""

    entries: dict[tuple[str, ...], Setting] = field(default_factory=dict)
    # Keys of the old optimizer that nothing here replaces.
    obsolete: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def translate_config(
    config: TrainingConfig, to: str, *, batch_ratio: float = 1.0, weight_rms: float | None = None
) -> Block:
    batch_ratio = POSITIVE("batch_ratio", batch_ratio)
    name, target = _name_for(to, config.dialect)
    measured = Measured(weight_rms=optional(POSITIVE)("weight_rms", weight_rms))
    source = _source(config, {}, measured)
    translator = Translator.plan(source, target, batch_ratio)
    settings = translator.settings()
    if (peak := config.run.peak_lr_scale) != 1:
        lr, reason = settings["lr"]
        settings["lr"] = Setting(rounded(lr / peak), f"{reason}; / {peak:.3g}, your schedule's peak factor")
    if config.dialect == "kohya" and "." in name:
        # kohya builds the class itself, so the name cannot carry options.
        settings = settings | {
            key: Setting(value, f"from the name {to.strip()!r}")
            for key, value in target.options.items()
            if key not in settings
        }
    layout = LAYOUTS[config.dialect]
    block = _lay_out(config, layout, name, target, settings)
    if config.groups:
        groups = [
            {"param_str_match": pattern, **translator.group_options(_source(config, options, measured))}
            for pattern, options in config.groups
        ]
        block.entries["optimizer", "param_groups"] = Setting(groups, "each in proportion to the above")
        if any(options.keys() - {"lr", "weight_decay"} for _, options in config.groups):
            block.notes.append(
                "Only lr and weight_decay are translated in param_groups; the rest is dropped."
            )
    if config.frozen:
        block.entries["optimizer", "disable_grad"] = Setting(list(config.frozen), "unchanged")
    stated = {key: value for each in list_sections(config.document) for key, value in each.keys.items()}
    _add_part_lrs(block, config, layout, stated, settings["lr"].value)
    old_keys = [*layout.name_keys, layout.args_key or "", *layout.name_flags, *layout.option_keys]
    written = {path[0] for path in block.entries}
    block.obsolete = [
        key for key in old_keys if key not in written and stated.get(key) not in (None, False)
        if key == layout.args_key or not isinstance(stated[key], dict) or layout.one_block
    ]  # fmt: skip
    block.notes += _notes(
        config, name, batch_ratio, needs_scale="min_trust_ratio" in settings and not weight_rms
    )
    return block


def _name_for(to: str, dialect: str) -> tuple[str, Recipe]:
    """The tool's own name where it means the same rule, and otherwise ravine's."""
    if dialect == "llm-foundry":
        to = _FOUNDRY_NAMES.get(fold(to), to)
    to = "".join(to.split())
    # Each tool's LAMB is another variant than ravine's, and OpenNMT-py's Adafactor another rule.
    if defines(dialect, to) and fold(to) != "lamb" and (dialect, fold(to)) != ("opennmt", "adafactor"):
        return to, find_target(to, dialect)
    recipe = find_target(to)
    name = f"ravine.{recipe.rule.__name__}" if dialect == "kohya" else to
    return name if fold(name).startswith("ravine") else f"ravine_{name}", recipe


def _source(config: TrainingConfig, overrides: Mapping[str, Any], measured: Measured) -> Source:
    values = {**config.values, **overrides}
    if values.get("lr") is not None:
        values["lr"] *= config.run.peak_lr_scale
    if config.run.max_grad_norm:
        values["max_grad_norm"] = config.run.max_grad_norm
    return Source(family_of(config.rule), values, measured)


def _lay_out(
    config: TrainingConfig, layout: Layout, name: str, target: Recipe, settings: dict[str, Setting]
) -> Block:
    block, settings = Block(), dict(settings)
    clip = settings.pop("max_grad_norm", None)
    if layout.one_block:
        block.entries["optimizer", "name"] = Setting(name, "")
        block.entries |= {("optimizer", key): setting for key, setting in settings.items()}
        if clip and clip.value != config.run.max_grad_norm:
            path = ("algorithms", "gradient_clipping")
            block.entries[*path, "clipping_type"] = Setting("norm", "keep your other algorithms beside this")
            block.entries[*path, "clipping_threshold"] = clip
        return block
    name_key = next((key for key in layout.name_keys if key in config.section), layout.name_keys[0])
    block.entries[name_key,] = Setting(name, "")
    block.entries[layout.lr_key,] = settings.pop("lr")
    if clip:
        block.entries["max_grad_norm",] = clip
    own_keys = {
        each.option: key
        for key, each in layout.option_keys.items()
        if each.needs in rule_defaults(target.rule)
    }
    if "beta1" in own_keys and "betas" in settings:
        (beta1, beta2), reason = settings.pop("betas")
        settings |= {"beta1": Setting(beta1, reason), "beta2": Setting(beta2, "")}
    for option, setting in settings.items():
        if option in own_keys:
            block.entries[own_keys[option],] = setting
        elif layout.args_key:
            block.entries[layout.args_key, option] = setting
        elif setting.value != target.options.get(option, rule_defaults(target.rule)[option]):
            block.notes.append(
                f"This config has no key for {option}={setting.value!r} ({setting.reason}). "
                "Pass it where you build the optimizer."
            )
    return block


def _add_part_lrs(
    block: Block, config: TrainingConfig, layout: Layout, stated: Mapping[str, Any], new_lr: float
) -> None:
    """The rates of a diffusion model's parts keep their proportions."""
    if not config.part_lrs:
        return
    factor = new_lr / config.options["lr"]
    keys = [key for keys in layout.part_lr_keys.values() for key in keys if key in stated]
    for key in keys:
        old = stated[key]
        new = [rounded(float(each) * factor) for each in (old if isinstance(old, list) else [old])]
        block.entries[key,] = Setting(new if isinstance(old, list) else new[0], "in proportion")
    if not keys or config.part_lrs["other"][0]:
        reason = block.entries[layout.lr_key,].reason
        block.entries[layout.lr_key,] = Setting(rounded(config.part_lrs["other"][0] * factor), reason)


def _notes(config: TrainingConfig, name: str, batch_ratio: float, needs_scale: bool) -> list[str]:
    run = config.run
    warmup = run.warmup_steps or (run.steps and run.warmup_fraction and run.steps * run.warmup_fraction)
    if run.has_warmup and not warmup and batch_ratio == 1:
        notes = ["Schedule: keep yours, with its warm-up."]
    else:
        notes = [schedule_advice(batch_ratio, run.steps, warmup)]
    if batch_ratio != 1 and run.batch_size:
        notes.append(f"Batch: {round(run.batch_size * batch_ratio):,} a step in place of {run.batch_size:,}.")
    if needs_scale:
        notes.append("LAMB's lr depends on the size of the weights: give their RMS with --weight-rms.")
    if fold(name).startswith("ravine") and config.dialect in ("ai-toolkit", "transformers", "opennmt"):
        notes.append(
            f"{config.dialect} does not know this name: build the optimizer with ravine.from_config."
        )
    return notes
