"""Trains one task once for each optimizer."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import median
from typing import TYPE_CHECKING, Any

import torch

from ravine._demo import to_loss as race
from ravine._demo.entries import BASELINE, Entry, EntrySpec, read_entries
from ravine._demo.results import Result, Results, state_bytes
from ravine._demo.sweep import best_lr, has_diverged, sweep_lr
from ravine._demo.task import Task
from ravine._demo.text import text_task
from ravine._demo.training import Run, new_model, train
from ravine._optimizer.options import NON_NEGATIVE, Range, optional, whole

if TYPE_CHECKING:
    from rich.progress import Progress

DEMO_STEPS = 300
SWEEP_SHORTENING = 3
CURVE_POINTS = 10
TO_LOSS_NAMES = ("lion", "muon", "normuon", "soap", "kl_soap")


class Comparison(Results):
    """What `compare` returns. Printing it shows a table.

    Attributes:
        results: One `Result` for each optimizer, the baseline's first.
    """

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draws validation loss against the step or, after a sweep, against the lr.

        Args:
            path: The file to write, ending in .png, .svg or .pdf.
        """
        from ravine._demo.plot import draw

        draw(self).savefig(path, dpi=130)

    def __str__(self) -> str:
        from ravine._demo.table import as_text

        return as_text(self)


def compare(
    optimizers: Iterable[EntrySpec] | Mapping[Any, Mapping[str, Any]] | None = None,
    task: Task | None = None,
    *,
    steps: int | None = None,
    sweep: bool = False,
    seed: int = 0,
    max_grad_norm: float | None = 1.0,
    weight_dtype: torch.dtype | None = None,
    progress: bool = True,
    to_loss: bool = False,
) -> Comparison:
    """Trains `task` with each optimizer and with `torch.optim.AdamW`, from the same weights and batches.

    The lr rises over the first tenth of a run, then falls linearly to 0. A run that diverges ends early.

    Args:
        optimizers: Names for `ravine.create`, each alone, as "lion:lr=3e-4" or as `("lion", {"lr": 3e-4})`.
            Options that are not given have values that suit the default task. "torch" names the baseline.
            Any other optimizer is given as its class, as a function of the parameters and the options, or
            by its path: "torch.optim.RMSprop:lr=1e-3". It keeps its own defaults, but for weight decay.
        task: By default a small GPT on the text of Python's documentation.
        steps: The length of each run. By default the task's, or a third of that in a sweep.
        sweep: Looks for each optimizer's best lr, in steps of a factor of 3.
        seed: Seeds the weights and the order of the batches.
        max_grad_norm: The training loop clips gradients to this norm. 0 or None turns that off.
        weight_dtype: The type in which the optimizers get weights and gradients, such as `torch.bfloat16`.
        progress: Shows a progress bar on a terminal.
        to_loss: Finds the steps, seconds and memory that each needs to reach the final loss of a tuned AdamW.
            Each gets an lr sweep, and then full runs of several lengths with 3 seeds.

    Example:
        >>> comparison = ravine.compare(["lion", "lamb:lr=0.01"], steps=3, progress=False)
        >>> [result.label for result in comparison.results]
        ['torch.optim.AdamW', 'lion', 'lamb:lr=0.01']
    """
    from ravine._demo.table import progress_bar

    task = text_task(steps=DEMO_STEPS) if task is None else task
    if not isinstance(task, Task):
        raise TypeError(f"task must be a ravine.Task, not {type(task).__name__}.")
    if steps is None:
        steps = math.ceil(task.steps / SWEEP_SHORTENING) if sweep and not to_loss else task.steps
    task = replace(task, steps=steps)
    entries = read_entries(TO_LOSS_NAMES if to_loss and optimizers is None else optimizers)
    trainer = _Trainer(
        task=task,
        seed=whole(0)("seed", Range(0, 2**32)("seed", seed)),
        clip=optional(NON_NEGATIVE)("max_grad_norm", max_grad_norm) or None,
        weight_dtype=weight_dtype,
        bar=progress_bar(visible=progress),
    )
    entries, trainable_weights = _try_building(task, entries, sweep or to_loss)
    with trainer.bar:
        result_of = trainer.sweep if sweep else trainer.run
        results = trainer.race(entries) if to_loss else list(map(result_of, entries))
    return Comparison(results, task.steps, trainable_weights)


def _try_building(task: Task, entries: list[Entry], sweep: bool) -> tuple[list[Entry], int]:
    """Refuses a wrong option before the first run. Gives each entry's lr, and counts trainable weights."""
    with torch.random.fork_rng():
        model = new_model(task)
        is_reused = new_model(task) is model
    if is_reused:
        raise ValueError("The task's build_model returned the same model twice: each run needs a new one.")
    checked = []
    for entry in entries:
        optimizer = entry.build(model)
        if sweep and entry.builder and "lr" not in entry.options:
            entry = entry.with_lr(optimizer.defaults.get("lr") or 0.0)
        checked.append(replace(entry, is_schedule_free=hasattr(optimizer, "eval")))
        if sweep and not _stated_lr(entry):
            raise ValueError(f"{entry.label} has no lr to sweep from. Give one above 0, or leave it out.")
    return checked, sum(param.numel() for param in model.parameters() if param.requires_grad)


def _stated_lr(entry: Entry) -> float:
    return optional(NON_NEGATIVE)("lr", entry.options.get("lr")) or 0.0


@dataclass(frozen=True)
class _Trainer:
    task: Task
    seed: int
    clip: float | None
    weight_dtype: torch.dtype | None
    bar: "Progress"

    def _train(self, entry: Entry, after_step: Callable[[Run], bool], evaluations: int = 1) -> Run:
        return train(
            self.task,
            entry.build,
            seed=self.seed,
            clip=self.clip,
            decay=not entry.is_schedule_free,
            weight_dtype=self.weight_dtype,
            evaluations=evaluations,
            after_step=after_step,
        )

    def _watched(self, entry: Entry, note: str, evaluations: int = 1) -> Run:
        row = self.bar.add_task(entry.label + note, total=self.task.steps, loss=math.nan)

        def after_step(run: Run) -> bool:
            self.bar.update(row, completed=run.step, loss=run.losses[-1])
            return has_diverged(run.losses)

        return self._train(entry, after_step, evaluations)

    def run(self, entry: Entry, note: str = "") -> Result:
        run = self._watched(entry, note, CURVE_POINTS)
        loss = math.inf if has_diverged(run.losses) else run.final_loss
        size = state_bytes(run.optimizer)
        return Result(entry.label, entry.options, loss, run.validation, size, median(run.step_seconds))

    def _for(self, steps: int, more_seed: int = 0) -> "_Trainer":
        return replace(self, task=replace(self.task, steps=steps), seed=self.seed + more_seed)

    def race(self, entries: list[Entry]) -> list[Result]:
        baseline = next(entry for entry in entries if entry.name == BASELINE)
        first = self._reach(baseline, None)
        if (target := first.validation_loss) == math.inf:
            advice = "Give torch:lr= a lower one."
            raise ValueError(f"AdamW diverged at every lr, so there is no loss to reach. {advice}")
        return [first, *(self._reach(entry, target) for entry in entries if entry is not baseline)]

    def _reach(self, entry: Entry, target: float | None) -> Result:
        share = 1 if target is None else race.FIRST_SHARE
        swept = self._for(math.ceil(self.task.steps * share)).sweep(entry)
        tuned = entry.with_lr(swept.options["lr"])

        def runs_of(steps: int) -> list[Run]:
            runs = []
            for seed in range(race.SEEDS):
                runs.append(self._for(steps, seed)._watched(tuned, f", {steps} steps"))
                self.bar.remove_task(self.bar.task_ids[-1])
            return runs

        peak = race.peak_bytes(lambda after_step: self._for(race.MEMORY_STEPS)._train(tuned, after_step))
        reached = race.shortest(runs_of, self.task.steps, target, peak)
        _, loss = reached.by_length[reached.steps or self.task.steps]
        return replace(swept, validation_loss=loss, reached=reached)

    def sweep(self, entry: Entry) -> Result:
        results: dict[float, Result] = {}

        def loss_at(lr: float) -> float:
            results[lr] = self.run(entry.with_lr(lr), f" at lr {lr:g}")
            self.bar.remove_task(self.bar.task_ids[-1])
            return results[lr].validation_loss

        trials = sweep_lr(loss_at, _stated_lr(entry))
        best = results[best_lr(trials)]
        label = f"{entry.label} at lr {best.options['lr']:g}"
        self.bar.add_task(label, total=1, completed=1, loss=best.validation_loss)
        return replace(best, trials=trials)
