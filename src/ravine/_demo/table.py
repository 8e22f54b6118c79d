"""A comparison in the terminal."""

import io
import math
from collections.abc import Mapping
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
    sizes = (
        ("Steps", "Seconds", "Share of\nthe time", "Peak\nMB")
        if first
        else ("State\nMB", "Bytes a\nweight", "Step\nms")
    )
    for heading in ("lr", "Validation\nloss", *sizes):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in comparison.results:
        table.add_row(
            Text(result.label),
            _spell(result.options.get("lr", "")),
            _loss(result.validation_loss),
            *(_race(result.reached, first) if result.reached and first else _sizes(result, comparison)),
        )
    length = (
        f"to AdamW's loss after {comparison.steps} steps; the mean of 3 seeds"
        if first
        else f"{comparison.steps} steps a run"
    )
    title = f"{comparison.trainable_weights:,} trainable weights, {length}\n"
    notes = [note for result in comparison.results for note in _notes(result)]
    return Group(Text(title, style="bold"), table, *([Text("\n" + "\n".join(notes))] if notes else []))


def _sizes(result: Result, comparison: Results) -> list[str]:
    size = result.state_bytes
    return [
        f"{each:.2f}" for each in (size / 1e6, size / comparison.trainable_weights, result.step_seconds * 1e3)
    ]


def _race(own: Reached, baseline: Reached) -> list[str]:
    if own.seconds is None or not baseline.seconds:
        return ["not reached", "", "", f"{own.peak_bytes / 1e6:.1f}"]
    return [
        str(own.steps),
        f"{own.seconds:.1f}",
        f"{own.seconds / baseline.seconds:.2f}",
        f"{own.peak_bytes / 1e6:.1f}",
    ]


def as_text(comparison: Results) -> str:
    text = io.StringIO()
    Console(file=text, width=100, force_jupyter=False, color_system=None).print(as_renderable(comparison))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _notes(result: Result) -> list[str]:
    notes = []
    if settings := _other_settings(result.options):
        notes.append(settings)
    if result.trials:
        notes.append("loss by lr  " + "  ".join(f"{lr:g}: {_loss(x)}" for lr, x in result.trials.items()))
        if result.validation_loss == math.inf:
            notes.append("every run diverged, so start from a lower lr")
        elif best_lr(result.trials) in (min(result.trials), max(result.trials)):
            notes.append("the best lr is at the end of those tried, so sweep again from there")
    elif result.validation_loss == math.inf:
        notes.append(f"diverged by step {max(result.curve)}, so try a lower lr, or a sweep")
    return [f"{result.label}: {note}" for note in notes]


def _other_settings(options: Mapping[str, Any]) -> str:
    shown = {
        key: value for key, value in options.items() if key != "lr" and (key, value) != ("weight_decay", 0)
    }
    return ", ".join(f"{key}={_spell(value)}" for key, value in shown.items())


def _spell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _loss(loss: float) -> str:
    return "diverged" if loss == math.inf else f"{loss:#.4g}"
