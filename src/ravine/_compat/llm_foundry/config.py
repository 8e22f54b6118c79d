"""llm-foundry, its jobs for mcli, and the YAML that Composer had until 2022."""

import re
from collections.abc import Sequence
from typing import Any

from ravine._config.block import BlockTool
from ravine._config.choices import Choice, choose, group_options
from ravine._config.grouping import Group, GroupPattern, parse_pattern, require_module, sort_into
from ravine._config.names import RECIPES, spelling
from ravine._config.recipes import Dialect, renamed, switch
from ravine._config.sections import Section, View, count, is_blank, number
from ravine._config.tool import RunPlan, TrainingConfig, words
from ravine._config.tree import KeyPath, Unreadable, readable, spell
from ravine._patterns import first_matches

_OVERRIDE = re.compile(r"(?<![\w.])optimizer\.(\w++)=(\S++)")
# Keys by which other tools name an optimizer inside a section or block of that name.
_OF_OTHERS = words("optim optimizer optimizer_type type _component_ _target_ class_path")
_FOUNDRY_NAMES = (
    "decoupled_adamw decoupled_lionw decoupled_lionw_8b adalr_lion clip_lion no_op "
    "adam adamw radam rmsprop sgd decoupled_sgdw"
)

_NAMES = Dialect(
    {
        **{name: RECIPES[name] for name in _FOUNDRY_NAMES.split()},
        # Composer's was torch-optimizer's.
        "lamb": RECIPES["lamb"]
        .using(variant="cybertronai")
        .translating(
            clamp_value=renamed("max_weight_norm"),
            debias=switch(on={"bias_correction": True, "outer_correction": True}, off={}),
            adam=switch(on={"min_trust_ratio": 1.0, "max_trust_ratio": 1.0}, off={}),
        ),
    }
)


def _launcher_overrides(view: View) -> dict[str, str]:
    """An mcli job may override its parameters in its command: `train.py ... optimizer.lr=1e-4`."""
    command = view.sections[0].keys.get("command")
    lines = command.splitlines() if isinstance(command, str) else []
    live = " ".join(line.partition("#")[0] for line in lines)
    return {key: value.strip("\"'\\") for key, value in _OVERRIDE.findall(live)}


def _as_list(value: Any) -> list[Any]:
    return [] if is_blank(value) else value if isinstance(value, list) else [value]


def _read_group(entry: Any, choice: Choice) -> GroupPattern:
    if not isinstance(entry, dict) or "param_str_match" not in entry:
        raise ValueError(f"Each entry of param_groups needs a param_str_match, which {entry!r} lacks.")
    options = dict(entry)
    return GroupPattern(
        parse_pattern("param_str_match", options.pop("param_str_match")), group_options(choice, options)
    )


def _in_unit(duration: Any, unit: str) -> float | None:
    """Composer writes a duration as a number and a unit: 100ba, 3ep, 0.06dur."""
    match = re.fullmatch(rf"([\d_.]++(?:e[+-]?\d++)?){unit}", str(duration).strip())
    return number(match[1]) if match else None


def _composer_entries(value: Any) -> dict[str, dict[str, Any]]:
    """Named parts, from `{name: x, ...}`, `{x: {...}}` or a list of either."""
    entries: dict[str, dict[str, Any]] = {}
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and "name" in item:
            entries[str(item["name"])] = item
        elif isinstance(item, dict):
            entries |= {name: each if isinstance(each, dict) else {} for name, each in item.items()}
    return entries


class LlmFoundry(BlockTool):
    name = "llm-foundry"
    names = _NAMES
    # The second is Composer's.
    name_keys = ("optimizer", "optimizers")
    clip_key = ("algorithms", "gradient_clipping", "clipping_threshold")
    type_key = "name"
    marks = words("global_train_batch_size device_train_microbatch_size train_loader")
    hints = words("max_duration param_groups disable_grad")
    lora_keys = words("peft_config")
    setup = ""

    def stated_name(self, section: Section) -> Any:
        block = self._block(section)[1]
        if isinstance(block, list):  # Composer also takes a list of one name.
            block = {block[0]: None} if isinstance(block[0], str) else block[0]
        if isinstance(block, dict) and _OF_OTHERS.isdisjoint(block):
            return block.get("name", next(iter(block), ""))
        return block if isinstance(block, Unreadable) else None

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        keys = sections[0].keys
        is_block = isinstance(keys.get("name"), str) and not any(isinstance(x, dict) for x in keys.values())
        return sections[:1] if is_block and ("lr" in keys or spelling(keys["name"], _NAMES)) else []

    def owns(self, section: Section) -> bool:
        return self.stated_name(section) is None or super().owns(section)

    def _find(self, view: View) -> tuple[Any, dict[str, Any], KeyPath, dict[str, Any]]:
        """The name, the options, and the place and the mapping where those stand."""
        if all(key in view.anchor.keys for key in self.name_keys):
            raise ValueError(
                "The optimizer is ambiguous: the config has both optimizer and optimizers. Remove one."
            )
        path, block = self._block(view.anchor)
        block = readable(view.anchor.mapping if block is None else block, path)
        if isinstance(block, list):
            if len(block) > 1:
                raise ValueError(f"{spell(path)} lists {len(block)} optimizers. Keep one.")
            block, path = {block[0]: None} if isinstance(block[0], str) else block[0], (*path, 0)
        if "name" in block:
            options = block | _launcher_overrides(view)
            return options.pop("name"), options, path, block
        if len(block) == 1:
            [(name, options)] = block.items()
            if options is None or isinstance(options, dict):
                return name, dict(options or {}), (*path, name), options or {}
        raise ValueError(
            f"{spell(path)} does not name one optimizer: its keys are {', '.join(block)}. "
            "Add a line such as `name: decoupled_adamw`."
        )

    def read(self, view: View) -> TrainingConfig:
        name, options, path, section = self._find(view)
        if not isinstance(name, str):
            raise ValueError(f"{spell((*path, 'name'))} must name an optimizer, not {name!r}.")
        groups, frozen = (_as_list(options.pop(key, None)) for key in ("param_groups", "disable_grad"))
        choice = choose(name, _NAMES, options)
        return self._record(
            choice,
            groups=tuple(_read_group(entry, choice) for entry in groups),
            frozen=tuple(parse_pattern("disable_grad", entry) for entry in frozen),
            path=path,
            section=section,
        )

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        """The first match wins, the unmatched come first, and empty groups stay."""
        if not (patterns := config.groups):
            return None, ()
        model = require_module(params, "param_groups")
        places = first_matches((each.pattern for each in patterns), dict(model.named_parameters()))
        options = [{}, *(each.options for each in patterns)]
        groups = sort_into(model, options, lambda name, _: places.get(name, -1) + 1)
        empty = [
            each.pattern for each, group in zip(patterns, groups[1:], strict=True) if not group["params"]
        ]
        return groups, [f"param_str_match {pattern!r} takes no parameter." for pattern in empty]

    def run_plan(self, view: View) -> RunPlan:
        keys = view.anchor.keys
        schedules = _composer_entries(keys.get("scheduler", keys.get("schedulers")))
        warmup = next((each["t_warmup"] for each in schedules.values() if "t_warmup" in each), None)
        clipping = _composer_entries(keys.get("algorithms")).get("gradient_clipping", {})
        threshold = number(clipping.get("clipping_threshold", keys.get("grad_clip_norm")))
        duration = keys.get("max_duration")
        return RunPlan(
            schedule=list(schedules)[-1] if schedules else None,
            warmup_steps=_in_unit(warmup, "ba") or None,
            warmup_fraction=_in_unit(warmup, "dur") or None,
            has_warmup=bool(_in_unit(warmup, "[a-z]+")) or "warmup" in schedules if schedules else None,
            # Only a whole config can be said not to clip.
            max_grad_norm=max(threshold, 0.0) if threshold is not None else 0.0 if duration else None,
            steps=count(_in_unit(duration, "ba")),
            epochs=_in_unit(duration, "ep"),
            batch_size=count(keys.get("global_train_batch_size", keys.get("train_batch_size"))),
        )
