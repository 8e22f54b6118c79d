"""`ravine translate`."""

from typing import Annotated

import typer

from ravine._advice.translation.config import translate_config
from ravine._advice.translation.text import write_block
from ravine._cli.check import ConfigArgument, DialectOption
from ravine._cli.errors import user_errors
from ravine._config.reading import read_config

_TO_HELP = "The new optimizer, such as lion, lion8bit, lamb, adafactor, prodigy, muon or soap."
_WEIGHT_RMS_HELP = "RMS of a typical weight matrix, for LAMB. Default: 0.02."


def translate(
    config: ConfigArgument,
    to: Annotated[str, typer.Option(help=_TO_HELP)],
    batch_ratio: Annotated[float, typer.Option(help="The new batch size divided by the old.")] = 1.0,
    weight_rms: Annotated[float | None, typer.Option(help=_WEIGHT_RMS_HELP)] = None,
    dialect: DialectOption = None,
) -> None:
    """Convert a config's settings for another optimizer, and give the reason for each value."""
    with user_errors():
        found = read_config(config, dialect)
        block = translate_config(found, to, batch_ratio=batch_ratio, weight_rms=weight_rms)
    syntax = {".toml": "toml", ".json": "json"}.get(config.suffix.lower(), "yaml")
    typer.echo(write_block(block, syntax))
    remarks = [f"Remove: {', '.join(block.obsolete)}."] if block.obsolete else []
    if syntax == "json":
        # JSON has no comments.
        reasons = [f"{path[-1]}: {each.reason}" for path, each in block.entries.items() if each.reason]
        remarks = reasons + remarks
    typer.echo("\n" + "\n".join(f"# {line}" for line in (*remarks, *block.notes)))
