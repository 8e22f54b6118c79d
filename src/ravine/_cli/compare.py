"""`ravine compare`."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from ravine._cli.errors import user_errors
from ravine._demo import comparison
from ravine._demo.comparison import DEMO_STEPS
from ravine._demo.entries import DEFAULT_NAMES
from ravine._demo.table import as_renderable
from ravine._demo.task import Task
from ravine._demo.text import text_task

_NAMES_HELP = (
    "Optimizers, each with any settings of yours: lion:lr=3e-4,betas=0.9,0.99. "
    "Other packages' go by their path: torch.optim.RMSprop:lr=1e-3. "
    f"The baseline is named torch. Default: {' '.join(DEFAULT_NAMES)}."
)
_STEPS_HELP = f"The steps in each run. Default: {DEMO_STEPS} or your task's; a third of that in a sweep."
_TEXT_HELP = "Train on this file, not on Python's documentation."
_TASK_HELP = "Train the ravine.Task that this function returns."
_TO_LOSS_HELP = "Find the steps, seconds and memory to reach tuned AdamW's loss."


def compare(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAMES_HELP)] = None,
    steps: Annotated[int | None, typer.Option(min=1, help=_STEPS_HELP)] = None,
    text: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help=_TEXT_HELP)] = None,
    task: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help=_TASK_HELP)] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Find each optimizer's best lr.")] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Keep the weights in bfloat16.")] = False,
    max_grad_norm: Annotated[float, typer.Option(min=0, help="Clip gradients to this; 0 is off.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the weights and the batches.")] = 0,
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="Where to save the plot.")
    ] = Path("ravine-compare.png"),
    to_loss: Annotated[bool, typer.Option("--to-loss", help=_TO_LOSS_HELP)] = False,
) -> None:
    """Train a small GPT, or your own model, once with each optimizer."""
    with user_errors(), _tracebacks_of_the_task():
        if text and task:
            raise ValueError("--text is for the built-in task, so it cannot go with --task.")
        if output.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--output must end in .png, .svg or .pdf, not {output.name!r}.")
        if not output.parent.is_dir():
            raise ValueError(f"The folder {output.parent} for --output does not exist.")
        content = text.read_bytes() if text else None
        result = comparison.compare(
            names or None,
            _load_task(task) if task else text_task(content, steps=DEMO_STEPS),
            steps=steps,
            sweep=sweep,
            to_loss=to_loss,
            seed=seed,
            max_grad_norm=max_grad_norm,
            weight_dtype=torch.bfloat16 if bf16 else None,
        )
        Console().print(as_renderable(result))
        result.save_plot(output)
    typer.echo(f"\nSaved {output}")


@contextmanager
def _tracebacks_of_the_task() -> Iterator[None]:
    """A fault in the user's model or data needs its traceback, which `user_errors` would drop."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if raised_in.is_relative_to(Path(__file__).parents[1]):
            raise
        raise RuntimeError("The task failed; the error above shows where.") from error


def _load_task(reference: str) -> Task:
    location, _, function_name = reference.rpartition(":")
    if not (location and function_name):
        raise ValueError(f"--task takes module:function, such as my_model:task, not {reference!r}.")
    path = Path(location)
    folder, module_name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), location)
    sys.path.insert(0, str(folder.resolve()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"Cannot import {location}: {error}. Run this where that file is.") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ValueError(f"{location} has no function named {function_name!r}.")
    task = function()
    if not isinstance(task, Task):
        raise TypeError(f"{reference} must return a ravine.Task, not {type(task).__name__}.")
    return task
