"""Sorts a module's parameters into those for Muon and those for AdamW."""

from typing import Any

from torch import Tensor, nn


def _output_layer(module: nn.Module) -> nn.Module | None:
    declared = getattr(module, "get_output_embeddings", lambda: None)()
    if isinstance(declared, nn.Module):
        return declared
    layers = [
        layer
        for layer in module.modules()
        if isinstance(
            layer,
            nn.Linear
            | nn.Conv1d
            | nn.Conv2d
            | nn.Conv3d
            | nn.ConvTranspose1d
            | nn.ConvTranspose2d
            | nn.ConvTranspose3d,
        )
    ]
    return layers[-1] if layers else None


def muon_groups(module: nn.Module) -> list[dict[str, Any]]:
    """Hidden matrices and convolutions first; then biases, norms, embeddings and the output layer."""
    output = _output_layer(module)
    for_adamw = {
        param
        for layer in module.modules()
        if layer is output or any(word in type(layer).__name__ for word in ("Embedding", "Norm"))
        for param in layer.parameters(recurse=layer is output)
    }
    groups: dict[bool, list[tuple[str, Tensor]]] = {True: [], False: []}
    for name, param in module.named_parameters():
        is_table = any(word in name.rpartition(".")[2] for word in ("emb", "token", "bias"))
        groups[param.ndim >= 2 and param not in for_adamw and not is_table].append((name, param))
    return [{"params": params, "use_muon": use_muon} for use_muon, params in groups.items() if params]
