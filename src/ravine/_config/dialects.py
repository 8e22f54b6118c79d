"""Finds a tool, and what names mean in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ravine._config.names import NATIVE, UnknownNameError, name_families, spelling
from ravine._config.recipes import Dialect
from ravine._config.tool import Tool
from ravine._optimizer.options import suggest
from ravine._optimizer.registry import fold

TOOLS: dict[str, Tool] = {}  # `_compat` fills it.


def find_tool(dialect: str) -> Tool:
    for name, tool in TOOLS.items():
        if fold(name) == fold(str(dialect)):
            return tool
    raise ValueError(f"Unknown dialect {dialect!r}. {suggest(str(dialect), TOOLS)}")


def names_of(dialect: str | None) -> Dialect:
    return NATIVE if dialect is None else find_tool(dialect).names


def names(dialect: str | None = None) -> list[str]:
    """Lists every name that `create` accepts, including the `8bit` and `4bit` forms.

    Each is listed in one spelling: case, `_` and `-` do not matter.

    Args:
        dialect: A tool whose own names to include, such as "transformers".

    Example:
        >>> "adamw8bit" in ravine.names()
        True
    """
    return sorted((name for family in name_families(names_of(dialect)) for name in family), key=fold)


@contextmanager
def pointing_to_dialects() -> Iterator[None]:
    """Turns an unknown name into the dialect that has it, if there is one."""
    try:
        yield
    except UnknownNameError as error:
        if owner := next((name for name, tool in TOOLS.items() if spelling(error.name, tool.names)), None):
            raise ValueError(
                f"The optimizer name {error.name!r} belongs to another dialect: pass dialect={owner!r}."
            ) from None
        raise
