"""ai-toolkit's habit of reading a small lr as 1.0, for the rules that find their own step size."""

from collections.abc import Sequence
from dataclasses import replace

from ravine._config.choices import Choice

_SMALL = 0.1


def raise_small_lrs(choice: Choice, group_lrs: Sequence[float]) -> tuple[Choice, list[float]]:
    """The choice and the lr of each group, with 1.0 for those that were evidently meant for Adam."""
    if not choice.recipe.small_lr_means_one:
        return choice, list(group_lrs)
    # Beside a sound multiplier a small one is deliberate, and 0 freezes a group.
    raised = [1.0 if 0 < lr <= max(group_lrs) < _SMALL else lr for lr in group_lrs]
    small = [lr for lr, new in zip(group_lrs, raised, strict=True) if lr != new]
    if choice.options.get("lr", 1.0) < _SMALL:
        small.insert(0, choice.options["lr"])
        choice = replace(choice, options={**choice.options, "lr": 1.0})
    if small:
        notice = UserWarning(
            f"{choice.name} finds its own step size, which lr multiplies, so the learning rate {small[0]:g} "
            "is replaced by 1.0, as in ai-toolkit. Set lr to 1.0 to silence this."
        )
        choice = replace(choice, notices=(*choice.notices, notice))
    return choice, raised
