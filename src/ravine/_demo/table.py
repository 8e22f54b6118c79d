"""A comparison in the terminal."""

import io
import math
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ravine._demo.results import Reached, Result, Results
from ravine._demo.sweep import best_lr


def progress_bar(visible: bool) -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("loss {task.fields[loss]:.3f}"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (visible and (console.is_terminal or console.is_jupyter)),
    )


def as_renderable(comparison: Results) -> Group:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Optimizer", overflow="fold")
    first = comparison.results[0].reached
    if first:
        headings = ["Steps", "Seconds", "Share of\nthe time", "Peak\nMB"]
        length = f"to AdamW's loss after {comparison.steps} steps; the mean of 3 seeds"
    else:
        headings, length = ["State\nMB", "Bytes a\nweight", "Step\nms"], f"{comparison.steps} steps a run"
    for heading in ("lr", "Validation\nloss", *headings):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in comparison.results:
        lr, loss = _spell(result.options.get("lr", "")), _loss(result.validation_loss)
        figures = _race(result.reached, first) if result.reached and first else _sizes(result, comparison)
        table.add_row(Text(result.label), lr, loss, *figures)
    title = f"{comparison.trainable_weights:,} trainable weights, {length}\n"
    notes = [f"{result.label}: {note}" for result in comparison.results for note in _notes(result)]
    return Group(Text(title, style="bold"), table, *([Text("\n" + "\n".join(notes))] if notes else []))


def _sizes(result: Result, comparison: Results) -> list[str]:
    size, weights = result.state_bytes, comparison.trainable_weights
    return [f"{size / 1e6:.2f}", f"{size / weights:.2f}", f"{result.step_seconds * 1e3:.2f}"]


def _race(reached: Reached, baseline: Reached) -> list[str]:
    peak = f"{reached.peak_bytes / 1e6:.1f}"
    if reached.seconds is None or not baseline.seconds:
        return ["not reached", "", "", peak]
    return [str(reached.steps), f"{reached.seconds:.1f}", f"{reached.seconds / baseline.seconds:.2f}", peak]


def as_text(comparison: Results) -> str:
    text = io.StringIO()
    Console(file=text, width=100, force_jupyter=False, color_system=None).print(as_renderable(comparison))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _notes(result: Result) -> Iterator[str]:
    options = [item for item in result.options.items() if item[0] != "lr" and item != ("weight_decay", 0)]
    if options:
        yield ", ".join(f"{key}={_spell(value)}" for key, value in options)
    if result.trials:
        yield "loss by lr  " + "  ".join(f"{lr:g}: {_loss(loss)}" for lr, loss in result.trials.items())
        if result.validation_loss == math.inf:
            yield "every run diverged, so start from a lower lr"
        elif best_lr(result.trials) in (min(result.trials), max(result.trials)):
            yield "the best lr is at the end of those tried, so sweep again from there"
    elif result.validation_loss == math.inf:
        yield f"diverged by step {max(result.curve)}, so try a lower lr, or a sweep"


def _spell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _loss(loss: float) -> str:
    return "diverged" if loss == math.inf else f"{loss:#.4g}"
