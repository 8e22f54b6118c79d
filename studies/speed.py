"""Turns the benchmark's output into the tables of docs/benchmarks.md and the README's chart.

ravine bench --json > bench.json && python -m studies.speed bench.json
"""

import json
import sys
from pathlib import Path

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


def fastest_peer(row):
    peers = row["peers"] | ({"torch fused AdamW": row["t"]} if row["case"] == "adamw" else {})
    return min(peers.items(), key=lambda pair: pair[1])


def draw(rows, machine):
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for place, case in enumerate(CHARTED):
        row = rows[case]
        peer, seconds = fastest_peer(row)
        for shift, colour, name, ratio in (
            (-0.2, "#0b6e99", "ravine", row["seconds"] / row["t"]),
            (0.2, "#b8b8b8", peer, seconds / row["t"]),
        ):
            bar = axes.barh(place + shift, ratio, 0.38, color=colour)
            axes.bar_label(
                bar, [f"{ratio:.2f}  {name}" if ratio < 10 else f"{ratio:.0f}  {name}"], padding=3, fontsize=8
            )
    axes.set_yticks(range(len(CHARTED)), CHARTED.values())
    axes.set_xlabel("Step time over that of torch's fused AdamW; shorter is better")
    axes.set_title(f"124M weights on a CPU ({machine})", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.36, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("speed.png", dpi=110)


def main():
    report = json.loads(Path(sys.argv[1]).read_text())
    rows = {row["case"]: row for row in report["rows"]}
    print_header("Row", "T", "Share of bandwidth", "ns a weight", "State, B/weight", "Peers, in T")
    for case, row in rows.items():
        if row["shapes"] != "host":
            print_row(
                f"`{case}`",
                f"{row['seconds'] / row['t']:.2f}",
                f"{row['floor'] / row['seconds']:.0%}",
                f"{1e9 * row['seconds'] / row['weights']:.2f}",
                f"{row['state_bytes'] / row['weights']:.2f}",
                ", ".join(f"{peer} {seconds / row['t']:.1f}" for peer, seconds in row["peers"].items()),
            )
    draw(rows, report["machine"])


if __name__ == "__main__":
    main()
