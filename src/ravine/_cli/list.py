"""`ravine list`."""

from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ravine._cli.errors import user_errors
from ravine._config.dialects import TOOLS, names_of
from ravine._config.footprint import footprint
from ravine._config.names import find_recipe, name_families

_MAIN_OPTIONS = ("lr", "betas", "momentum", "eps", "weight_decay")


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spelt, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _size(state_bytes: float) -> str:
    return "<0.01" if 0 < state_bytes < 0.01 else f"{state_bytes:.2f}"


def _row(family: list[str], dialect: str | None) -> tuple[Text, ...]:
    recipe = find_recipe(family[0], names_of(dialect))
    in_fp32 = [footprint(name, torch.float32, dialect) for name in family]
    in_bf16 = [footprint(name, torch.bfloat16, dialect) for name in family]
    defaults = {**recipe.options, **in_fp32[0].defaults}
    shown = [key for key in dict.fromkeys((*_MAIN_OPTIONS, *recipe.options)) if key in defaults]
    settings = "".join(f" {key}={_spelt(defaults[key])}" for key in shown)
    builds = Text.assemble((recipe.rule.__name__, "bold"), settings)
    for each in in_bf16:
        if each.wider:
            states = ", ".join(f"{state} in {bits} bits" for state, bits in each.wider.items())
            builds.append(f"\n{each.defaults['state_format']} keeps {states}", "italic")
    sizes = ("\n".join(_size(each.state_bytes) for each in column) for column in (in_fp32, in_bf16))
    return Text("\n".join(family)), *map(Text, sizes), builds


def list_names(
    dialect: Annotated[str | None, typer.Option(help=f"Whose names to show: {', '.join(TOOLS)}.")] = None,
) -> None:
    """Show every name, what it builds, its defaults and its bytes of state per parameter."""
    with user_errors():
        families = name_families(names_of(dialect))
    table = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False, show_edge=False)
    table.add_column("Name", no_wrap=True)
    table.add_column("fp32", justify="right", no_wrap=True)
    table.add_column("bf16", justify="right", no_wrap=True)
    table.add_column("Builds", overflow="fold")
    for family in families:
        table.add_row(*_row(family, dialect))
    console = Console(highlight=False)
    console.print(table)
    console.print(
        "\nfp32, bf16: bytes of state per parameter, for a large matrix of that dtype. Where a state keeps "
        "more bits than its format, that is for bf16 weights. Case, _ and - do not matter in a name."
    )
    if dialect is None:
        console.print(f"For the names of {', '.join(TOOLS)}, add --dialect.")
