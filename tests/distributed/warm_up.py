"""Imported by the process that ranks are forked from, so that they share this work."""

import gc

import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.optim  # noqa: F401
from sharded_model import unsharded
from table import RULES, STORAGES

for rule in RULES:
    for storage in STORAGES:
        unsharded(rule, storage)
gc.freeze()
