"""Fast, memory-efficient PyTorch optimizers.

In the equations of the docstrings, p is a parameter, g its gradient and t the number of the step.
"""

from ravine import _rules, rules, testing
from ravine._advice.translation.translator import translate
from ravine._compat.ai_toolkit.adapter import get_optimizer
from ravine._compat.building import from_config
from ravine._compat.classes import attribute as __getattr__  # noqa: F401
from ravine._compat.doctor import Doctor
from ravine._compat.startup.sitecustomize import patch_trainers
from ravine._compat.transformers.adapter import for_trainer
from ravine._config.dialects import names
from ravine._config.factory import create
from ravine._demo.comparison import compare
from ravine._demo.task import Task
from ravine._fusion.by_path import Fused
from ravine._fusion.fused import fuse
from ravine._rules import *  # noqa: F403

__all__ = [
    "Doctor",
    "Fused",
    "Task",
    "compare",
    "create",
    "for_trainer",
    "from_config",
    "fuse",
    "get_optimizer",
    "names",
    "patch_trainers",
    "rules",
    "testing",
    "translate",
]
__all__ += _rules.__all__
