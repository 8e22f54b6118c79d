"""Steps, seconds and memory to reach a tuned AdamW's loss, on three kinds of model.

python -m studies.to_loss [TASK...]
"""

import sys

import torch

import ravine
from studies.runs import print_header, print_row
from studies.tasks import ADAMW_LR, TASKS

NAMES = ("torch", "lion", "muon", "normuon", "soap", "kl_soap", "galore", "apollo")


def main(*labels):
    torch.set_flush_denormal(True)
    for label in labels or ("demo", "convolutional", "recurrent"):
        task = None if label == "demo" else TASKS[label]()
        # A sweep that starts near the best lr needs fewer runs.
        start = {} if label == "demo" else {"lr": ADAMW_LR[label]}
        low_rank = {"galore": {"rank": 32, "scale": 1.0}, "apollo": {"rank": 32}}
        entries = [(name, ({} if name == "lion" else start) | low_rank.get(name, {})) for name in NAMES]
        comparison = ravine.compare(entries, task, to_loss=True)
        print_header(label, "lr", "Loss", "Steps", "Share of the time", "Peak, MB")
        for each in comparison.results:
            own, first = each.reached, comparison.results[0].reached
            share = f"{own.seconds / first.seconds:.2f}" if own.steps else ""
            cells = (
                f"{each.options['lr']:g}",
                f"{each.validation_loss:.3f}",
                own.steps or "not reached",
                share,
            )
            print_row(f"`{each.label.partition(':')[0]}`", *cells, f"{own.peak_bytes / 1e6:.1f}")
        if label == "demo":
            comparison.save_plot("docs/images/to-loss.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
