"""`ravine memory`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from ravine._cli.errors import user_errors
from ravine._cli.model_shapes import model_from_config, with_lora
from ravine._config.footprint import footprint, state_bytes
from ravine._config.names import RECIPES, find_recipe
from ravine._config.recipes import rule_defaults
from ravine._optimizer.options import one_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FORMATS = ("fp32", "bf16", "8bit", "4bit")
_COUNT = re.compile(r"((?:\d{1,3}(?:[,_ ]\d{3})+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbgt]?)")
_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_MOST_WEIGHTS = 1e18
_PARTS = ("weights", "gradients", "state", "total", "in_backward")
# fp32 weights, gradients and two moments.
_TORCH_ADAMW_BYTES = 16
_WEIGHTS_HELP = "The number of parameters, such as 135M or 7e9, or a model's config.json."
_NAMES_HELP = "Optimizers to show. By default, every rule."
_ROUNDING_HELP = "stochastic, nearest, or compensated, which adds a byte of state."
_RANK_HELP = "Train only a LoRA of this rank."
_TARGETS_HELP = "The layers that get adapters, such as q_proj,v_proj. By default, all linear layers."
DtypeOption = Annotated[str, typer.Option(help="The dtype of weights and gradients: bf16, fp16 or fp32.")]


def _parse_count(text: str) -> int:
    match = _COUNT.fullmatch(text.strip().lower())
    count = float(re.sub("[,_ ]", "", match[1])) * _MULTIPLIERS[match[2]] if match else 0
    if not 1 <= count <= _MOST_WEIGHTS or abs(count - round(count)) > 1e-9 * count:
        raise ValueError(
            f"{text!r} is not a number of parameters, such as 135M or 7e9, nor a model's config.json."
        )
    return round(count)


def _one_name_a_rule() -> list[str]:
    first_names = {recipe.rule: name for name, recipe in reversed(list(RECIPES.items()))}
    return [name for name in RECIPES if name in first_names.values() and name != "no_op"]


def _rows(name: str, model: int | nn.Module, dtype: torch.dtype, rounding: str) -> Iterator[dict[str, Any]]:
    recipe = find_recipe(name)
    known = rule_defaults(recipe.rule)
    options: dict[str, Any] = {"weight_rounding": rounding} if "weight_rounding" in known else {}
    # SGD has state only with momentum, which is how it is nearly always run.
    options |= {"momentum": 0.9} if known.get("momentum") == 0 else {}
    is_free = "state_format" in known and "state_format" not in recipe.options
    for chosen in [{"state_format": each} for each in _FORMATS] if is_free else [{}]:
        if isinstance(model, int):
            found = footprint(name, dtype, **options, **chosen)
            state_format, state = found.defaults["state_format"], round(model * found.state_bytes)
            weights = grads = model * dtype.itemsize
        else:
            state_format, state = state_bytes(name, model, **options, **chosen)
            weights = sum(param.nbytes for param in model.parameters())
            grads = sum(param.nbytes for param in model.parameters() if param.requires_grad)
        sizes = weights, grads, state, weights + grads + state, weights + state
        yield {"name": name, "state_format": state_format} | dict(zip(_PARTS, sizes, strict=True))


def _print_table(rows: list[list[dict[str, Any]]], model: int | nn.Module, dtype: str) -> None:
    params = [] if isinstance(model, int) else list(model.parameters())
    count = model if isinstance(model, int) else sum(param.numel() for param in params)
    trained = count - sum(param.numel() for param in params if not param.requires_grad)
    unit, size = ("GB", 1e9) if count >= 1e8 else ("MB", 1e6)
    table = Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("Name", no_wrap=True)
    table.add_column("Format")
    for heading in ("Weights", "Grads", "State", "Total", "In backward"):
        table.add_column(heading, justify="right", no_wrap=True)
    for family in rows:
        for row in family:
            figures = (f"{row[part] / size:,.2f}" for part in _PARTS)
            table.add_row(Text(row["name"]), row["state_format"], *figures)
        table.add_section()
    console = Console(highlight=False)
    share = f", {trained:,} of them in fp32 adapters" if trained < count else ""
    console.print(f"{unit} for {count:,} {dtype} weights{share}, without activations\n", style="bold")
    console.print(table)
    if trained == count:
        console.print(f"\nMixed-precision AdamW takes {_TORCH_ADAMW_BYTES * count / size:,.2f} {unit}.")
    estimate = " Calculated for large matrices: vectors, small tensors and Muon's AdamW layers keep more."
    console.print(
        "In backward: the total with step_in_backward(), which frees each gradient at once. SGD is counted "
        f"with momentum.{'' if params else estimate}"
    )


def memory(
    weights: Annotated[str, typer.Argument(help=_WEIGHTS_HELP)],
    names: Annotated[list[str] | None, typer.Argument(help=_NAMES_HELP)] = None,
    dtype: DtypeOption = "bf16",
    weight_rounding: Annotated[str, typer.Option(help=_ROUNDING_HELP)] = "stochastic",
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON, in bytes.")] = False,
    lora_rank: Annotated[int | None, typer.Option(min=1, max=2**16, help=_RANK_HELP)] = None,
    lora_targets: Annotated[str, typer.Option(help=_TARGETS_HELP)] = "",
) -> None:
    """Show what each rule and state format needs for weights, gradients and state."""
    with user_errors():
        dtype, path = one_of(*DTYPES)("dtype", dtype), Path(weights)
        is_file = path.suffix == ".json" or (path / "config.json").is_file()
        model = model_from_config(path, DTYPES[dtype]) if is_file else _parse_count(weights)
        if lora_rank and not isinstance(model, int):
            model = with_lora(model, lora_rank, lora_targets.replace(",", " ").split())
        elif lora_rank or lora_targets:
            raise ValueError("A LoRA's size needs both --lora-rank and a model's config.json.")
        names = names or _one_name_a_rule()
        rows = [list(_rows(name, model, DTYPES[dtype], weight_rounding)) for name in names]
    if as_json:
        typer.echo(json.dumps([row for family in rows for row in family], indent=2))
    else:
        _print_table(rows, model, dtype)
