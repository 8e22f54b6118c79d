"""`ravine check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ravine._advice.check import check_config
from ravine._cli.errors import user_errors
from ravine._config.reading import read_config

ConfigArgument = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A YAML, TOML or JSON training config.")
]
DialectOption = Annotated[
    str | None,
    typer.Option(help="ai-toolkit, kohya, transformers, llm-foundry or opennmt. By default the keys tell."),
]


def check(
    config: ConfigArgument,
    dialect: DialectOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")] = False,
) -> None:
    """Find optimizer settings that will spoil a run. Prints nothing if there are none."""
    with user_errors():
        problems = check_config(read_config(config, dialect))
    console = Console(soft_wrap=True)
    for problem in problems:
        colour = "red" if problem.severity == "error" else "yellow"
        label = (f"{problem.severity} [{problem.kind}]", f"bold {colour}")
        console.print(Text.assemble(label, " ", problem.message))
    if any(strict or problem.severity == "error" for problem in problems):
        raise typer.Exit(1)
