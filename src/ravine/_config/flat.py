"""Tools that keep the optimizer's name, its lr and its other options under separate keys."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ravine._config.arguments import parse_arguments
from ravine._config.choices import Choice, choose
from ravine._config.names import find_recipe
from ravine._config.recipes import rule_defaults
from ravine._config.sections import Section, View
from ravine._config.tool import Tool, TrainingConfig, word
from ravine._config.tree import same
from ravine._optimizer.options import NON_NEGATIVE, Parser
from ravine._optimizer.registry import fold

_ARGS_KEYS = ("optimizer_params", "optimizer_args", "optim_args")
# Options that people write beside the optimizer's name, where their tool never looks.
_OFTEN_MISPLACED = re.compile(
    r"weight_decay|betas|eps|momentum|state_format|d_coef|adam_(?:beta|eps|weight)\w*"
)
# A rate for some part of the model. A schedule's own rates are not the optimizer's business.
_PART_RATE = re.compile(r"(?!.*(?:min|max|end|final|init|start|warmup))(?:\w+_(?:lr|learning_rate))")


@dataclass(frozen=True)
class OptionKey:
    """A config key that sets `option`, for those rules that have the argument `needs`."""

    option: str
    needs: str
    convert: Parser = lambda name, value: value
    # What the key sets for the other rules.
    otherwise: "OptionKey | None" = None


ADAM_BETAS = {
    f"adam_{beta}": OptionKey(beta, "betas", otherwise=OptionKey(beta, "adamw_betas"))
    for beta in ("beta1", "beta2")
}
ADAM_EPSILON = OptionKey("eps", "betas", otherwise=OptionKey("adamw_eps", "adamw_eps"))
WEIGHT_DECAY = OptionKey("weight_decay", "weight_decay")


def is_set(value: Any) -> bool:
    return word(value) not in ("none", "false", "0", "0.0", "no", "off")


class FlatTool(Tool):
    lr_key: ClassVar[str] = "learning_rate"
    default_name: ClassVar[str]
    # None if the tool has no default.
    default_lr: ClassVar[float | None] = None
    # Holds options as a mapping, a list of `key=value` or one string.
    args_key: ClassVar[str | None] = None
    # Whether the tool hands all of those to its own optimizers.
    passes_args: ClassVar[bool] = False
    # A later key overrides an earlier one that sets the same option.
    option_keys: ClassVar[Mapping[str, OptionKey]] = {}
    # Keys of the tool's scheduler that a rule with a schedule of its own reads too.
    schedule_keys: ClassVar[Mapping[str, OptionKey]] = {}
    # Switches that stand for a name.
    name_flags: ClassVar[Mapping[str, str]] = {}
    # Keys that give a part of the model its own lr.
    part_lr_keys: ClassVar[tuple[str, ...]] = ()
    # Keys that the tool accepts and never uses.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    # Keys that change the optimizer in a way that ravine lacks, each with what it asks for.
    lacking_keys: ClassVar[Mapping[str, str]] = {}

    def stated_name(self, section: Section) -> Any:
        values = (section.keys.get(key) for key in self.name_keys)
        return next((each for each in values if each is not None and not isinstance(each, dict | list)), None)

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        for keys in ({self.lr_key}, {self.args_key, *self.name_flags, *self.option_keys}):
            if found := [each for each in sections if not keys.isdisjoint(each.keys)]:
                return found
        return [each for each in sections if not self.marks.isdisjoint(each.keys)][:1]

    def read(self, view: View) -> TrainingConfig:
        notices = self._check_keys(view)
        choice = self.choose(view, self._name(view))
        return self._record(choice, notices=notices, path=view.anchor.path, section=view.anchor.mapping)

    def choose(self, view: View, name: str, **overrides: Any) -> Choice:
        options = self.stated_options(view, name) | overrides
        if "lr" not in options and "lr" in rule_defaults(find_recipe(name, self.names).rule):
            options["lr"] = self._default_lr(view)
        return choose(name, self.names, options)

    def _default_lr(self, view: View) -> float:
        if self.default_lr is None:
            raise ValueError(f"The config has no {self.lr_key}, and {self.name} has no default. State it.")
        return self.default_lr

    def _name(self, view: View) -> str:
        name_keys = [key for key in self.name_keys if key in view.overrides] or self.name_keys
        stated = [(key, name) for key in name_keys if (name := view.get(key)) is not None]
        stated += [(flag, name) for flag, name in self.name_flags.items() if view.flag(flag)]
        for key, name in stated:
            if not isinstance(name, str):
                raise ValueError(f"{key} must be the name of an optimizer, not {name!r}.")
            if fold(name) != fold(stated[0][1]):
                raise ValueError(
                    f"The optimizer is ambiguous: {stated[0][0]} says {stated[0][1]!r} "
                    f"but {key} says {name!r}. Remove one."
                )
        return stated[0][1] if stated else self.default_name

    def target_of(self, key: OptionKey, rule: Any) -> OptionKey | None:
        """What a key sets for this rule, if anything."""
        known = rule_defaults(rule)
        target = key if key.needs in known else key.otherwise
        # Lion has Adam's betas and yet no eps.
        applies = target and target.needs in known and (target.option in known or "beta" in target.option)
        # CAME's eps is a pair, which is added to squares.
        return target if target and applies and not isinstance(known.get(target.option), tuple) else None

    def stated_options(self, view: View, name: str) -> dict[str, Any]:
        """The options that the config gives this rule, from its own keys and from its argument string."""
        rule, options = find_recipe(name, self.names).rule, {}
        keys = {self.lr_key: OptionKey("lr", "lr"), **self.option_keys, **self.schedule_keys}
        for key, each in keys.items():
            if (target := self.target_of(each, rule)) and (value := view.get(key)) is not None:
                options[target.option] = target.convert(key, value)
        if not self.args_key:
            return options
        arguments = parse_arguments(view.get(self.args_key, headings=True), self.args_key)
        for option in arguments.keys() & options.keys() & {"lr", "weight_decay"}:
            if not (same(options[option], arguments[option]) or same(options[option], 0)):
                raise ValueError(
                    f"{option} is ambiguous: the config says {options[option]!r} "
                    f"but its {self.args_key} says {arguments[option]!r}. Remove one."
                )
        return options | arguments

    def stated_rates(self, view: View) -> dict[str, tuple[float, ...]]:
        rates = {}
        for key in self.part_lr_keys:
            if (value := view.get(key)) is not None:
                items = value.replace(",", " ").split() if isinstance(value, str) else value
                items = items if isinstance(items, list) else [items]
                rates[key] = tuple(NON_NEGATIVE(key, item) for item in items)
        return rates

    def _check_keys(self, view: View) -> list[Warning]:
        """A key that changes the optimizer is read or refused. One that the tool skips gets a warning."""
        self._check_spelling(view)
        keys = {key for section in view.sections for key in section.keys} | view.overrides.keys()
        read = {self.lr_key, *self.part_lr_keys, *self.unused_keys}
        unread = sorted(filter(_PART_RATE.fullmatch, keys - read))
        rates = dict.fromkeys(unread, "a rate of its own for some part")
        for key, meaning in (rates | dict(self.lacking_keys)).items():
            if key in keys and is_set(view.get(key)):
                raise ValueError(
                    f"{key} asks for {meaning}, which ravine cannot build from a config. Remove it, or build "
                    "the optimizer with ravine.create."
                )
        place = f"has no effect at {view.anchor.label}, in {self.name} or here."
        remedy = f" Put it in {self.args_key}." if self.args_key else ""
        lr = view.first(self.lr_key)
        misplaced = (
            x for x in view.anchor.keys if _OFTEN_MISPLACED.fullmatch(x) and x not in self.option_keys
        )
        texts = [f"{x} {place}{self._nearest_key(x) or remedy}" for x in misplaced]
        texts += [f"{key} {place}" for key in self.unused_keys if not same(view.first(key, default=lr), lr)]
        return list(map(UserWarning, texts))

    def _nearest_key(self, key: str) -> str:
        near = difflib.get_close_matches(key, self.option_keys, n=1, cutoff=0.75)
        return f" Did you mean {near[0]}?" if near else ""

    def _check_spelling(self, view: View) -> None:
        """The tools skip keys that they do not know, and then train with a default that nobody chose."""
        keys = view.anchor.keys
        for key in _ARGS_KEYS:
            if key in keys and key != self.args_key:
                remedy = f"Rename it to {self.args_key}" if self.args_key else "Remove it"
                raise ValueError(f"{key} is another tool's key, but this is read as {self.name}. {remedy}.")
        others = [each for each in keys if each not in (*self.name_keys, *self.part_lr_keys)]
        for key in filter(None, (self.lr_key, self.args_key, self.name_keys[0])):
            if view.get(key, headings=True) is None:
                synonyms = {"lr", "learning_rate"} if key == self.lr_key else set()
                if near := [*synonyms & keys.keys(), *difflib.get_close_matches(key, others, 1, 0.88)]:
                    raise ValueError(
                        f"The config has {near[0]!r} but no {key!r}, which is what {self.name} reads."
                    )
