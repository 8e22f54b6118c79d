"""The Doctor, as users meet it."""

import os
from typing import TYPE_CHECKING, Any

from ravine._advice.doctor.examination import Examination

if TYPE_CHECKING:
    from ravine._compat.lightning.doctor import LightningDoctor
    from ravine._compat.transformers.doctor import TrainerDoctor


class Doctor(Examination):
    """Watches any torch optimizer, and reports why the loss does not fall as it should.

    It reads at most 512 elements of each tensor, on a sample of steps that thins out as the run goes on,
    and it never changes the run. Under FSDP2 every rank needs a Doctor and calls `record`; any of them may
    call `report`.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or accelerate's or Lightning's wrapper around one.
        model: Gives the parameters their names, and shows which of them the optimizer lacks.

    Example:
        >>> model = torch.nn.Linear(64, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7)
        >>> doctor = ravine.Doctor(optimizer, model)
        >>> for inputs in torch.randn(60, 8, 64):
        ...     optimizer.zero_grad()
        ...     loss = model(inputs).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     doctor.record(loss)
        >>> doctor.report().findings[0].kind
        'lr_too_low'
    """

    @staticmethod
    def trainer_callback(trainer: Any, page: str | os.PathLike[str] | None = None) -> "TrainerDoctor":
        """Returns a callback for transformers' Trainer or one of TRL's, to pass to `trainer.add_callback`.

        It prints the report when training ends, and has a `report()` method of its own.

        Args:
            trainer: The trainer to watch.
            page: Where to save the report as an HTML page, if anywhere.
        """
        from ravine._compat.transformers.doctor import TrainerDoctor

        return TrainerDoctor(trainer, page)

    @staticmethod
    def lightning_callback(page: str | os.PathLike[str] | None = None) -> "LightningDoctor":
        """Returns a callback for Lightning's `Trainer(callbacks=[...])`, which watches the first optimizer.

        Args:
            page: Where to save the report as an HTML page, if anywhere.
        """
        from ravine._compat.lightning.doctor import LightningDoctor

        return LightningDoctor(page)
