"""The Doctor itself."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._advice.doctor.diagnosis import diagnose, limits_of
from ravine._advice.doctor.recorder import Recorder
from ravine._advice.doctor.report import Report, curves_of
from ravine._advice.doctor.settings import read_settings
from ravine._advice.doctor.trends import Trends
from ravine._engine.named import stored
from ravine._engine.sharding import is_sharded, local

if TYPE_CHECKING:
    from ravine._advice.doctor.lightning_callback import LightningDoctor
    from ravine._advice.doctor.trainer_callback import TrainerDoctor


class Doctor:
    """Watches any torch optimizer, and says why the loss does not fall as it should.

        doctor = ravine.Doctor(optimizer, model)
        for batch in batches:
            ...
            optimizer.step()
            doctor.record(loss)
        report = doctor.report()
        print(report)
        report.save("doctor.html")

    It reads at most 512 elements of each tensor, on a thinning sample of steps, and changes nothing.
    Under FSDP2 every rank needs a Doctor and calls `record`; `report` may be called on any of them.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or accelerate's or Lightning's wrapper around one.
        model: Gives the parameters their names, and shows which of them the optimizer lacks.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        for name, value, kind in (("optimizer", optimizer, Optimizer), ("model", model, nn.Module)):
            if not isinstance(value, kind):
                raise TypeError(
                    f"Doctor(optimizer, model) needs a torch {kind.__name__} as its {name}, "
                    f"not {type(value).__name__}."
                )
        if any(hasattr(param, "_fsdp_flattened") for param in model.parameters()):
            raise ValueError(
                "FullyShardedDataParallel flattens the tensors that the Doctor compares. "
                "Shard with fully_shard (FSDP2)."
            )
        self._recorder = Recorder(optimizer, model)
        self._hooks = [
            optimizer.register_step_pre_hook(self._recorder.before_step),
            optimizer.register_step_post_hook(self._recorder.after_step),
        ]

    def record(self, loss: Tensor | float) -> None:
        """Call after each `optimizer.step()`, with that step's loss."""
        if not self._hooks:
            raise RuntimeError("This Doctor is closed. Make a new one to watch further steps.")
        self._recorder.add_loss(_one_number(loss))

    def report(self) -> Report:
        """What is wrong with the run so far. It can be asked again at any time."""
        recorder = self._recorder
        recorder.fetch()
        settings = read_settings(recorder.optimizer, recorder.peak_lrs)
        with np.errstate(all="ignore"):
            trends = Trends(recorder.history, settings)
            return Report(
                findings=diagnose(trends, self._poisoned()),
                notes=limits_of(trends),
                optimizer=type(recorder.optimizer).__name__,
                steps=recorder.recorded,
                _curves=curves_of(trends),
            )

    def close(self) -> None:
        """Stops watching. `report` still works."""
        while self._hooks:
            self._hooks.pop().remove()
        self._recorder.end_carry_over()

    @torch.no_grad()
    def _poisoned(self) -> list[str]:
        """Reads every element, because one NaN in Lion's momentum stops a weight and shows nowhere else."""
        states = self._recorder.optimizer.state
        return [
            probe.layer.name
            for probe in self._recorder.sampler.probes
            if not all(map(_is_finite, (probe.param, *stored(states.get(probe.param, {})).values())))
        ]

    @staticmethod
    def trainer_callback(trainer: Any, page: str | os.PathLike[str] | None = None) -> "TrainerDoctor":
        """A callback for transformers' Trainer or one of TRL's, to pass to `trainer.add_callback`.

        When training ends it prints the report and saves it to `page`. It has a `report()` of its own.
        """
        from ravine._advice.doctor.trainer_callback import TrainerDoctor

        return TrainerDoctor(trainer, page)

    @staticmethod
    def lightning_callback(page: str | os.PathLike[str] | None = None) -> "LightningDoctor":
        """The same for Lightning's `Trainer(callbacks=[...])`. It watches the first optimizer."""
        from ravine._advice.doctor.lightning_callback import LightningDoctor

        return LightningDoctor(page)


def _one_number(loss: Any) -> Tensor | float:
    """A loss on an accelerator stays there, since reading it would make the host wait."""
    if isinstance(loss, Tensor):
        if loss.numel() != 1:
            raise ValueError(
                f"record() needs one loss, not a tensor of shape {tuple(loss.shape)}. Pass its mean."
            )
        if type(loss) is Tensor and loss.is_cpu:
            return loss.item()
        value: Any = loss.detach()
        value = value.full_tensor() if is_sharded(value) else value
        return torch.clone(value.reshape(()))
    if isinstance(loss, bool | str) or not hasattr(loss, "__float__"):
        raise TypeError(f"record() needs the loss as a number or a tensor, not {type(loss).__name__}.")
    return float(loss)


def _is_finite(value: Any) -> bool:
    part = local(value)
    if type(part) not in (Tensor, nn.Parameter) or not part.is_floating_point() or part.is_sparse:
        return True
    return not part.numel() or all(bound.isfinite() for bound in torch.aminmax(part))
