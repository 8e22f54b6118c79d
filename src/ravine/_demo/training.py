"""One training loop for any task and any optimizer."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ravine._demo.task import Task

WARMUP_SHARE = 0.1


@dataclass
class Run:
    """A run so far. `validation` maps a number of finished steps to the loss then."""

    model: nn.Module
    optimizer: Optimizer
    losses: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)
    seconds: float = 0.0  # of all training, without validation

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def final_loss(self) -> float:
        """The last validation loss; infinite if that is not a number."""
        loss = self.validation[max(self.validation)]
        return loss if math.isfinite(loss) else math.inf


def train(
    task: Task,
    build_optimizer: Callable[[nn.Module], Optimizer],
    *,
    seed: int = 0,
    clip: float | None = None,
    warmup: float = WARMUP_SHARE,
    decay: bool = True,
    weight_dtype: torch.dtype | None = None,
    evaluations: int = 1,
    before_step: Callable[[Run], object] | None = None,
    after_step: Callable[[Run], object] | None = None,
) -> Run:
    """Trains a new model, with linear warm-up over the share `warmup` of the steps and then linear decay.

    `before_step` is called between the backward pass and clipping. `after_step` is called after the
    optimizer's step, with the gradients and the lr of that step still in place; if it returns True, the
    run ends there. With `weight_dtype` the optimizer gets weights and gradients of that type, while the
    passes run on a copy in the model's own type, since 16-bit matrix products are slow on most CPUs.
    """
    checkpoints = {math.ceil(task.steps * (index + 1) / evaluations) for index in range(evaluations)}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        worker = new_model(task)
        model = worker if weight_dtype is None else copy.deepcopy(worker).to(weight_dtype)
        run = Run(model, build_optimizer(model))
        schedule = LambdaLR(run.optimizer, lambda done: lr_factor(done, task.steps, warmup, decay))
        _set_mode(run.optimizer, "train")
        batches, device = _cycle(task.train_batches), next(model.parameters()).device
        while run.step < task.steps:
            begun = clock(device)
            run.losses.append(_backward(task, model, worker, next(batches)))
            if before_step is not None:
                before_step(run)
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            started = clock(device)
            run.optimizer.step()
            run.step_seconds.append((ended := clock(device)) - started)
            run.seconds += ended - begun
            stop = after_step is not None and after_step(run) is True
            if stop or run.step in checkpoints:
                run.validation[run.step] = _validate(task, run, worker)
            if stop:
                break
            schedule.step()
    return run


def new_model(task: Task) -> nn.Module:
    model = task.build_model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The task's build_model must return a torch.nn.Module, not {type(model).__name__}.")
    return model.train()


def lr_factor(done: int, steps: int, warmup: float, decay: bool) -> float:
    rising = round(warmup * steps)
    if done < rising:
        return (done + 1) / rising
    return (steps - done) / max(1, steps - rising) if decay else 1.0


def clock(device: torch.device) -> float:
    """The time once the device has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _cycle(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise ValueError("The task's train_batches is empty.")


def _backward(task: Task, model: nn.Module, worker: nn.Module, batch: Any) -> float:
    _copy_weights(model, worker)
    worker.zero_grad()
    loss = task.loss(worker, batch)
    loss.backward()
    if worker is not model:
        for param, in_fp32 in zip(model.parameters(), worker.parameters(), strict=True):
            param.grad = None if in_fp32.grad is None else in_fp32.grad.to(param.dtype)
    return loss.item()


@torch.no_grad()
def _copy_weights(model: nn.Module, worker: nn.Module) -> None:
    if worker is not model:
        for param, in_fp32 in zip(model.parameters(), worker.parameters(), strict=True):
            in_fp32.copy_(param)


@torch.no_grad()
def _validate(task: Task, run: Run, worker: nn.Module) -> float:
    _set_mode(run.optimizer, "eval")
    _copy_weights(run.model, worker)
    # A DataLoader draws from torch's generator, which would change the rest of the run.
    with torch.random.fork_rng():
        worker.eval()
        losses = [float(task.loss(worker, batch)) for batch in task.validation_batches]
        worker.train()
    _set_mode(run.optimizer, "train")
    if not losses:
        raise ValueError("The task's validation_batches is empty.")
    return sum(losses) / len(losses)


def _set_mode(optimizer: Optimizer, mode: str) -> None:
    """Schedule-free optimizers hold different weights for training and for evaluation."""
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()
