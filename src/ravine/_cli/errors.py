"""How commands report bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from ravine._optimizer.options import brief_errors


@contextmanager
def user_errors() -> Iterator[None]:
    """Shows an error of the user's as one message, and exits with status 2."""
    try:
        with brief_errors():
            yield
    except (ValueError, TypeError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
