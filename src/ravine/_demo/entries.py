"""The optimizers of a comparison: their names, default settings and the user's changes."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ravine._config.factory import create
from ravine._config.names import find_recipe, is_ravines
from ravine._config.recipes import rule_defaults
from ravine._fusion.by_path import imported, literal
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, Parser, parse_flag, several, suggest
from ravine._optimizer.registry import fold

Builder = Callable[..., Optimizer]
EntrySpec = str | Builder | tuple[str | Builder, Mapping[str, Any]]

BASELINE = "torch.optim.AdamW"
DEFAULT_NAMES = ("adamw", "adamw8bit", "lion", "lamb", "adafactor", "prodigy")

# For each kind of rule. Chosen on the demo task.
_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "adam": {"lr": 3e-3},
    "lion": {"lr": 1e-3, "betas": (0.8, 0.9)},
    "lamb": {"lr": 0.02},
    "adafactor": {"lr": 3e-3},
    "muon": {"lr": 1e-2, "adjust_lr_fn": "match_rms_adamw"},
    "rmsprop": {"lr": 1e-3},
    "sgd": {"lr": 0.3, "momentum": 0.9},
    "adagrad": {"lr": 0.02, "initial_accumulator_value": 1e-5},
    "prodigy": {"lr": 1.0, "d0": 1e-4, "use_bias_correction": True, "safeguard_warmup": True},
    "dadapt_adam": {"lr": 1.0, "use_bias_correction": True},
    "dadapt_lion": {"lr": 1.0, "betas": (0.8, 0.9)},
}
_BASELINE_OPTIONS: Mapping[str, Parser] = {
    "lr": NON_NEGATIVE,
    "betas": several(2, DECAY_RATE),
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "amsgrad": parse_flag,
    "fused": parse_flag,
}


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    options: Mapping[str, Any]
    # For an optimizer that is not built by its name.
    builder: Builder | None = None
    is_schedule_free: bool = False

    def build(self, model: nn.Module) -> Optimizer:
        if self.builder is None:
            return create(self.name, model, **self.options)
        params = [param for param in model.parameters() if param.requires_grad]
        try:
            optimizer = self.builder(params, **self.options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot build {self.label}: {error}") from error
        if not isinstance(optimizer, Optimizer):
            found = type(optimizer).__name__
            raise TypeError(f"{self.label} must give a torch.optim.Optimizer, not {found}.")
        return optimizer

    def with_lr(self, lr: float) -> "Entry":
        return replace(self, options={**self.options, "lr": lr})


def read_entries(specs: Iterable[EntrySpec] | Mapping[Any, Mapping[str, Any]] | None) -> list[Entry]:
    """The entries, after the baseline unless they hold it themselves."""
    if isinstance(specs, str) or callable(specs):
        specs = [specs]
    elif isinstance(specs, Mapping):
        specs = list(specs.items())
    entries = [_read_entry(spec) for spec in (DEFAULT_NAMES if specs is None else specs)]
    if all(entry.name != BASELINE for entry in entries):
        entries.insert(0, _read_entry(BASELINE))
    return entries


def _read_entry(spec: EntrySpec) -> Entry:
    named: str | Builder
    match spec:
        case str():
            named, changes = _split(spec)
        case (first, Mapping() as options) if isinstance(first, str) or callable(first):
            named, changes = first, dict(options)
        case _ if callable(spec):
            named, changes = spec, {}
        case _:
            raise TypeError(
                f"An optimizer is a name, 'name:option=value', a class or (either, options), not {spec!r}."
            )
    name = named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)
    builder: Builder | None = None
    parsed = changes
    # Without decay, the rules' different defaults and conventions for it do not enter the comparison.
    defaults: dict[str, Any] = {"weight_decay": 0.0}
    if isinstance(named, str) and fold(name) in ("torch", fold(BASELINE)):
        name, builder = BASELINE, partial(torch.optim.AdamW, fused=True)
        defaults = {**_SETTINGS["adam"], **defaults}
        parsed = {key: _parse_baseline_option(key, value) for key, value in changes.items()}
    elif callable(named) or ("." in name and not is_ravines(name)):
        builder = named if callable(named) else imported(name)
        defaults = defaults if "weight_decay" in inspect.signature(builder).parameters else {}
        parsed = {key: literal(value) for key, value in changes.items()} if isinstance(spec, str) else changes
    else:
        rule = find_recipe(name).rule
        settings = {**_SETTINGS.get(rule._rule.kind, {}), **defaults}
        defaults = {key: value for key, value in settings.items() if key in rule_defaults(rule)}
    stated = ",".join(f"{key}={value}" for key, value in changes.items())
    return Entry(name, f"{name}:{stated}" if stated else name, defaults | parsed, builder)


def _split(spec: str) -> tuple[str, dict[str, Any]]:
    """Reads "lion:lr=3e-4,betas=0.9,0.99": a comma starts a new option only before `key=`."""
    name, _, rest = spec.partition(":")
    changes: dict[str, Any] = {}
    for part in re.split(r"[,\s]+(?=[A-Za-z_][\w-]*\s*=)", rest.strip(", ")) if rest.strip() else []:
        key, equals, value = (piece.strip() for piece in part.partition("="))
        key = key.replace("-", "_")
        if not (key and equals and value):
            raise ValueError(f"Cannot read {part!r} in {spec!r}. Write it like lion:lr=3e-4,betas=0.9,0.99.")
        if key in changes:
            raise ValueError(f"{spec!r} sets {key} twice. Remove one.")
        changes[key] = value
    if "=" in name:
        raise ValueError(f"Cannot read {spec!r}. Options follow a name and a colon, as in lion:lr=3e-4.")
    return name.strip(), changes


def _parse_baseline_option(key: str, value: Any) -> Any:
    if key not in _BASELINE_OPTIONS:
        raise ValueError(f"Unknown option {key!r} for {BASELINE}. {suggest(key, _BASELINE_OPTIONS)}")
    return _BASELINE_OPTIONS[key](key, value)
