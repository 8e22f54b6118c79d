"""One thing that is wrong with a run."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal[
    "non_finite",
    "wrong_step",
    "parameters_left_out",
    "step_size_stuck",
    "updates_lost",
    "gradient_spikes",
    "stale_momentum",
    "lr_too_high",
    "decay_too_strong",
    "lr_too_low",
    "gradients_not_zeroed",
    "schedule_ended",
    "zero_start",
]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        kind: One of a fixed set of names, such as "lr_too_high".
        summary: What was seen, in a sentence.
        evidence: The numbers behind it, by name.
        layers: The names of the parameters concerned, worst first.
        remedy: What to do, in a sentence.
        settings: The remedy as new values for the optimizer's options; empty if it lies elsewhere.
    """

    kind: Kind
    summary: str
    evidence: dict[str, float]
    layers: tuple[str, ...]
    remedy: str
    settings: dict[str, Any] = field(default_factory=dict)


def rounded(value: float) -> float:
    """Two digits: a suggested setting is no more exact than that."""
    return float(f"{value:.2g}")
