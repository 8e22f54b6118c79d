"""Is stale momentum why Lion trails AdamW on the demo task?

    python -m studies.translate_momentum

Each row changes one thing: the momentum is emptied once after the large early gradients, or it is
made shorter, or the lr is lower.
"""

from statistics import fmean

import torch

import ravine
from ravine._demo.text import text_task
from ravine._demo.training import train
from studies.runs import SEEDS, WEIGHT_DECAY, mean_and_range, print_header, print_row, recorded, torch_adamw
from studies.translate import BRIEF_RUN, brief_adamw

ADAMW_LR = 3e-3
EARLY_STEPS = 30
PROBED_STEPS = (100, 200, 300)
BETAS = (0.9, 0.99)


class EarlyShare:
    """Follows the part of Lion's momentum that the first gradients put there. It decays by beta2 a step."""

    def __init__(self, empty):
        self.empty = empty
        self.early = None
        self.shares = []

    def __call__(self, run):
        momenta = [state["exp_avg"] for state in run.optimizer.state.values()]
        if run.step == EARLY_STEPS:
            for momentum in momenta if self.empty else ():
                momentum.zero_()
            self.early = torch.cat([momentum.flatten() for momentum in momenta])
        if run.step in PROBED_STEPS:
            left = self.early.norm() * BETAS[1] ** (run.step - EARLY_STEPS)
            self.shares.append(float(left / torch.nn.utils.get_total_norm(momenta)))


@recorded
def demo_adamw(seed):
    return train(text_task(), lambda model: torch_adamw(model, ADAMW_LR), seed=seed, clip=1).final_loss


def lion(model, divisor=3, beta2=BETAS[1]):
    """By default, the usual advice."""
    return ravine.Lion(
        model.parameters(), ADAMW_LR / divisor, (BETAS[0], beta2), weight_decay=WEIGHT_DECAY * divisor
    )


@recorded
def demo_usual_lion(clip, empty, seed):
    probe = EarlyShare(empty)
    return [train(text_task(), lion, seed=seed, clip=clip, after_step=probe).final_loss, *probe.shares]


@recorded
def demo_clipped_lion(divisor, beta2, seed):
    return train(text_task(), lambda model: lion(model, divisor, beta2), seed=seed, clip=1).final_loss


@recorded
def demo_translated_lion(seed):
    options = ravine.translate(brief_adamw(text_task(), ADAMW_LR, BRIEF_RUN, seed), "lion")
    return train(
        text_task(), lambda model: ravine.create("lion", model, **options), seed=seed, clip=1
    ).final_loss


def main():
    print_header("Optimizer", "Validation loss", f"Early part of the momentum at steps {PROBED_STEPS}")
    print_row(f"AdamW, lr {ADAMW_LR}, clipped at 1", mean_and_range([demo_adamw(seed) for seed in SEEDS]), "")
    for label, clip, empty in [
        ("Lion, lr / 3, unclipped", None, False),
        (f"the same, momentum emptied at step {EARLY_STEPS}", None, True),
        ("Lion, lr / 3, clipped at 1", 1, False),
        (f"the same, momentum emptied at step {EARLY_STEPS}", 1, True),
        ("Lion, lr / 3, clipped at 0.1", 0.1, False),
    ]:
        losses, *shares = zip(*(demo_usual_lion(clip, empty, seed) for seed in SEEDS), strict=True)
        print_row(label, mean_and_range(losses), ", ".join(f"{fmean(share):.0%}" for share in shares))
    for divisor, beta2 in [(5, 0.99), (3, 0.95), (5, 0.95)]:
        losses = [demo_clipped_lion(divisor, beta2, seed) for seed in SEEDS]
        print_row(f"Lion, lr / {divisor}, clipped at 1, beta2 {beta2}", mean_and_range(losses), "")
    print_row("Lion, translated", mean_and_range([demo_translated_lion(seed) for seed in SEEDS]), "")


if __name__ == "__main__":
    main()
