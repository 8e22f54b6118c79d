"""kohya builds a class that it is given by a dotted name, and tells it nothing of who calls."""

from typing import Any

from ravine._engine.callers import caller


def kohyas_arguments() -> Any:
    """kohya's `args`, if its `get_optimizer` is building this optimizer by itself; otherwise None."""
    frame = caller("library", "get_optimizer")
    return frame.f_locals.get("args") if frame and "optimizer_kwargs" in frame.f_locals else None
