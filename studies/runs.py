"""What the convergence studies share: seeds, a record of finished runs, and Markdown tables."""

import functools
import json
import os
from pathlib import Path
from statistics import fmean

import torch

SEEDS = (0, 1, 2)
WEIGHT_DECAY = 0.01


def recorded(function):
    """With RAVINE_STUDY_RECORD=FILE, a study that was interrupted goes on from where it was."""

    @functools.wraps(function)
    def run(*arguments):
        # Averages of unused embedding rows decay into denormals, which are slow.
        torch.set_flush_denormal(True)
        if "RAVINE_STUDY_RECORD" not in os.environ:
            return function(*arguments)
        path, key = Path(os.environ["RAVINE_STUDY_RECORD"]), f"{function.__name__}{arguments}"
        path.touch()
        finished = dict(map(json.loads, path.read_text().splitlines()))
        if key not in finished:
            finished[key] = function(*arguments)
            with path.open("a") as file:
                print(json.dumps([key, finished[key]]), file=file)
        return finished[key]

    return functools.cache(run)


def torch_adamw(model, lr):
    trainable = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trainable, lr=lr, weight_decay=WEIGHT_DECAY, fused=True)


def mean_and_range(losses):
    return f"{fmean(losses):.3f} ({min(losses):.3f}-{max(losses):.3f})"


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
