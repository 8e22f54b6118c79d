"""What the checkpoints of earlier releases need. It runs only while one is loaded.

Their codes need no migration: a tensor's dtype and shape say how to read it.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ravine._compiler.roles import Role
from ravine._distributed import sharding
from ravine._optimizer.routing import Routing
from ravine._optimizer.settings import Group
from ravine._runtime.layout import Layout, torch_dtype
from ravine._runtime.saved_form import StateDict

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_LAYERS = nn.Linear, *_CONVOLUTIONS


def with_saved_dtypes(saved: StateDict, whole: Layout, version: int) -> StateDict:
    """A distributed checkpoint is copied into tensors with the shapes of format 1 and today's dtypes.

    Takes the layout for the checkpoint's state format.
    """
    result = dict(saved)
    for name, (role, stored_as, _) in whole.states.items():
        key, array, layout = f"{name}_codes", stored_as.arrays(name)[0], whole.of(name)
        if not isinstance(codes := saved.get(key), Tensor) or codes.is_floating_point():
            continue
        if version < 3:
            is_signed = role is Role.AVERAGE and codes.shape == layout.shape
            result[key] = codes.to(torch.int8 if is_signed else torch.uint8)
        elif codes.dtype == torch.int32 and "int8" in array.dtype:  # two codes in each entry
            part, is_shard = sharding.local(codes), sharding.is_sharded(codes)
            shape = layout.local_shape if is_shard else layout.shape
            flat = torch.stack([part, part >> 8], -1).flatten()[: math.prod(shape)].to(torch_dtype(array))
            if len(flat) == math.prod(shape):  # Otherwise it is refused as another parameter's.
                result[key] = layout.distributed(flat.view(shape), array) if is_shard else flat.view(shape)
    return result


def _first_muons_groups(model: nn.Module, given: list[list[Tensor]] | None) -> list[list[Tensor]]:
    output = getattr(model, "get_output_embeddings", lambda: None)()
    if not isinstance(output, nn.Module):
        output = next((each for each in reversed(list(model.modules())) if isinstance(each, _LAYERS)), None)
    spared = {
        param
        for layer in model.modules()
        if layer is output or any(word in type(layer).__name__ for word in ("Embedding", "Norm"))
        for param in layer.parameters(recurse=layer is output)
    }
    is_hidden: dict[Tensor, bool] = {
        param: param.ndim >= 2
        and param not in spared
        and not any(word in name.rpartition(".")[2] for word in ("emb", "token", "bias"))
        for name, param in model.named_parameters()
    }
    wholes = [list(is_hidden)] if given is None else given
    parts = ([p for p in whole if is_hidden.get(p) is side] for whole in wholes for side in (True, False))
    return [part for part in parts if part]


def groups_as_saved(
    live: list[Group], saved: Sequence[Mapping[str, Any]], routing: Routing | None
) -> list[Group]:
    """The optimizer's groups, or those of the first release's Muon if only they fit the checkpoint."""
    counts = [len(group["params"]) for group in saved]
    if counts == [len(group["params"]) for group in live] or not routing or live[0]["ravine_rule"] != "Muon":
        return live
    if counts != list(map(len, former := _first_muons_groups(*routing))):
        return live
    warnings.warn(
        "This checkpoint is from a release that sent other parameters to Muon, and the run goes on with "
        "those. optimizer.routing(model) shows them.",
        stacklevel=2,
    )
    groups = [live[0] | {"params": params} for params in former]
    if "param_names" in live[0]:
        names = {param: name for name, param in routing.model.named_parameters()}
        groups = [group | {"param_names": list(map(names.get, group["params"]))} for group in groups]
    return groups
