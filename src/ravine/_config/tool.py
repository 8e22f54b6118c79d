"""What is known of a training tool, and the record of what one of its configs asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from ravine._config.choices import Choice
from ravine._config.grouping import Group, GroupPattern
from ravine._config.names import NATIVE, is_ravines, spelling
from ravine._config.recipes import Dialect, settled
from ravine._config.sections import Section, View, count, number
from ravine._config.tree import KeyPath
from ravine._optimizer.optimizer import RuleOptimizer


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class RunPlan:
    """What a config says about the run around the optimizer, for advice. None where it does not say."""

    schedule: str | None = None
    warmup_steps: float | None = None
    warmup_fraction: float | None = None
    has_warmup: bool | None = None
    # 0 means no clipping. Where the key is absent this is the tool's default.
    max_grad_norm: float | None = None
    steps: int | None = None
    epochs: float | None = None
    # Samples (tokens, if OpenNMT-py batches by them) in one step, accumulation included.
    batch_size: int | None = None
    # The highest lr of the run over the stated one.
    peak_lr_scale: float = 1.0


def warmup(amount: Any, fraction: Any = None) -> dict[str, Any]:
    """The fields of a RunPlan. An amount below 1 is a share of the run."""
    steps, share = number(amount) or None, number(fraction) or None
    if steps and steps < 1:
        steps, share = None, steps
    return {"warmup_steps": steps, "warmup_fraction": share, "has_warmup": bool(steps or share)}


def batch_size(size: Any, accumulation: Any) -> int | None:
    samples = count(size)
    return samples and samples * (count(accumulation) or 1)


def word(value: Any) -> str:
    return str(value).strip().lower()


@dataclass(frozen=True)
class TrainingConfig:
    tool: "Tool"
    choice: Choice = field(compare=False)
    # The name's recipe with what the config states, parsed.
    options: dict[str, Any]
    rule: type[RuleOptimizer]
    groups: tuple[GroupPattern, ...] = ()
    frozen: tuple[str, ...] = ()
    # The rates of parts of the model that the tool will use, by the key that states them.
    part_lrs: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # Whatever else the tool's `groups` needs.
    details: dict[str, Any] = field(default_factory=dict)
    notices: tuple[Warning, ...] = field(default=(), compare=False)
    run: RunPlan = field(default_factory=RunPlan, compare=False)
    trains_lora: bool = field(default=False, compare=False)
    document: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    path: KeyPath = field(default=(), compare=False)
    section: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def dialect(self) -> str:
        return self.tool.name

    @property
    def name(self) -> str:
        """As the config spells it."""
        return self.choice.name

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every option. Raises if the rule's constructor would."""
        return settled(self.rule, self.options)


class Tool:
    name: ClassVar[str]
    names: ClassVar[Dialect]
    # The keys that name the optimizer, or that hold its block.
    name_keys: ClassVar[tuple[str, ...]]
    # Keys that only this tool has, and only when it trains.
    marks: ClassVar[frozenset[str]] = frozenset()
    # Keys that tell it from other tools, but that its configs for inference or data have too.
    hints: ClassVar[frozenset[str]] = frozenset()
    # For a tool that shares most keys with another: without one of these, a config is the other's.
    needs_one_of: ClassVar[frozenset[str]] = frozenset()
    # Keys that show that a LoRA is trained.
    lora_keys: ClassVar[frozenset[str]] = frozenset()
    # How it takes a name of ravine's: as `ravine_lion`, as `ravine.Lion`, or not at all.
    takes_ravine: ClassVar[Literal["prefix", "class", None]] = "prefix"
    # What it needs besides that name, for `ravine translate` to say.
    setup: ClassVar[str] = "start the training with `ravine run`"

    def stated_name(self, section: Section) -> Any:
        """The name of the optimizer, if the section gives one as this tool does."""
        raise NotImplementedError

    def default_anchors(self, sections: list[Section]) -> list[Section]:
        """The sections that set up an optimizer without naming one."""
        return []

    def anchors(self, sections: list[Section]) -> list[Section]:
        named = [each for each in sections if self.stated_name(each) is not None]
        return named or self.default_anchors(sections)

    def owns(self, section: Section) -> bool:
        """Whether the way in which the section names its optimizer leaves no doubt of the tool."""
        name = str(self.stated_name(section))
        return is_ravines(name) or (bool(spelling(name, self.names)) and not _is_common(name))

    def view(self, anchor: Section, sections: list[Section]) -> View:
        return View(anchor, sections)

    def read(self, view: View) -> TrainingConfig:
        raise NotImplementedError

    def run_plan(self, view: View) -> RunPlan:
        return RunPlan()

    def groups(self, config: TrainingConfig, params: Any) -> tuple[list[Group] | None, Sequence[str]]:
        """The tool's groups in its own order, so that its checkpoints line up, and any warnings."""
        return None, ()

    def _record(self, choice: Choice, **fields: Any) -> TrainingConfig:
        notices = (*choice.notices, *fields.pop("notices", ()))
        return TrainingConfig(self, choice, choice.options, choice.recipe.rule, notices=notices, **fields)


def _is_common(name: str) -> bool:
    """Many tools have an `adamw` or an `adamw8bit`."""
    stem = name.lower().removesuffix("8bit").rstrip("_")
    return bool(spelling(stem, NATIVE)) and "decoupled" not in stem
