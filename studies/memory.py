"""Peak memory and loss of a full fine-tune of SmolLM2-135M. Linux only; about 45 minutes of one core.

python -m studies.memory
"""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import ravine
from ravine._demo.results import state_bytes
from ravine._demo.text import python_documentation, without_repeats
from studies.runs import print_header, print_row, recorded

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, WARMUP_STEPS, BATCH, LENGTH, EVALUATE_EVERY = 40, 5, 2, 64, 8
ADAMW = {"lr": 1e-4, "weight_decay": 0.0}
LION = {"lr": 3e-5, "betas": (0.8, 0.9)}


class Setup(NamedTuple):
    name: str
    options: dict
    dtype: torch.dtype = torch.bfloat16
    in_backward: bool = False


SETUPS = {
    "torch AdamW, fp32 weights": Setup("torch", ADAMW, torch.float32),
    "torch AdamW": Setup("torch", ADAMW),
    "bitsandbytes AdamW8bit": Setup("bitsandbytes", ADAMW),
    "adamw8bit": Setup("adamw8bit", ADAMW),
    "adamw4bit, in backward": Setup("adamw4bit", ADAMW, in_backward=True),
    "lion4bit, in backward": Setup("lion4bit", LION, in_backward=True),
}


class WidenedLinear(torch.autograd.Function):
    """A bf16 linear layer that multiplies in fp32, a slice at a time: few CPUs multiply bf16 quickly."""

    ROWS = 1024

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return torch.cat(
            [(x.float() @ rows.float().T).to(x.dtype) for rows in weight.split(WidenedLinear.ROWS)], -1
        )

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        wide, grad_x, grad_weight = x.flatten(0, -2).float(), 0, torch.empty_like(weight)
        slices = (each.split(WidenedLinear.ROWS) for each in (grad.flatten(0, -2).T, weight, grad_weight))
        for grads, rows, target in zip(*slices, strict=True):
            grad_x = grad_x + grads.float().T @ rows.float()
            target.copy_(grads.float() @ wide)
        return grad_x.to(x.dtype).view_as(x), grad_weight


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def build(setup, model):
    if setup.name == "torch":
        return torch.optim.AdamW(model.parameters(), fused=True, **setup.options)
    if setup.name == "bitsandbytes":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model.parameters(), **setup.options)
    return ravine.create(setup.name, model, **setup.options)


def batches():
    from transformers import AutoTokenizer

    text = without_repeats(python_documentation()).decode()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].split(BATCH)


def fine_tune(label):
    import torch._dynamo  # Loaded by the first step of any optimizer, and no part of the measurement.
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    setup, data = SETUPS[label], batches()
    if setup.dtype == torch.bfloat16:
        torch.nn.Linear.forward = lambda layer, x: WidenedLinear.apply(x, layer.weight)
    small = torch.nn.Linear(64, 64, bias=False).to(setup.dtype)
    small(torch.ones(1, 64, dtype=setup.dtype)).sum().backward()
    build(setup, small).step()  # the same, for the optimizer's own libraries
    before = resident("RssAnon")
    model = LlamaForCausalLM.from_pretrained(MODEL, dtype=setup.dtype, use_cache=False)
    params = list(model.parameters())
    gradients, activations, curve = [0], {}, {}

    def count_gradients(_):
        gradients.append(sum(param.grad.nbytes for param in params if param.grad is not None))

    def count_saved(tensor):
        activations[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    @torch.no_grad()
    def evaluate(step):
        curve[step] = sum(model(batch, labels=batch).loss.item() for batch in data[-4:]) / 4

    for param in params:
        param.data = param.data.clone()  # out of the mapped file
        param.register_post_accumulate_grad_hook(count_gradients)
    optimizer = build(setup, model)
    if setup.in_backward:
        optimizer.step_in_backward()
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / WARMUP_STEPS, (STEPS - done) / (STEPS - WARMUP_STEPS))
    )
    evaluate(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for step, batch in enumerate(data[:STEPS], 1):
        activations.clear()
        with torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % EVALUATE_EVERY == 0:
            evaluate(step)
    for param in params:
        activations.pop(param.data_ptr(), None)
    sizes = [
        sum(param.nbytes for param in params),
        state_bytes(optimizer),
        max(gradients),
        sum(activations.values()),
    ]
    peak = resident("VmHWM") - resident("RssFile") - before
    return [*sizes, peak], sum(param.numel() for param in params), list(curve.items())


@recorded
def measured(label):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fine_tune, label).result()


def main():
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    # For the runs' processes: bitsandbytes stays off the network, and glibc hands freed tensors back.
    os.environ |= {"HF_HUB_OFFLINE": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    parts = ("Weights", "State", "Gradients", "Activations", "Peak")
    print_header(
        "Optimizer",
        *(f"{part}, MB" for part in parts),
        "Weights and state, bytes per parameter",
        "Final loss",
    )
    for label in SETUPS:
        sizes, weights, curve = measured(label)
        per_weight = (sizes[0] + sizes[1]) / weights
        print_row(
            label, *(f"{size / 1e6:,.0f}" for size in sizes), f"{per_weight:.2f}", f"{curve[-1][1]:.3f}"
        )
        axes.plot(*zip(*curve, strict=True), marker=".", label=f"{label}: peak {sizes[-1] / 1e9:.2f} GB")
    axes.set(xlabel="step", ylabel="validation loss", title="SmolLM2-135M, bf16 weights unless stated")
    axes.legend()
    figure.savefig("memory.png", dpi=100)


if __name__ == "__main__":
    main()
