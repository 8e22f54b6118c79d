"""LAMB against AdamW as the batch grows 64-fold, with the same samples and each lr tuned at each batch.

python -m studies.large_batch
"""

import ravine
from ravine._demo.sweep import best_lr, sweep_lr
from ravine._demo.training import train
from studies.runs import SEEDS, WEIGHT_DECAY, mean_and_range, print_header, print_row, recorded, torch_adamw
from studies.tasks import transformer

SAMPLES = 12_800
# Where the sweep for each batch size starts.
FIRST_LR = {
    4: {"adamw": 4e-3, "lamb": 0.01},
    32: {"adamw": 4e-3, "lamb": 0.02},
    256: {"adamw": 8e-3, "lamb": 0.04},
}
WARMUP_STEPS = 40
LONGEST_WARMUP_SHARE = 0.3


@recorded
def batch_loss(name, batch_size, lr, seed):
    def build(model):
        if name == "adamw":
            return torch_adamw(model, lr)
        return ravine.create(name, model, lr=lr, weight_decay=WEIGHT_DECAY)

    steps = SAMPLES // batch_size
    warmup = min(WARMUP_STEPS / steps, LONGEST_WARMUP_SHARE)
    return train(transformer(steps, batch_size), build, seed=seed, clip=1, warmup=warmup).final_loss


def tuned(name, batch_size):
    """The best lr for the first seed, in steps of a factor of 2, and the losses of all seeds there."""
    lr = best_lr(
        sweep_lr(lambda lr: batch_loss(name, batch_size, lr, SEEDS[0]), FIRST_LR[batch_size][name], 2)
    )
    return lr, mean_and_range([batch_loss(name, batch_size, lr, seed) for seed in SEEDS])


def main():
    print_header("Batch", "Steps", "AdamW's lr", "AdamW's loss", "LAMB's lr", "LAMB's loss")
    for batch_size in FIRST_LR:
        print_row(batch_size, SAMPLES // batch_size, *tuned("adamw", batch_size), *tuned("lamb", batch_size))


if __name__ == "__main__":
    main()
