"""What the Doctor adds to a training step.

python -m studies.doctor_overhead
"""

import time
from functools import partial

import torch

import ravine
from ravine._demo.text import ByteGPT, text_task
from studies.runs import print_header, print_row
from studies.tasks import TASKS

CASES = {
    **{name: TASKS[name] for name in TASKS},
    "demo GPT": partial(text_task, steps=100),
    "wide GPT, 64 tokens a step": partial(
        text_task, steps=50, batch_size=1, build_model=partial(ByteGPT, 512, 64)
    ),
}


class Stopwatch:
    seconds = 0.0

    def start(self, *_):
        self._started = time.perf_counter()

    def stop(self, *_):
        self.seconds += time.perf_counter() - self._started


def measure(task):
    """The time in the Doctor's hooks and in `record`, and that of all the rest, from the first step on."""
    torch.manual_seed(0)
    model = task.build_model()
    optimizer = ravine.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-3)
    watching, whole = Stopwatch(), Stopwatch()
    optimizer.register_step_pre_hook(watching.start)
    optimizer.register_step_post_hook(watching.start)
    doctor = ravine.Doctor(optimizer, model)
    optimizer.register_step_pre_hook(watching.stop)
    optimizer.register_step_post_hook(watching.stop)
    for _, batch in zip(range(task.steps), task.train_batches, strict=False):
        whole.start()
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        optimizer.step()
        watching.start()
        doctor.record(loss)
        watching.stop()
        whole.stop()
    return (
        sum(param.numel() for param in model.parameters()),
        watching.seconds,
        whole.seconds - watching.seconds,
    )


def main():
    torch.set_flush_denormal(True)
    measure(TASKS["convolutional"](steps=12))  # Compiling the kernels would count as training.
    print_header("Task", "Weights", "Steps", "Step, ms", "Doctor, ms", "Added")
    for name, build in CASES.items():
        task = build()
        weights, watching, training = measure(task)
        times = (f"{1000 * seconds / task.steps:.2f}" for seconds in (training, watching))
        print_row(name, f"{weights:,}", task.steps, *times, f"{watching / training:.1%}")


if __name__ == "__main__":
    main()
