"""What a report holds, for the terminal and for the page."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ravine._advice.doctor.finding import Finding
from ravine._advice.doctor.history import Floats
from ravine._advice.doctor.trends import Trends

LAYERS_SHOWN = 4


@dataclass(frozen=True)
class Curves:
    """What the page draws. `update_ratio` is a table of `sampled_steps` by `layers`."""

    losses: Floats
    gradient_norms: Floats
    sampled_steps: NDArray[np.int64]
    layers: tuple[str, ...]
    update_ratio: Floats
    typical_ratio: Floats
    growth: Floats


def curves_of(trends: Trends) -> Curves:
    return Curves(
        losses=trends.losses,
        gradient_norms=np.array(trends.history.gradient_norms),
        sampled_steps=trends.steps,
        layers=tuple(layer.name for layer in trends.layers),
        update_ratio=trends.update_ratio,
        typical_ratio=trends.typical(trends.update_ratio),
        growth=trends.growth[-1] if len(trends.steps) else np.zeros(0),
    )


@dataclass(frozen=True, kw_only=True)
class Contents:
    findings: list[Finding]
    notes: list[str]
    optimizer: str
    steps: int
    _curves: Curves = field(repr=False, compare=False)

    @property
    def headline(self) -> str:
        count = {0: "no findings", 1: "1 finding"}.get(len(self.findings), f"{len(self.findings)} findings")
        return f"{self.optimizer}, {self.steps:,} step{'s' * (self.steps != 1)}: {count}"


def printable(name: str) -> str:
    """Control characters in a name would act on the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def number_text(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
