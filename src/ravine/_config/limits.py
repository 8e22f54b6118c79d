"""How large and how deep a config may be. Each check ends before the work that it guards."""

from collections.abc import Mapping
from typing import Any

MAX_BYTES = 2**20
MAX_DEPTH = 32
# Sizes count characters, plus VALUE_SIZE a value. No file within MAX_BYTES spells out MAX_SIZE.
VALUE_SIZE = 8
MAX_SIZE = 16 * MAX_BYTES

TOO_DEEP = f"The config is nested over {MAX_DEPTH} levels deep, or contains itself."


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)


def check_size(size: int = 0, *, repeated: int = 0) -> None:
    """`repeated` is the size that aliases or references add."""
    if size > MAX_SIZE or repeated > MAX_BYTES:
        raise ValueError(
            "The config is too large once its aliases and references are expanded. "
            "Pass only the section that holds the optimizer's settings."
        )


def check_tree(tree: Any) -> None:
    """Refuse a tree that would be too large or deep written out. Shared parts are visited once."""
    measured: dict[int, tuple[int, int, Any]] = {}
    repeated = 0

    def measure(node: Any, depth: int) -> tuple[int, int]:
        nonlocal repeated
        if not isinstance(node, Mapping | list | tuple):
            return VALUE_SIZE + (len(node) if isinstance(node, str) else 0), 0
        if id(node) in measured:
            repeated += measured[id(node)][0]
            check_size(repeated=repeated)
        else:
            check_depth(depth + 1)
            size, height = VALUE_SIZE, 0
            for child in node.values() if isinstance(node, Mapping) else node:
                child_size, child_height = measure(child, depth + 1)
                size, height = size + child_size, max(height, child_height)
                check_size(size)
            # Holding the node keeps its id from being reused.
            measured[id(node)] = size, height + 1, node
        size, height, _ = measured[id(node)]
        check_depth(depth + height)
        return size, height

    measure(tree, 0)
