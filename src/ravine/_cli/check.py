"""`ravine check`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ravine._advice.check import CHECKED, check_config
from ravine._cli.errors import user_errors
from ravine._config.dialects import TOOLS
from ravine._config.reading import read_config

_SHOWN = ("lr", "betas", "momentum", "weight_decay", "state_format")
_CONFIG_HELP = "A YAML, TOML or JSON training config."
_DIALECT_HELP = f"The tool that the config is for: {', '.join(TOOLS)}. By default the keys tell."
ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help=_CONFIG_HELP)]
DialectOption = Annotated[str | None, typer.Option(help=_DIALECT_HELP)]


def check(
    config: ConfigArgument,
    dialect: DialectOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")] = False,
) -> None:
    """Find optimizer settings that will spoil a run."""
    with user_errors():
        found = read_config(config, dialect)
        problems = check_config(found)
    console = Console(soft_wrap=True)
    for problem in problems:
        colour = "red" if problem.severity == "error" else "yellow"
        label = (f"{problem.severity} [{problem.kind}]", f"bold {colour}")
        console.print(Text.assemble(label, " ", problem.message))
    shown = ", ".join(f"{key}={value}" for key, value in found.values.items() if key in _SHOWN)
    verdict = f"{len(problems)} problem{'s' * (len(problems) > 1)}" if problems else "no problems"
    reading = f"Read as {found.dialect}: {found.rule.__name__}({shown})."
    console.print(Text(f"{reading} Checked {CHECKED}: {verdict}."))
    if any(strict or problem.severity == "error" for problem in problems):
        raise typer.Exit(1)
