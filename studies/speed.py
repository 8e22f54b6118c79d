"""Turns the benchmark's output into the tables of docs/benchmarks.md and the README's chart.

    ravine bench --json > 1.json && python -m studies.speed 1.json

Given several runs, each figure is their median, and T has its range too.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from studies.runs import print_header, print_row

CHARTED = {
    "adamw": "AdamW",
    "lion": "Lion",
    "lamb": "LAMB",
    "prodigy": "Prodigy",
    "adafactor": "Adafactor",
    "dadapt-adam": "D-Adapt Adam",
    "adamw-8bit": "AdamW, 8-bit",
    "lion-8bit": "Lion, 8-bit",
}


class Timings:
    """One row of the benchmark, over the runs that have it."""

    def __init__(self, runs):
        self.runs = runs
        self.ratios = [run["seconds"] / run["t"] for run in runs]
        peers = defaultdict(list)
        for run in runs:
            for peer, seconds in run["peers"].items():
                peers[peer].append(seconds / run["t"])
        self.peers = {peer: median(ratios) for peer, ratios in peers.items()}

    def over(self, above, below):
        return median(run[above] / run[below] for run in self.runs)


def draw(rows, machine):
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for place, case in enumerate(CHARTED):
        peers = rows[case].peers | ({"torch fused AdamW": 1.0} if case == "adamw" else {})
        fastest = min(peers, key=peers.get)
        for shift, colour, name, ratio in (
            (-0.2, "#0b6e99", "ravine", median(rows[case].ratios)),
            (0.2, "#b8b8b8", fastest, peers[fastest]),
        ):
            bar = axes.barh(place + shift, ratio, 0.38, color=colour)
            axes.bar_label(bar, [f"{ratio:.{2 if ratio < 2 else 1}f}  {name}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(CHARTED)), CHARTED.values())
    axes.set_xlabel("Step time over that of torch's fused AdamW; shorter is better")
    axes.set_title(f"124M parameters on a CPU ({machine})", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.36, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("speed.png", dpi=110)


def main():
    reports = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    runs = defaultdict(list)
    for report in reports:
        for run in report["rows"]:
            runs[run["case"]].append(run)
    rows = {case: Timings(own) for case, own in runs.items()}
    print_header(
        "Row",
        "T",
        "Range",
        "Share of bandwidth",
        "ns per parameter",
        "State, bytes per parameter",
        "Peers, in T",
    )
    for case, row in rows.items():
        print_row(
            f"`{case}`",
            f"{median(row.ratios):.2f}",
            f"{min(row.ratios):.2f}-{max(row.ratios):.2f}",
            f"{row.over('floor', 'seconds'):.0%}",
            f"{1e9 * row.over('seconds', 'weights'):.2f}",
            f"{row.over('state_bytes', 'weights'):.2f}",
            ", ".join(f"{peer} {ratio:.1f}" for peer, ratio in row.peers.items()),
        )
    draw(rows, reports[0]["machine"])


if __name__ == "__main__":
    main()
