"""Fused PyTorch optimizers at any state precision."""

from ravine._advice.doctor import Doctor
from ravine._advice.translation.translator import translate
from ravine._config.factory import create, from_config, get_optimizer
from ravine._config.lookup import names
from ravine._demo.comparison import compare
from ravine._demo.task import Task
from ravine._integrations.trainer import for_trainer
from ravine._rules import (
    SGD,
    Adafactor,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    DAdaptAdam,
    DAdaptLion,
    Lamb,
    Lion,
    Muon,
    Prodigy,
    ScheduleFreeAdamW,
)

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "DAdaptAdam",
    "DAdaptLion",
    "Doctor",
    "Lamb",
    "Lion",
    "Muon",
    "Prodigy",
    "ScheduleFreeAdamW",
    "Task",
    "compare",
    "create",
    "for_trainer",
    "from_config",
    "get_optimizer",
    "names",
    "translate",
]
