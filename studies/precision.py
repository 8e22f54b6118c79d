"""Does narrow storage cost validation loss? `python -m studies.precision`: about 30 minutes of one core."""

from functools import partial
from statistics import fmean

import torch

import ravine
from ravine._demo.text import ByteGPT, text_task
from ravine._demo.training import train
from studies.runs import SEEDS, mean_and_range, print_header, print_row, recorded

TASKS = {
    "demo, 600 steps": text_task,
    "small, 5,000 steps": partial(
        text_task, steps=5000, batch_size=8, context=32, build_model=partial(ByteGPT, 64, 32)
    ),
}
RULES = {
    "AdamW": partial(ravine.AdamW, lr=3e-3, weight_decay=0.01),
    "Lion": partial(ravine.Lion, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.05),
}
STORAGES = {
    "fp32": (None, "fp32"),
    "8-bit state": (None, "8bit"),
    "4-bit state": (None, "4bit"),
    "bf16 weights and state": (torch.bfloat16, "auto"),
}


@recorded
def precision_loss(task, rule, storage, seed):
    dtype, state_format = STORAGES[storage]

    def build(model):
        return RULES[rule](model.parameters(), state_format=state_format, max_grad_norm=1.0)

    return train(TASKS[task](), build, seed=seed, weight_dtype=dtype).final_loss


def main():
    print_header("Task", "Rule", "Storage", "Validation loss", "Against fp32")
    for task in TASKS:
        for rule in RULES:
            losses = {name: [precision_loss(task, rule, name, seed) for seed in SEEDS] for name in STORAGES}
            for storage, own in losses.items():
                change = fmean(own) / fmean(losses["fp32"]) - 1
                print_row(task, rule, storage, mean_and_range(own), f"{change:+.1%}" if change else "")


if __name__ == "__main__":
    main()
