"""How close translated settings come to a tuned AdamW, with no sweep of their own.

    python -m studies.translate

translate's constants were chosen on the transformer, convolutional and LoRA tasks, with seed 0. Lion's
`caution` was chosen on the recurrent task.
"""

from statistics import fmean

import ravine
from ravine._demo.sweep import best_lr, sweep_lr
from ravine._demo.training import train
from studies.runs import SEEDS, mean_and_range, print_header, print_row, recorded, torch_adamw
from studies.tasks import ADAMW_LR, TASKS

BRIEF_RUN = 50


def usual_lion(adamw):
    group = adamw.param_groups[0]
    return {"lr": group["initial_lr"] / 3, "weight_decay": group["weight_decay"] * 3}


def incautious_lion(adamw):
    return ravine.translate(adamw, "lion") | {"caution": False}


def unbounded_lamb(adamw):
    return {key: value for key, value in ravine.translate(adamw, "lamb").items() if "trust" not in key}


# Each row: the rule, the steps that AdamW runs first, and the options if they are not translate's.
ROWS = {
    "Lion": ("lion", BRIEF_RUN, None),
    "LAMB": ("lamb", BRIEF_RUN, None),
    "Adafactor": ("adafactor", BRIEF_RUN, None),
    "Prodigy": ("prodigy", BRIEF_RUN, None),
    "Muon": ("muon", BRIEF_RUN, None),
    **{name: (name.lower(), BRIEF_RUN, None) for name in ("NorMuon", "SOAP", "GaLore", "APOLLO")},
    "Lion, translated after 1 step": ("lion", 1, None),
    "LAMB, translated after 1 step": ("lamb", 1, None),
    "Lion by the usual advice: lr / 3": ("lion", 1, usual_lion),
    "Lion, translated but without `caution`": ("lion", BRIEF_RUN, incautious_lion),
    "LAMB without bounds on the trust ratio": ("lamb", BRIEF_RUN, unbounded_lamb),
}


@recorded
def adamw_loss(task, lr, seed):
    return train(TASKS[task](), lambda model: torch_adamw(model, lr), seed=seed, clip=1).final_loss


def tuned_lr(task):
    return best_lr(
        sweep_lr(lambda lr: fmean(adamw_loss(task, lr, seed) for seed in SEEDS), ADAMW_LR[task], 2)
    )


def brief_adamw(task, lr, steps, seed):
    """AdamW after the first steps of its full schedule."""
    return train(
        task,
        lambda model: torch_adamw(model, lr),
        seed=seed,
        clip=1,
        after_step=lambda run: run.step == steps,
    ).optimizer


@recorded
def translated_loss(task, lr, row, seed):
    rule, steps, find_options = ROWS[row]
    adamw = brief_adamw(TASKS[task](), lr, steps, seed)
    options = find_options(adamw) if find_options else ravine.translate(adamw, rule)
    return train(
        TASKS[task](), lambda model: ravine.create(rule, model, **options), seed=seed, clip=1
    ).final_loss


def main():
    rates = {task: tuned_lr(task) for task in TASKS}
    baselines = {task: [adamw_loss(task, lr, seed) for seed in SEEDS] for task, lr in rates.items()}
    print_header("", *TASKS)
    print_row("AdamW's tuned lr", *rates.values())
    print_row("AdamW's loss", *map(mean_and_range, baselines.values()))
    for row in ROWS:
        means = {
            task: fmean(translated_loss(task, lr, row, seed) for seed in SEEDS) for task, lr in rates.items()
        }
        print_row(row, *(f"{means[task] / fmean(baselines[task]) - 1:+.1%}" for task in TASKS))


if __name__ == "__main__":
    main()
