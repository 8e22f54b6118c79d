"""Trains the demo's GPT with FSDP2 and 8-bit LAMB, on GPUs if there are any and else on the CPU.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2_lamb.py --checkpoints runs/gpt

Stop it at any time and start it again, with any number of processes: it resumes from its last checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ravine
from ravine._demo.text import text_task

BATCH, PEAK_LR, WARMUP_STEPS = 24, 0.02, 20


def training_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder):
    """The number of steps that are done. A checkpoint gets its .metadata last, so a cut one has none."""
    done = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if done:
        state = training_state(model, optimizer)
        dcp.load(state, checkpoint_id=folder / str(done))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--every", type=int, default=50, help="steps between reports and checkpoints")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        parser.error(f"The number of processes must divide the batch of {BATCH}.")

    torch.manual_seed(0)
    task = text_task(batch_size=BATCH)
    model, mesh = task.build_model().to(device), dist.init_device_mesh(device.type, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = ravine.create("lamb8bit", model, max_grad_norm=1.0)
    done = resume(model, optimizer, args.checkpoints) if args.checkpoints else 0

    for step, batch in zip(range(1, args.steps + 1), task.train_batches, strict=False):
        if step <= done:
            continue
        optimizer.param_groups[0]["lr"] = PEAK_LR * min(step / WARMUP_STEPS, (WARMUP_STEPS / step) ** 0.5)
        loss = task.loss(model, batch.chunk(ranks)[rank].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.every == 0 or step == args.steps:
            dist.all_reduce(mean := loss.detach() / ranks)
            if rank == 0:
                print(f"step {step}: loss {mean:.4f}", flush=True)
            if args.checkpoints:
                dcp.save(training_state(model, optimizer), checkpoint_id=args.checkpoints / str(step))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
