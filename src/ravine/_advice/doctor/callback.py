"""What the callbacks for the trainers share."""

import os
from pathlib import Path

from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from ravine._advice.doctor.examination import Examination
from ravine._advice.doctor.report import Report


class DoctorCallback:
    def __init__(self, page: str | os.PathLike[str] | None) -> None:
        if page is not None and Path(page).is_dir():
            folder = os.fspath(page)
            raise ValueError(f"page must name a file, such as doctor.html, and {folder!r} is a folder.")
        self._page = page
        self._doctor: Examination | None = None
        self._step_loss: Tensor | None = None

    def report(self) -> Report:
        """What is wrong with the latest run so far."""
        if self._doctor is None:
            raise RuntimeError("There is nothing to report before training has started with this callback.")
        return self._doctor.report()

    def _begin(self, optimizer: Optimizer, model: nn.Module) -> None:
        if self._doctor is not None:
            self._doctor.close()
        self._doctor, self._step_loss = Examination(optimizer, model), None
        is_distributed = distributed.is_available() and distributed.is_initialized()
        self._is_main_process = not is_distributed or distributed.get_rank() == 0

    def _add_loss(self, loss: Tensor) -> None:
        """Both frameworks divide a loss by the number of batches in a step, so the step's loss is the sum."""
        loss = loss.detach().mean()
        self._step_loss = loss if self._step_loss is None else self._step_loss + loss

    def _end_step(self) -> None:
        if self._doctor is not None and self._step_loss is not None:
            self._doctor.record(self._step_loss)
        self._step_loss = None

    def _end(self, reports: bool = True) -> None:
        if self._doctor is None:
            return
        self._doctor.close()
        if reports and self._is_main_process:
            report = self.report()
            print(report)
            if self._page is not None:
                report.save(self._page)
