"""The names under which rules have registered, those of other packages included."""

import functools
import importlib.metadata
import re
import warnings
from collections.abc import Mapping
from typing import Any

# Each name's class, and the defaults in which it differs from that.
NAMED: dict[str, tuple[type[Any], Mapping[str, Any]]] = {}


def fold(name: str) -> str:
    """The form in which names are compared: case, spaces, `_`, `-` and `.` do not matter."""
    return re.sub(r"[\s_.-]", "", name).lower()


def register(name: str, rule: type[Any], defaults: Mapping[str, Any]) -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]*", name) or re.search(
        r"^(ravine|paged)|(bit|fp32|bf16)$", fold(name)
    ):
        raise ValueError(
            f"{name!r} cannot be an optimizer's name. Use letters, digits and _, without the prefixes ravine "
            "and paged or a format's suffix, which every name takes anyway."
        )
    for known, (other, _) in NAMED.items():
        # A notebook's cell may be run again.
        is_same = (other.__module__, other.__name__) == (rule.__module__, rule.__name__)
        if fold(known) == fold(name) and not is_same:
            raise ValueError(
                f"The name {known!r} is taken by {other.__module__}.{other.__name__}. Choose another."
            )
    NAMED[name] = rule, defaults


@functools.cache
def load_installed() -> None:
    """Imports the modules that other packages list as entry points. Their rules then register themselves."""
    for entry in importlib.metadata.entry_points(group="ravine.rules"):
        try:
            entry.load()
        except Exception as error:
            warnings.warn(f"The optimizers of {entry.value} could not be loaded: {error!r}", stacklevel=2)
