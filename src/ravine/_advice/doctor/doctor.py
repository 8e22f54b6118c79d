"""The Doctor, as users meet it."""

import os
from typing import TYPE_CHECKING, Any

from ravine._advice.doctor.examination import Examination

if TYPE_CHECKING:
    from ravine._advice.doctor.lightning_callback import LightningDoctor
    from ravine._advice.doctor.trainer_callback import TrainerDoctor


class Doctor(Examination):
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
