"""One file a rule, written with `ravine.rules` alone. Each registers itself when it is imported here."""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
_CLASSES = {
    name: value
    for module in _MODULES
    for name, value in vars(module).items()
    if isinstance(value, type) and "_rule" in vars(value)
}
globals().update(_CLASSES)
# llm-foundry's three are known by their names only.
__all__ = sorted(_CLASSES.keys() - {"AdaLRLion", "ClipLion", "NoOp"})
