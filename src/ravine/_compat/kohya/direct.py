"""kohya builds a class that it is given by a dotted name, and tells it nothing of who calls."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ravine._compat.averaging import is_schedule_free
from ravine._compat.callers import caller
from ravine._optimizer.optimizer import Optimizer
from ravine._optimizer.registry import NAMED


@contextlib.contextmanager
def when_built(optimizer: Optimizer, arguments: dict[str, Any]) -> Iterator[None]:
    frame = caller("library", "get_optimizer")
    if frame and "optimizer_kwargs" in frame.f_locals and (args := frame.f_locals.get("args")):
        if is_schedule_free(optimizer) and not args.optimizer_type.lower().endswith("schedulefree"):
            args.optimizer_type += "ScheduleFree"  # Only then does it call eval() before it saves.
        # Trainers mean the defaults of the rule's first name.
        named = (defaults for cls, defaults in NAMED.values() if cls._rule is optimizer._rule)
        arguments.update({**next(named, {}), **arguments})
    yield
