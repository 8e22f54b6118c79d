"""Opens a checkpoint of the first release, whose Muon sorted some modules' parameters into other groups."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._optimizer.settings import Group

_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def former_groups(model: nn.Module, groups: Sequence[Group] | None) -> list[list[Tensor]]:
    """As that release divided these groups of the model, or the whole of it."""
    output = getattr(model, "get_output_embeddings", lambda: None)()
    if not isinstance(output, nn.Module):
        output = next((each for each in reversed(list(model.modules())) if isinstance(each, _LAYERS)), None)
    spared = {
        param
        for layer in model.modules()
        if layer is output or any(word in type(layer).__name__ for word in ("Embedding", "Norm"))
        for param in layer.parameters(recurse=layer is output)
    }
    is_hidden = {
        param: param.ndim >= 2
        and param not in spared
        and not any(word in name.rpartition(".")[2] for word in ("emb", "token", "bias"))
        for name, param in model.named_parameters()
    }
    wholes = [list(is_hidden)] if groups is None else [group["params"] for group in groups]
    parts = (
        [param for param in whole if is_hidden.get(param) is side]
        for whole in wholes
        for side in (True, False)
    )
    return [part for part in parts if part]


def as_saved(optimizer: Optimizer, saved: Mapping[str, Any]) -> list[Group]:
    """The optimizer's groups, or its former ones if only those fit the checkpoint."""
    live, former = optimizer.param_groups, getattr(optimizer, "_former_groups", [])
    counts = [len(group["params"]) for group in saved["param_groups"]]
    if counts == [len(group["params"]) for group in live] or counts != list(map(len, former)):
        return live
    warnings.warn(
        "This checkpoint is from a release that sent other parameters to Muon, and the run goes on with "
        "those. optimizer.routing(model) shows them.",
        stacklevel=2,
    )
    names = {
        param: name
        for group in live
        for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    return [
        live[0] | {"params": own} | ({"param_names": [names[param] for param in own]} if names else {})
        for own in former
    ]
