"""kohya builds a class that it is given by a dotted name, and tells it nothing of who calls."""

from typing import Any

from ravine._engine.callers import caller


def kohyas_call() -> dict[str, Any] | None:
    """The variables of kohya's `get_optimizer`, if that is building this optimizer."""
    frame = caller("library", "get_optimizer")
    return frame.f_locals if frame and {"args", "optimizer_kwargs"} <= frame.f_locals.keys() else None
