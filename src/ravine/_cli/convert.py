"""`ravine convert`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ravine._cli.errors import user_errors
from ravine._convert import files

_TO = "torch, bitsandbytes (in 8 bits), bitsandbytes32bit, or a name of ravine's, such as adamw or adamw8bit."
_WEIGHTS = "A file with the model's weights, where the state does not show their shapes. May be repeated."


def convert(
    source: Annotated[
        Path, typer.Argument(help="A file of torch.save, or a distributed checkpoint's folder.")
    ],
    target: Annotated[Path, typer.Argument(help="Where to write the result. It must not exist.")],
    to: Annotated[str, typer.Option(help=_TO)],
    weights: Annotated[list[Path] | None, typer.Option(help=_WEIGHTS)] = None,
) -> None:
    """Convert a saved optimizer between torch, bitsandbytes and ravine's state formats."""
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
    with user_errors(), warnings.catch_warnings(record=True) as caught, bar:
        task = bar.add_task("Parameters", total=None)
        files.convert(
            source, target, to, weights or [], lambda n, of: bar.update(task, completed=n, total=of)
        )
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        typer.echo(f"Warning: {message}", err=True)
    typer.echo(f"Wrote {target}.")
