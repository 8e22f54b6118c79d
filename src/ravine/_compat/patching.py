"""Wraps a function of a trainer, once."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_Wrapper = Callable[..., Any]


def wrapping(owner: Any, name: str) -> Callable[[_Wrapper], None]:
    """The decorated function takes the place of `owner.name`, and gets the original as its first argument."""

    def install(wrapper: _Wrapper) -> None:
        original = getattr(owner, name)
        if getattr(original, "_wrapped_by_ravine", False):
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        wrapped._wrapped_by_ravine = True  # type: ignore[attr-defined]
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)

    return install
