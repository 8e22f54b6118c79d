"""Translates a training config, and writes the result in that tool's own keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ravine._advice.translation.measure import Measured
from ravine._advice.translation.source import Source, family_of
from ravine._advice.translation.targets import Setting, Settings, rounded
from ravine._advice.translation.translator import Translator, find_target, schedule_advice
from ravine._config.block import BlockTool
from ravine._config.flat import FlatTool
from ravine._config.names import NATIVE, is_ravines, spelling
from ravine._config.recipes import Recipe, rule_defaults
from ravine._config.sections import list_sections
from ravine._config.tool import Tool, TrainingConfig
from ravine._optimizer.options import POSITIVE, optional
from ravine._optimizer.registry import fold

# llm-foundry's own names for these rules, which bring its convention for weight decay.
_FOUNDRY_NAMES = {"lion": "decoupled_lionw", "adamw": "decoupled_adamw", "lion8bit": "decoupled_lionw_8b"}


@dataclass
class OptimizerBlock:
    """Keys to put into the config. A key inside `args_key` or llm-foundry's block has the path of both."""

    entries: dict[tuple[str, ...], Setting] = field(default_factory=dict)
    # Keys of the old optimizer that nothing here replaces.
    obsolete: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # A GUI keeps the arguments in one text field, where a file for its scripts has a list.
    has_one_string: bool = False


def translate_config(
    config: TrainingConfig, to: str, *, batch_ratio: float = 1.0, weight_rms: float | None = None
) -> OptimizerBlock:
    batch_ratio = POSITIVE("batch_ratio", batch_ratio)
    name, target = _name_for(to, config.tool)
    measured = Measured(weight_rms=optional(POSITIVE)("weight_rms", weight_rms))
    source = _source(config, {}, measured)
    translator = Translator(source, target, batch_ratio)
    settings = translator.settings()
    if (peak := config.run.peak_lr_scale) != 1:
        lr, reason = settings["lr"]
        settings["lr"] = Setting(rounded(lr / peak), f"{reason}; / {peak:.3g}, your schedule's peak factor")
    tool = config.tool
    if isinstance(tool, FlatTool):
        block = _lay_out_flat(config, tool, name, target, settings)
    else:
        assert isinstance(tool, BlockTool)
        block = _lay_out_block(config, tool, name, settings)
    if config.groups:
        groups = [
            {"param_str_match": pattern, **translator.group_options(_source(config, options, measured))}
            for pattern, options in config.groups
        ]
        block.entries["optimizer", "param_groups"] = Setting(groups, "each in proportion to the above")
        if any(options.keys() - {"lr", "weight_decay"} for _, options in config.groups):
            block.notes += ["Only lr and weight_decay are translated in param_groups; the rest is dropped."]
    if config.frozen:
        block.entries["optimizer", "disable_grad"] = Setting(list(config.frozen), "unchanged")
    stated = {key: value for each in list_sections(config.document) for key, value in each.keys.items()}
    old_keys = list(tool.name_keys)
    if isinstance(tool, FlatTool):
        _add_part_lrs(block, config, tool, stated, settings["lr"].value)
        keys = (*tool.name_keys, *tool.name_flags, *tool.option_keys)
        old_keys = [tool.args_key] if tool.args_key else []
        old_keys += [key for key in keys if not isinstance(stated.get(key), dict)]
    written = {path[0] for path in block.entries}
    block.obsolete = [key for key in old_keys if key not in written and stated.get(key) not in (None, False)]
    block.notes += _notes(config, batch_ratio, needs_scale="min_trust_ratio" in settings and not weight_rms)
    if is_ravines(next(iter(block.entries.values())).value) and tool.setup:
        block.notes.append(f"For {tool.name} to know this name, {tool.setup}.")
    return block


def _name_for(to: str, tool: Tool) -> tuple[str, Recipe]:
    """The tool's own name, in its own spelling, where that is the same rule; otherwise ravine's."""
    if tool.name == "llm-foundry":
        to = _FOUNDRY_NAMES.get(fold(to), to)
    to = "".join(to.split())
    tools_name = spelling(to, tool.names)
    # Each tool's LAMB and Muon is another variant than ravine's, and a name that is lacking another rule.
    if tools_name and tools_name in tool.names.recipes and fold(to) not in ("lamb", "muon"):
        target = find_target(tools_name, tool.names)
        if family_of(target.rule) != "lion":  # Only ravine's Lion has `caution`.
            return tools_name, target
    recipe = find_target(to)
    if tool.takes_ravine is None:
        choices = ", ".join(tool.names.recipes)
        raise ValueError(f"{tool.name} builds only {choices} from its config, not {to}.")
    state_format = recipe.options.get("state_format", "")
    bare = fold(to).removeprefix("ravine")
    stem = spelling(bare, NATIVE) or spelling(bare.removesuffix(state_format), NATIVE) or bare
    suffix = "" if fold(stem) == bare else state_format
    if tool.takes_ravine == "class":
        class_name = recipe.rule.__name__ if fold(stem) == fold(recipe.rule.__name__) else stem
        return f"ravine.{class_name}{suffix}", recipe
    return f"ravine_{stem}{suffix}", recipe


def _source(config: TrainingConfig, overrides: Mapping[str, Any], measured: Measured) -> Source:
    values = {**config.values, **overrides}
    if values.get("lr") is not None:
        values["lr"] *= config.run.peak_lr_scale
    if config.run.max_grad_norm:
        values["max_grad_norm"] = config.run.max_grad_norm
    return Source(family_of(config.rule), values, measured)


def _split_betas(settings: Settings) -> None:
    if "betas" in settings:
        (beta1, beta2), reason = settings.pop("betas")
        settings |= {"beta1": Setting(beta1, reason), "beta2": Setting(beta2, "")}


def _lay_out_block(config: TrainingConfig, tool: BlockTool, name: str, settings: Settings) -> OptimizerBlock:
    block, settings = OptimizerBlock(), dict(settings)
    key = next((str(part) for part in config.path if part in tool.name_keys), "optimizer")
    key = "optimizer" if key == "optimizers" else key
    block.entries[key, tool.type_key] = Setting(name, "")
    # Each tool's own classes lack the option, and a loop that clips already would do it twice.
    clip = settings.pop("max_grad_norm", None) if tool.clip_key else None
    if tool.names.separate_betas:
        _split_betas(settings)
    inside = (key, *filter(None, [tool.options_key]))
    block.entries |= {(*inside, option): setting for option, setting in settings.items()}
    kept = [option for option in tool.call_keys if option in config.section]
    block.entries |= {(key, option): Setting(config.section[option], "") for option in kept}
    if clip and clip.value != config.run.max_grad_norm:
        if tool.name == "llm-foundry":
            by_norm = Setting("norm", "keep your other algorithms beside this")
            block.entries[*tool.clip_key[:-1], "clipping_type"] = by_norm
        block.entries[tool.clip_key] = clip
    return block


def _lay_out_flat(
    config: TrainingConfig, tool: FlatTool, name: str, target: Recipe, settings: Settings
) -> OptimizerBlock:
    block, settings = OptimizerBlock(has_one_string="optimizer" in config.section), dict(settings)
    clip = settings.pop("max_grad_norm", None)
    name_key = next((key for key in tool.name_keys if key in config.section), tool.name_keys[0])
    block.entries[name_key,] = Setting(name, "")
    block.entries[tool.lr_key,] = settings.pop("lr")
    if clip:
        block.entries["max_grad_norm",] = clip
    known = rule_defaults(target.rule)
    key_of = {spec.option: key for key, spec in reversed([*tool.option_keys.items()]) if spec.needs in known}
    if "beta1" in key_of:
        _split_betas(settings)
    defaults = {**known, **target.options}
    for option, setting in settings.items():
        if option in key_of:
            block.entries[key_of[option],] = setting
        elif tool.args_key and (tool.passes_args or setting.value != defaults[option]):
            block.entries[tool.args_key, option] = setting
    if not (tool.passes_args or is_ravines(name)) and any(path[0] == tool.args_key for path in block.entries):
        block.entries[name_key,] = Setting(f"ravine_{name}", "the tool's own would drop the arguments below")
    return block


def _add_part_lrs(
    block: OptimizerBlock, config: TrainingConfig, tool: FlatTool, stated: Mapping[str, Any], new_lr: float
) -> None:
    """The rates of a model's parts keep their proportions."""
    factor = new_lr / (config.options.get("lr") or new_lr)
    keys = [key for key in tool.part_lr_keys if key in stated and "lr" in config.options]
    for key in (*keys, tool.lr_key) if keys else ():
        old = stated.get(key, tool.default_lr)
        items = old if isinstance(old, list) else str(old).replace(",", " ").split()
        new = [rounded(float(each) * factor) for each in items]
        reason = block.entries[key,].reason if key == tool.lr_key else "in proportion"
        if key != tool.lr_key or new[0]:
            block.entries[key,] = Setting(new if isinstance(old, list) or len(new) > 1 else new[0], reason)
    if "lr_groups" in config.part_lrs:
        block.notes.append(f"Multiply each lr in lr_groups by {factor:.3g}.")


def _notes(config: TrainingConfig, batch_ratio: float, needs_scale: bool) -> list[str]:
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
    return notes
