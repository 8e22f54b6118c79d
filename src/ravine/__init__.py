"""Fused PyTorch optimizers at any state precision."""

from ravine._advice.doctor import Doctor
from ravine._advice.translation.translator import translate
from ravine._config.factory import create
from ravine._config.tools import names
from ravine._demo.comparison import compare
from ravine._demo.task import Task
from ravine._integrations.ai_toolkit import get_optimizer
from ravine._integrations.building import from_config
from ravine._integrations.classes import attribute as __getattr__  # noqa: F401
from ravine._integrations.startup.sitecustomize import patch_trainers
from ravine._integrations.transformers import for_trainer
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
    "patch_trainers",
    "translate",
]
