"""`ravine bench`."""

import dataclasses
import json
import platform
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from ravine._bench.cases import all_cases
from ravine._bench.run import Bench, default_model
from ravine._bench.shapes import MODELS
from ravine._bench.sharded import SHARDED_CASES, sharded_rows
from ravine._bench.tables import sharded_table, step_table
from ravine._bench.timing import first_step_seconds
from ravine._cli.errors import user_errors
from ravine._optimizer.options import suggest

_STARTED = ("adamw", "adamw8bit", "lamb", "prodigy", "adafactor")


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise typer.BadParameter(f"torch cannot use {name!r}: {error}", param_hint="--device") from error


def bench(
    cases: Annotated[
        list[str] | None,
        typer.Argument(help="Rows to time; all by default. A class's path times its fused form."),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps.")] = "cpu",
    model: Annotated[
        str | None,
        typer.Option(help=f"Shapes: {', '.join(MODELS)}. By default gpt2; on CUDA the largest that fits."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on each optimizer of a row.")] = 1.0,
    peers: Annotated[bool, typer.Option(help="Time other installed packages too.")] = True,
    compiled: Annotated[
        bool | None, typer.Option(help="Also time torch's AdamW under torch.compile. The default on CUDA.")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=2, help="Time shards on this many CPU processes instead.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with times in seconds.")] = False,
) -> None:
    """Time optimizer steps against other installed packages and against memory bandwidth."""
    target = _device(device)
    model = model or default_model(target)
    for word, choices in (
        (model, tuple(MODELS)),
        *((case, tuple(all_cases())) for case in cases or () if "." not in case),
    ):
        if word not in choices:
            raise typer.BadParameter(f"Unknown name {word!r}. {suggest(word, choices)}")
    console = Console(markup=False, highlight=False)
    if ranks:
        with user_errors():
            if target.type != "cpu" or compiled:
                raise ValueError("--ranks times ravine alone, on the CPU. Leave --device and --compiled out.")
            shards = sharded_rows(cases or SHARDED_CASES, model, ranks, seconds)
        if as_json:
            typer.echo(json.dumps({"rows": list(map(dataclasses.asdict, shards))}, indent=1))
        else:
            console.print(sharded_table(shards))
        return
    runner = Bench(target, model, seconds, peers, target.type == "cuda" if compiled is None else compiled)
    progress = Console(stderr=True)
    with user_errors():
        rows = list(map(runner.row, track(cases or all_cases(), "Timing", console=progress, transient=True)))
    started = {} if cases else {name: first_step_seconds(name, target) for name in _STARTED}
    processor = torch.cuda.get_device_name(target) if target.type == "cuda" else platform.machine()
    machine = f"{processor}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if as_json:
        about = {"machine": machine, "torch": torch.__version__, "import_and_first_step": started}
        typer.echo(json.dumps(about | {"rows": list(map(dataclasses.asdict, rows))}, indent=1))
        return
    console.print(step_table(rows))
    console.print(f"{machine}; torch {torch.__version__}; {max(r.bandwidth for r in rows) / 1e9:.0f} GB/s")
    if started:
        console.print(
            "Import and first step: " + ", ".join(f"{name} {s:.2f} s" for name, s in started.items())
        )
