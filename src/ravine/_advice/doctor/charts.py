"""The page's charts, as SVG. No name of the user's is drawn here."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from ravine._advice.doctor.history import Floats

INK, FAINT, ALARM = "#1f5f8b", "#b4cfe2", "#b3261e"
MOST_POINTS = 400
SPARK_WIDTH, SPARK_HEIGHT = 300, 30
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ravine",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888",
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


def chart(
    steps: Floats, values: Floats, last_step: int, *, always_log: bool = True, broken: Floats | None = None
) -> str:
    """A line against the step. A long series becomes block medians, in a band that keeps every spike."""
    known = np.isfinite(values) & ((values > 0) | (not always_log))
    steps, values = steps[known], values[known]
    if not len(values):
        return '<p class="none">Nothing was recorded.</p>'
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.9, 2.6), layout="constrained")
        axes = figure.subplots()
        size = math.ceil(len(values) / MOST_POINTS)
        cuts = range(size, len(values), size)
        middles, blocks = [block.mean() for block in np.split(steps, cuts)], np.split(values, cuts)
        low, middle, high = ([pick(block) for block in blocks] for pick in (np.min, np.median, np.max))
        if size > 1:
            axes.fill_between(middles, low, high, color=FAINT, linewidth=0.8)
        axes.plot(middles, middle, color=INK, linewidth=1.1, marker="." if len(values) < 10 else "")
        if values.min() > 0 and values.max() > (10 if always_log else 30) * values.min():
            axes.set_yscale("log")
            ticks = (1, 2, 5) if values.max() < 200 * values.min() else (1,)
            axes.yaxis.set_major_locator(LogLocator(subs=ticks))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif always_log:
            axes.set_ylim(0, 1.1 * values.max())
        if broken is not None and len(broken):
            axes.axvline(broken[0], color=ALARM, linewidth=1.2, linestyle="--", label="first not finite")
            axes.legend(frameon=False)
        axes.set(xlim=(0, 1.02 * last_step), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def decades(values: Floats) -> tuple[int, int]:
    """The powers of ten around all but the outermost of the positive values."""
    positive = values[values > 0]
    if not len(positive):
        return -4, -3
    low, high = np.log10(np.quantile(positive, [0.02, 0.98]))
    return math.floor(low), math.floor(high) + 1


def sparkline(steps: Floats, values: Floats, last_step: int, scale: tuple[int, int]) -> str:
    """A bare line on a logarithmic scale, with whatever lies outside it on the edge."""
    low, high = scale
    known = ~np.isnan(values)
    heights = (np.log10(values[known].clip(10.0**low, 10.0**high)) - low) / (high - low)
    points = " ".join(
        f"{step / last_step * SPARK_WIDTH:.0f},{(1 - height) * (SPARK_HEIGHT - 2) + 1:.1f}"
        for step, height in zip(steps[known], heights, strict=True)
    )
    return (
        f'<svg viewBox="0 0 {SPARK_WIDTH} {SPARK_HEIGHT}" preserveAspectRatio="none" aria-hidden="true">'
        f'<polyline points="{points}"/></svg>'
    )
