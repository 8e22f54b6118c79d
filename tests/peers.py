"""Loads the peer packages that do not simply import."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path


def timm_optim(module):
    """One module of `timm.optim`, without the rest of timm, which needs torchvision."""
    if "timm_optim" not in sys.modules:
        package = types.ModuleType("timm_optim")
        package.__path__ = [str(Path(importlib.util.find_spec("timm").origin).parent / "optim")]
        sys.modules["timm_optim"] = package
    return importlib.import_module(f"timm_optim.{module}")
