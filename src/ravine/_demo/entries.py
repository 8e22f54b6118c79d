"""The optimizers of a comparison: their names, default settings and the user's changes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ravine import _rules as rules
from ravine._config.factory import create
from ravine._config.names import find_recipe, fold
from ravine._optimizer.options import DECAY_RATE, NON_NEGATIVE, Parser, parse_flag, several, suggest

EntrySpec = str | tuple[str, Mapping[str, Any]]

BASELINE = "torch.optim.AdamW"
DEFAULT_NAMES = ("adamw", "adamw8bit", "lion", "lamb", "adafactor", "prodigy")

_ADAM = {"lr": 3e-3}
_LION = {"lr": 1e-3, "betas": (0.8, 0.9)}
# Chosen on the demo task.
_SETTINGS: Mapping[type[Optimizer], Mapping[str, Any]] = {
    rules.AdamW: _ADAM,
    rules.Adam: _ADAM,
    rules.AdEMAMix: _ADAM,
    rules.Lion: _LION,
    rules.AdaLRLion: _LION,
    rules.ClipLion: _LION,
    rules.Lamb: {"lr": 0.02},
    rules.Adafactor: {"lr": 3e-3},
    rules.Muon: {"lr": 1e-2, "adjust_lr_fn": "match_rms_adamw"},
    rules.ScheduleFreeAdamW: {"lr": 3e-3},
    rules.SGD: {"lr": 0.3, "momentum": 0.9},
    rules.Adagrad: {"lr": 0.02, "initial_accumulator_value": 1e-5},
    rules.Prodigy: {"lr": 1.0, "d0": 1e-4, "use_bias_correction": True, "safeguard_warmup": True},
    rules.DAdaptAdam: {"lr": 1.0, "use_bias_correction": True},
    rules.DAdaptLion: {"lr": 1.0, "betas": (0.8, 0.9)},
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

    def build(self, model: nn.Module) -> Optimizer:
        if self.name == BASELINE:
            trainable = [param for param in model.parameters() if param.requires_grad]
            return torch.optim.AdamW(trainable, **{"fused": True, **self.options})
        return create(self.name, model, **self.options)

    @property
    def is_schedule_free(self) -> bool:
        return self.name != BASELINE and find_recipe(self.name).rule is rules.ScheduleFreeAdamW

    def with_lr(self, lr: float) -> "Entry":
        return replace(self, options={**self.options, "lr": lr})


def read_entries(specs: Iterable[EntrySpec] | Mapping[str, Mapping[str, Any]] | None) -> list[Entry]:
    """The entries, after the baseline unless they hold it themselves."""
    if isinstance(specs, str):
        specs = [specs]
    elif isinstance(specs, Mapping):
        specs = list(specs.items())
    entries = [_read_entry(spec) for spec in (DEFAULT_NAMES if specs is None else specs)]
    if all(entry.name != BASELINE for entry in entries):
        entries.insert(0, _read_entry(BASELINE))
    return entries


def _read_entry(spec: EntrySpec) -> Entry:
    match spec:
        case str():
            name, changes = _split(spec)
        case (str() as name, Mapping() as options):
            changes = dict(options)
        case _:
            raise TypeError(f"An optimizer is a name, 'name:option=value' or (name, options), not {spec!r}.")
    if fold(name) in ("torch", fold(BASELINE)):
        name, settings = BASELINE, _ADAM
        parsed = {key: _parse_baseline_option(key, value) for key, value in changes.items()}
    else:
        settings, parsed = dict(_SETTINGS.get(find_recipe(name).rule, {})), changes
    # Without decay, the rules' different defaults and conventions for it do not enter the comparison.
    defaults = {**settings, "weight_decay": 0.0} if settings else {}
    stated = ",".join(f"{key}={value}" for key, value in changes.items())
    return Entry(name, f"{name}:{stated}" if stated else name, {**defaults, **parsed})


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
