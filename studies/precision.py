"""Does low precision cost validation loss?

python -m studies.precision [demo] [long] [pretrained] [matrices]
"""

import sys
from functools import cache, partial
from statistics import fmean

import torch

import ravine
from ravine._demo.task import RandomBatches, Task
from ravine._demo.text import ByteGPT, python_documentation, text_task, without_repeats
from ravine._demo.training import train
from studies.runs import SEEDS, mean_and_range, print_header, print_row, recorded

PRETRAINED = "distilbert/distilgpt2"


@cache
def fine_tune(steps=40, batch_size=2, length=64, held_out=32):
    """All of a pretrained language model, on Python's documentation."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = without_repeats(python_documentation()).decode()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False)["input_ids"])
    rows = tokens.unfold(0, length, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return Task(
        build_model=partial(AutoModelForCausalLM.from_pretrained, PRETRAINED),
        loss=lambda model, batch: model(batch, labels=batch).loss,
        train_batches=RandomBatches(
            lambda generator: rows[torch.randint(held_out, len(rows), (batch_size,), generator=generator)]
        ),
        validation_batches=rows[:held_out].split(8),
        steps=steps,
    )


TASKS = {
    "demo": text_task,
    "long": partial(text_task, steps=5000, batch_size=8, context=32, build_model=partial(ByteGPT, 64, 32)),
    "pretrained": fine_tune,
    "matrices": partial(text_task, steps=300),
}
FINE_TUNING_LR = {"AdamW": 2e-4}
RULES = {
    "AdamW": partial(ravine.AdamW, lr=3e-3, weight_decay=0.01),
    "Lion": partial(ravine.Lion, lr=6e-4, betas=(0.9, 0.95), weight_decay=0.05),
}
# For the demo's transformer.
MATRIX_RULES = {
    "Muon": partial(ravine.Muon, lr=1e-2, adjust_lr_fn="match_rms_adamw"),
    "NorMuon": partial(ravine.NorMuon, lr=1e-2),
    "SOAP": partial(ravine.SOAP, lr=1e-2),
    "GaLore": partial(ravine.GaLore, lr=3e-3, rank=32, scale=1.0),
    "APOLLO": partial(ravine.APOLLO, lr=3e-3, rank=32),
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
        if rule in MATRIX_RULES:
            return MATRIX_RULES[rule](model, state_format=state_format, max_grad_norm=1.0)
        lr = {"lr": FINE_TUNING_LR[rule]} if task == "pretrained" else {}
        return RULES[rule](model.parameters(), state_format=state_format, max_grad_norm=1.0, **lr)

    return train(TASKS[task](), build, seed=seed, weight_dtype=dtype).final_loss


def main(*tasks):
    print_header("Task", "Rule", "Storage", "Validation loss", "Against fp32")
    for task in tasks or TASKS:
        storages = list(STORAGES)[: 3 if task == "matrices" else None]
        for rule in {"pretrained": FINE_TUNING_LR, "matrices": MATRIX_RULES}.get(task, RULES):
            losses = {name: [precision_loss(task, rule, name, seed) for seed in SEEDS] for name in storages}
            for storage, own in losses.items():
                change = fmean(own) / fmean(losses["fp32"]) - 1
                print_row(task, rule, storage, mean_and_range(own), f"{change:+.1%}" if change else "")


if __name__ == "__main__":
    main(*sys.argv[1:])
