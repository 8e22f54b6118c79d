"""Records a run, and reports on it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._advice.doctor.contents import Curves
from ravine._advice.doctor.diagnosis import diagnose, limits_of
from ravine._advice.doctor.recorder import Recorder
from ravine._advice.doctor.report import Report
from ravine._advice.doctor.settings import Settings
from ravine._advice.doctor.trends import Trends
from ravine._advice.kinds import unwrapped
from ravine._distributed.sharding import is_sharded, local
from ravine._runtime.saved_form import packed


class Examination:
    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        optimizer = unwrapped(optimizer)
        for name, value, kind in (("optimizer", optimizer, Optimizer), ("model", model, nn.Module)):
            if not isinstance(value, kind):
                needed = f"a torch {kind.__name__} as its {name}"
                raise TypeError(f"Doctor(optimizer, model) needs {needed}, not {type(value).__name__}.")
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
        """Records a step. Call it after each `optimizer.step()`.

        Args:
            loss: That step's loss.
        """
        if not self._hooks:
            raise RuntimeError("This Doctor is closed. Make a new one to watch further steps.")
        self._recorder.add_loss(_one_number(loss))

    def report(self) -> Report:
        """Returns what is wrong with the run so far. You can call it again at any time."""
        recorder = self._recorder
        recorder.fetch()
        with np.errstate(all="ignore"):
            trends = Trends(recorder.history, Settings(recorder.optimizer, recorder.peak_lrs))
            return Report(
                findings=diagnose(trends, self._poisoned()),
                notes=limits_of(trends),
                optimizer=type(recorder.optimizer).__name__,
                steps=recorder.recorded,
                _curves=Curves(trends),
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
            if not all(map(_is_finite, (probe.param, *packed(states.get(probe.param, {})).values())))
        ]


def _one_number(loss: Any) -> Tensor | float:
    """A loss on an accelerator stays there, since reading it would make the host wait."""
    if isinstance(loss, Tensor):
        if loss.numel() != 1:
            shape = tuple(loss.shape)
            raise ValueError(f"record() needs one loss, not a tensor of shape {shape}. Pass its mean.")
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
