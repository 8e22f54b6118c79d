"""The Doctor on runs with a planted fault, and on healthy ones.

python -m studies.doctor

The recurrent task took no part in choosing the Doctor's thresholds, and neither did these seeds.
"""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace

import prodigyopt
import torch

import ravine
from ravine._demo.training import train
from studies.runs import SEEDS, WEIGHT_DECAY, print_header, print_row, recorded
from studies.tasks import ADAMW_LR, TASKS

HELD_OUT = "recurrent"


@dataclass(frozen=True)
class Setup:
    rule: type
    options: dict = field(default_factory=dict)
    clip: float | None = 1.0
    dtype: torch.dtype | None = None
    gradient_factors: dict = field(default_factory=dict)  # by step
    skips_bad_batches: bool = False
    left_out: frozenset = frozenset()
    faulty_kernel: bool = False

    def having(self, **options):
        return replace(self, options=self.options | options)


def healthy(name, task):
    """AdamW at the task's tuned lr, and other rules at the usual multiples of it."""
    lr = ADAMW_LR[task]
    return {
        "torch AdamW": Setup(torch.optim.AdamW, {"lr": lr, "weight_decay": WEIGHT_DECAY}),
        "Lion": Setup(ravine.Lion, {"lr": lr / 5, "betas": (0.9, 0.95), "weight_decay": 5 * WEIGHT_DECAY}),
        "Lamb": Setup(ravine.Lamb, {"lr": 0.03}),
        "Adafactor": Setup(ravine.Adafactor, {"lr": lr, "relative_step": False, "scale_parameter": False}),
        "AdamW, bf16 and 8-bit": Setup(
            ravine.AdamW, {"lr": lr, "state_format": "8bit"}, dtype=torch.bfloat16
        ),
        "torch SGD": Setup(torch.optim.SGD, {"lr": 0.3, "momentum": 0.9}),
    }[name]


HEALTHY = {0: ("torch AdamW", "Lamb"), 1: ("Lion", "torch SGD"), 2: ("AdamW, bf16 and 8-bit", "Adafactor")}


def faulty(kind, task, seed):
    """The seed also picks the rule, and the form of the fault where there are several."""
    sound = healthy(HEALTHY[seed][0], task)
    lr, steps = sound.options["lr"], TASKS[task]().steps
    match kind:
        case "lr_too_high":
            return sound.having(lr=lr * 30)
        case "lr_too_low":
            return sound.having(lr=lr / 100)
        case "stale_momentum":  # The transformer's first gradients are large by themselves.
            burst = {} if task == "transformer" else dict.fromkeys(range(1, 6), 100)
            lion = healthy("Lion", task).having(betas=(0.9, 0.99))
            return replace(lion, clip=None, gradient_factors=burst)
        case "decay_too_strong" if sound.rule is torch.optim.AdamW:
            return sound.having(weight_decay=0.02 / lr)
        case "decay_too_strong":  # AdamW's usual value, in Composer's convention
            return sound.having(weight_decay=0.01, decay_scaling="schedule")
        case "updates_lost":  # at an lr usual for fine-tuning
            rounding = {} if sound.rule is torch.optim.AdamW else {"weight_rounding": "nearest"}
            small = 3e-5 if sound.rule is ravine.Lion else 1e-4
            return replace(sound, dtype=torch.bfloat16).having(lr=small, **rounding)
        case "gradient_spikes":
            return replace(sound, clip=None, gradient_factors=dict.fromkeys(range(35, steps, 45), 200))
        case "non_finite" if sound.rule is torch.optim.AdamW:
            return replace(sound, dtype=torch.float16)
        case "non_finite":
            return replace(sound, gradient_factors={steps // 3: math.nan})
        case "step_size_stuck":
            return Setup(prodigyopt.Prodigy if seed == 0 else ravine.Prodigy, {"lr": 1e-4})
        case "parameters_left_out":
            names = [
                name for name, param in TASKS[task]().build_model().named_parameters() if param.requires_grad
            ]
            return replace(sound, left_out=frozenset(names[len(names) // 2 :]))
        case "wrong_step":
            return replace(healthy(HEALTHY[seed or 1][0], task), faulty_kernel=True)


KINDS = (
    *("lr_too_high", "lr_too_low", "stale_momentum", "decay_too_strong", "updates_lost"),
    *("gradient_spikes", "step_size_stuck", "non_finite", "wrong_step", "parameters_left_out"),
)


def remedied(setup, finding):
    """Follows the finding, whether or not it is the right one."""
    settings = dict(finding.settings)
    if finding.kind == "parameters_left_out":
        return replace(setup, left_out=setup.left_out - set(finding.layers))
    if finding.kind == "non_finite" and not settings:
        return replace(setup, skips_bad_batches=True)
    if setup.rule is torch.optim.AdamW and settings.keys() & {"max_grad_norm", "weight_rounding"}:
        setup = replace(setup, rule=ravine.AdamW)
    return setup.having(**settings)


def break_kernel(optimizer):
    """Stands in for a compiled kernel that writes only one element in eight."""
    params = optimizer.param_groups[0]["params"]
    before = []

    def remember(*_):
        before[:] = [param.detach().clone() for param in params]

    def undo_most(*_):
        for param, old in zip(params, before, strict=True):
            written = (torch.arange(param.numel()) % 8 == 0).view_as(param)
            param.data.copy_(torch.where(written, param.data, old))

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(undo_most)


def watched_run(setup, task, seed):
    """The final validation loss, and the Doctor's findings."""
    doctors = []

    def build(model):
        params = [p for name, p in model.named_parameters() if p.requires_grad and name not in setup.left_out]
        optimizer = setup.rule(params, **setup.options)
        if setup.faulty_kernel and setup.options.get("backend") != "eager":
            break_kernel(optimizer)
        doctors.append(ravine.Doctor(optimizer, model))
        return optimizer

    def spoil_gradients(run):
        if run.step in setup.gradient_factors:
            grads = [param.grad for param in run.model.parameters() if param.grad is not None]
            torch._foreach_mul_(grads, setup.gradient_factors[run.step])
            if setup.skips_bad_batches and not all(grad.isfinite().all() for grad in grads):
                run.optimizer.zero_grad()

    def record(run):
        doctors[0].record(run.losses[-1])
        return not math.isfinite(run.losses[-1])

    with warnings.catch_warnings(action="ignore"):  # Prodigy warns of its planted lr
        run = train(
            TASKS[task](),
            build,
            seed=seed,
            clip=setup.clip,
            weight_dtype=setup.dtype,
            before_step=spoil_gradients,
            after_step=record,
        )
    return run.final_loss, doctors[0].report().findings


@recorded
def healthy_case(name, task, seed):
    loss, findings = watched_run(healthy(name, task), task, seed)
    return loss, [finding.kind for finding in findings]


@recorded
def faulty_case(kind, task, seed):
    setup = faulty(kind, task, seed)
    loss, findings = watched_run(setup, task, seed)
    after = watched_run(remedied(setup, findings[0]), task, seed)[0] if findings else loss
    return loss, after, [finding.kind for finding in findings]


def main():
    scores = defaultdict(list)

    print_header("Task", "Seed", "Healthy run", "Loss", "Findings")
    for task in TASKS:
        for seed in SEEDS:
            for name in HEALTHY[seed]:
                loss, kinds = healthy_case(name, task, seed)
                scores["healthy", task].append(not kinds)
                print_row(task, seed, name, f"{loss:.3f}", ", ".join(kinds))

    print_header("Task", "Seed", "Fault", "Loss", "After the remedy", "Findings")
    for number, task in enumerate(TASKS):
        for seed in SEEDS:
            for kind in KINDS[(number + seed) % 2 :: 2]:  # Each kind meets each task, and each seed.
                loss, after, kinds = faulty_case(kind, task, seed)
                for key in (task, kind):
                    scores["right", key].append(kinds[:1] == [kind])
                    scores["cured", key].append(kinds[:1] == [kind] and after < loss)
                print_row(task, seed, kind, f"{loss:.3f}", f"{after:.3f}", ", ".join(kinds))

    def count(measure, keys):
        results = [result for key in keys for result in scores[measure, key]]
        return f"{sum(results)} of {len(results)}"

    print_header(
        "Task", "First finding right", "And its remedy lowered the loss", "Healthy runs with no finding"
    )
    rows = {f"{task}{' (held out)' * (task == HELD_OUT)}": [task] for task in TASKS} | {"all": TASKS}
    for label, keys in rows.items():
        print_row(label, *(count(measure, keys) for measure in ("right", "cured", "healthy")))
    print_header("Fault", "First finding right", "And its remedy lowered the loss")
    for kind in KINDS:
        print_row(kind, count("right", [kind]), count("cured", [kind]))


if __name__ == "__main__":
    main()
