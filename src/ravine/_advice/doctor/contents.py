"""What a report holds, for the terminal and for the page."""

from dataclasses import dataclass, field

import numpy as np

from ravine._advice.doctor.finding import Finding
from ravine._advice.doctor.trends import Trends

LAYERS_SHOWN = 4


class Curves:
    """What the page draws. `update_ratio` is a table of `sampled_steps` by `layers`."""

    def __init__(self, trends: Trends) -> None:
        self.losses, self.gradient_norms = trends.losses, np.array(trends.history.gradient_norms)
        self.sampled_steps, self.layers = trends.steps, tuple(layer.name for layer in trends.layers)
        self.update_ratio, self.typical_ratio = trends.update_ratio, trends.typical_ratio
        self.growth = trends.growth[-1] if len(trends.steps) else np.zeros(0)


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
