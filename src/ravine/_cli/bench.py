"""`ravine bench`."""

import dataclasses
import json
import platform
from collections.abc import Sequence
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from ravine._bench.cases import all_cases
from ravine._bench.peers import peer_named
from ravine._bench.run import Bench, Row, default_model
from ravine._bench.shapes import MODELS
from ravine._bench.sharded import SHARDED_CASES, ShardedRow, sharded_rows
from ravine._bench.timing import first_step_seconds
from ravine._cli.errors import user_errors
from ravine._optimizer.options import suggest

_STARTED = ("adamw", "adamw8bit", "lamb", "prodigy", "adafactor")
_CASES_HELP = "Rows to time; all by default. A class's path times its fused form."
_MODEL_HELP = f"Shapes: {', '.join(MODELS)}. By default gpt2; on CUDA the largest that fits."
_COMPILED_HELP = "Also time torch's AdamW under torch.compile. The default on CUDA."
_RANKS_HELP = "Time shards on this many CPU processes instead."


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise typer.BadParameter(f"torch cannot use {name!r}: {error}", param_hint="--device") from error


def _table(caption: str, *figures: str) -> Table:
    columns = (Column(heading, justify="right") for heading in figures)
    return Table(Column("Step", no_wrap=True), *columns, caption=caption)


def _peer(row: Row, label: str) -> str:
    first = f", first step {row.peers_first_step[label]:.0f} s" if peer_named(label).compiled else ""
    return f"{label} {row.peers[label] / row.t:.2f} T{first}"


def _step_table(rows: Sequence[Row]) -> Table:
    caption = "T: torch's fused AdamW on fp32 weights of the same shapes, timed in turn"
    table = _table(caption, "ms", "T", "Share of bandwidth", "State, bytes/param")
    table.add_column("Peers")
    for row in rows:
        times = f"{1e3 * row.seconds:.2f}", f"{row.seconds / row.t:.2f}"
        host, share = f"{1e6 * row.host / row.tensors:.1f} µs/tensor", f"{row.floor / row.kernel:.0%}"
        limit = host if row.shapes.startswith("host") else share
        peers = [_peer(row, label) for label in row.peers] + [f"{label} fails" for label in row.failed_peers]
        table.add_row(row.case, *times, limit, f"{row.state_bytes / row.weights:.2f}", "\n".join(peers))
    return table


def _sharded_table(rows: Sequence[ShardedRow]) -> Table:
    caption = "Ratio: the sharded step less its all-reduces, over the same local tensors unsharded"
    table = _table(caption, "Sharded, ms", "Unsharded, ms", "All-reduces", "Their ms", "Ratio")
    for row in rows:
        sharded, local, sent = (f"{1e3 * time:.1f}" for time in (row.seconds, row.local, row.collectives))
        ratio = (row.seconds - row.collectives) / row.local
        table.add_row(row.case, sharded, local, str(row.all_reduces), sent, f"{ratio:.2f}")
    return table


def bench(
    cases: Annotated[list[str] | None, typer.Argument(help=_CASES_HELP)] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps.")] = "cpu",
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on each optimizer of a row.")] = 1.0,
    peers: Annotated[bool, typer.Option(help="Time other installed packages too.")] = True,
    compiled: Annotated[bool | None, typer.Option(help=_COMPILED_HELP)] = None,
    ranks: Annotated[int | None, typer.Option(min=2, help=_RANKS_HELP)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with times in seconds.")] = False,
) -> None:
    """Time optimizer steps against other installed packages and against memory bandwidth."""
    target = _device(device)
    model = model or default_model(target)
    named_rows = [(case, tuple(all_cases())) for case in cases or () if "." not in case]
    for word, choices in [(model, tuple(MODELS)), *named_rows]:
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
            console.print(_sharded_table(shards))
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
    console.print(_step_table(rows))
    console.print(f"{machine}; torch {torch.__version__}; {max(r.bandwidth for r in rows) / 1e9:.0f} GB/s")
    if started:
        times = ", ".join(f"{name} {taken:.2f} s" for name, taken in started.items())
        console.print(f"Import and first step: {times}")
