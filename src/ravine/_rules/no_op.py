"""llm-foundry's optimizer for runs that only evaluate."""

from ravine.rules import Optimizer


class NoOp(Optimizer, transforms=[], names="no_op", signature="", lr=0.0):
    """Calls the closure and moves nothing. It takes no options, and its groups have lr 0."""
