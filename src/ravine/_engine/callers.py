"""Some of torch's and DeepSpeed's wrappers tell an optimizer nothing, so only the call stack shows them."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(module: str) -> Iterator[FrameType]:
    """The callers that belong to this module or package, innermost first."""
    frame: FrameType | None = sys._getframe(1) if module in sys.modules else None
    while frame:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{module}."):
            yield frame
        frame = frame.f_back


def caller(module: str, function: str) -> FrameType | None:
    return next((frame for frame in frames_in(module) if frame.f_code.co_name == function), None)
