"""Some tools tell an optimizer nothing, so only the call stack shows them."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def frames_in(module: str) -> Iterator[FrameType]:
    """The callers that belong to this module or package."""
    for frame in frames() if module in sys.modules else ():
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{module}."):
            yield frame


def caller(module: str, function: str) -> FrameType | None:
    return next((frame for frame in frames_in(module) if frame.f_code.co_name == function), None)
