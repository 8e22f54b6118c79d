"""Loads the peer packages that do not simply import."""

import importlib
import importlib.util
import sys
import types
import typing
from pathlib import Path

import typing_extensions


def timm_optim(module):
    """One module of `timm.optim`, without the rest of timm, which needs torchvision."""
    if "timm_optim" not in sys.modules:
        package = types.ModuleType("timm_optim")
        package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
        sys.modules["timm_optim"] = package
    return importlib.import_module(f"timm_optim.{module}")


def emerging(module):
    """A module of emerging-optimizers, which uses one name that came with Python 3.12."""
    if not hasattr(typing, "override"):
        typing.override = typing_extensions.override
    return importlib.import_module(f"emerging_optimizers.{module}")
