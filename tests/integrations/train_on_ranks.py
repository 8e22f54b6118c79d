"""A training script that knows nothing of ravine but a name. `torchrun` starts it on two CPU processes."""

import sys

import torch
from datasets import Dataset
from language_model import ON_CPU, tiny_gpt
from transformers import Trainer, TrainingArguments

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


def train(folder, mode, resume=None):
    tokens = torch.randint(257, (32, 16), generator=torch.Generator().manual_seed(0)).tolist()
    args = TrainingArguments(
        folder,
        optim="ravine_lamb8bit",
        optim_args="min_trust_ratio=0.1",
        learning_rate=1e-2,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=8 if mode == "alone" else 4,
        **ON_CPU | (FSDP2 if mode == "fsdp2" else {}),
    )
    if mode == "fsdp2":
        # accelerate turns FSDP on only where it counts GPUs. The device stays the CPU.
        args.distributed_state.distributed_type = type(args.distributed_state.distributed_type).MULTI_GPU
    trainer = Trainer(
        tiny_gpt(), args, train_dataset=Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    )
    trainer.train(resume_from_checkpoint=resume)
    params = [param.detach() for param in trainer.model.parameters()]
    assert all(hasattr(param, "full_tensor") == (mode == "fsdp2") for param in params)
    return torch.cat([(param.full_tensor() if mode == "fsdp2" else param).flatten() for param in params])


if __name__ == "__main__":
    for name, resume in (("whole", None), ("resumed", "whole/checkpoint-2")):
        result = train(name, sys.argv[1], resume)
        if torch.distributed.get_rank() == 0:
            torch.save(result, f"{name}.pt")
        torch.distributed.barrier()
