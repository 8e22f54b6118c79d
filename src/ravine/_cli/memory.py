"""`ravine memory`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ravine._cli.errors import user_errors
from ravine._config.footprint import footprint
from ravine._config.names import OWN, find_recipe
from ravine._config.recipes import rule_defaults
from ravine._optimizer.options import one_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FORMATS = ("fp32", "bf16", "8bit", "4bit")
_COUNT = re.compile(r"((?:\d{1,3}(?:[,_ ]\d{3})+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbgt]?)")
_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MOST_WEIGHTS = 1e18
_PARTS = ("weights", "gradients", "state", "total", "in_backward")
# fp32 weights, gradients and two moments.
_TORCH_ADAMW_BYTES = 16


def _parse_count(text: str) -> int:
    match = _COUNT.fullmatch(text.strip().lower())
    count = float(re.sub("[,_ ]", "", match[1])) * _MULTIPLIERS[match[2]] if match else 0
    if not 1 <= count <= _MOST_WEIGHTS or abs(count - round(count)) > 1e-9 * count:
        raise ValueError(f"{text!r} is not a number of weights. Write one such as 135M, 1.5B or 7e9.")
    return round(count)


def _one_name_a_rule() -> list[str]:
    first_names = {recipe.rule: name for name, recipe in reversed(list(OWN.items()))}
    return [name for name in OWN if name in first_names.values() and name != "no_op"]


def _rows(name: str, count: int, dtype: torch.dtype, rounding: str) -> Iterator[dict[str, Any]]:
    recipe = find_recipe(name)
    known = rule_defaults(recipe.rule)
    options: dict[str, Any] = {"weight_rounding": rounding} if "weight_rounding" in known else {}
    # SGD has state only with momentum, which is how it is nearly always run.
    options |= {"momentum": 0.9} if known.get("momentum") == 0 else {}
    is_free = "state_format" in known and "state_format" not in recipe.options
    for chosen in [{"state_format": each} for each in _FORMATS] if is_free else [{}]:
        found = footprint(name, dtype, **options, **chosen)
        weights, state = count * dtype.itemsize, round(count * found.state_bytes)
        sizes = weights, weights, state, 2 * weights + state, weights + state
        yield {"name": name, "state_format": found.defaults["state_format"]} | dict(
            zip(_PARTS, sizes, strict=True)
        )


def _print_table(rows: list[list[dict[str, Any]]], count: int, dtype: str) -> None:
    unit, size = ("GB", 1e9) if count >= 1e8 else ("MB", 1e6)
    table = Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("Name", no_wrap=True)
    table.add_column("Format")
    for heading in ("Weights", "Grads", "State", "Total", "In backward"):
        table.add_column(heading, justify="right", no_wrap=True)
    for family in rows:
        for row in family:
            table.add_row(
                Text(row["name"]), row["state_format"], *(f"{row[part] / size:,.2f}" for part in _PARTS)
            )
        table.add_section()
    console = Console(highlight=False)
    console.print(f"{unit} for {count:,} {dtype} weights, without activations\n", style="bold")
    console.print(table)
    console.print(
        f"\nMixed-precision AdamW takes {_TORCH_ADAMW_BYTES * count / size:,.2f} {unit}.\n"
        "In backward: the total with step_in_backward(), which frees each gradient at once. Calculated for "
        "large matrices, and for SGD with momentum; vectors, small tensors and Muon's AdamW layers keep more."
    )


def memory(
    weights: Annotated[str, typer.Argument(help="The number of weights, such as 135M, 7B or 7e9.")],
    names: Annotated[
        list[str] | None, typer.Argument(help="Optimizers to show. By default, every rule.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of weights and gradients: bf16, fp16 or fp32.")] = "bf16",
    weight_rounding: Annotated[str, typer.Option(help="compensated adds to the state.")] = "stochastic",
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON, in bytes.")] = False,
) -> None:
    """Show what each rule and state format needs for weights, gradients and state."""
    with user_errors():
        count, dtype = _parse_count(weights), one_of(*_DTYPES)("dtype", dtype)
        rows = [
            list(_rows(name, count, _DTYPES[dtype], weight_rounding)) for name in names or _one_name_a_rule()
        ]
    if as_json:
        typer.echo(json.dumps([row for family in rows for row in family], indent=2))
    else:
        _print_table(rows, count, dtype)
