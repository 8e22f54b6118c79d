"""A comparison as a picture."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ravine._demo.entries import BASELINE
from ravine._demo.results import Result, Results
from ravine._demo.sweep import best_lr

_LINE_STYLES = ("-", "--", ":")
_COLOURS = 10


def draw(comparison: Results) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    first = comparison.results[0]
    for index, result in enumerate(comparison.results):
        _draw_result(axes, result, index)
    if first.reached:
        axes.axhline(first.validation_loss, color="0.6", linestyle="--", linewidth=1)
        axes.set_xlabel("Seconds of training (each point is a full run, as the mean of 3 seeds)")
        axes.set_xlim(0, None)
    elif any(result.trials for result in comparison.results):
        axes.set(xscale="log", xlabel="Learning rate (\N{BLACK STAR} best, \N{MULTIPLICATION SIGN} diverged)")
    else:
        axes.set(xlabel="Step", xlim=(0, None))
    axes.set(ylabel="Validation loss")
    axes.set_title(f"{comparison.trainable_weights:,} weights, {comparison.steps} steps a run", loc="left")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    title = None if first.reached else "Final loss"
    for text in figure.legend(loc="outside right upper", frameon=False, title=title).get_texts():
        text.set_parse_math(False)
    return figure


def _draw_result(axes: Axes, result: Result, index: int) -> None:
    diverged = result.validation_loss == math.inf
    # The huge losses of a diverged run would flatten every other curve.
    points = dict(result.trials.items() if result.trials else () if diverged else result.curve.items())
    outcome = "diverged" if diverged else f"{result.validation_loss:#.4g}"
    if result.reached:
        points = dict(result.reached.by_length.values())
        outcome = f"{result.reached.steps} steps" if result.reached.steps else "not reached"
    finite = {x: loss for x, loss in points.items() if math.isfinite(loss)}
    # The baseline is a broad band, so that it shows behind a curve that matches it.
    baseline = result.label == BASELINE
    colour = "0.75" if baseline else f"C{(index - 1) % _COLOURS}"
    axes.plot(
        list(finite),
        list(finite.values()),
        label=f"{outcome}  {result.label.replace(':', chr(10), 1)}",
        color=colour,
        linewidth=5 if baseline else 1.5,
        linestyle=_LINE_STYLES[max(index - 1, 0) // _COLOURS % len(_LINE_STYLES)],
        marker="o",
        markersize=9 if baseline and result.reached else 3,
    )
    if result.trials and not result.reached:
        lost = [lr for lr in points if lr not in finite]
        axes.plot(lost, [0.98] * len(lost), "x", color=colour, transform=axes.get_xaxis_transform())
        if not diverged:
            axes.plot(best_lr(result.trials), result.validation_loss, "*", color=colour, markersize=13)
