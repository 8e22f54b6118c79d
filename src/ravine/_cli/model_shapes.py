"""A model's parameters from its `config.json`, as shapes that take no memory."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ravine._config.documents import load_document

_MOST_REPEATS = 4096


def _check_repeats(node: Any) -> None:
    for key, value in node.items() if isinstance(node, dict) else ():
        counts_parts = isinstance(value, int) and str(key).endswith(("layer", "layers", "experts", "depth"))
        if counts_parts and value > _MOST_REPEATS:
            raise ValueError(f"{key} is {value:,}, and the limit is {_MOST_REPEATS:,}.")
        _check_repeats(value)


def model_from_config(path: Path, dtype: torch.dtype) -> nn.Module:
    """Only the architectures of the installed transformers are built: no code of the model's is run."""
    settings = load_document(path / "config.json" if path.is_dir() else path)
    _check_repeats(settings)
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        raise ValueError(
            "Reading a model's config needs transformers. Install it, or give the number of weights."
        ) from None
    model_type = settings.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {model_type!r}, which the installed transformers does not know. Give "
            "a model's config.json, or the number of weights."
        )
    try:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        build = kind if kind and is_model else transformers.AutoModel.from_config
        with torch.device("meta"):
            model: nn.Module = build(config)
    except Exception as error:
        raise ValueError(f"transformers cannot build a model from {path}: {error}") from None
    return model.to(dtype)


def with_lora(model: nn.Module, rank: int, targets: list[str]) -> nn.Module:
    """Freezes the model and adds fp32 adapters, as PEFT does: by default to all linear layers but the
    output's."""
    output = getattr(model, "get_output_embeddings", lambda: None)()
    linears = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
    }
    endings = {name.rpartition(".")[2] for name in linears}
    if unknown := [target for target in targets if target not in endings]:
        known = ", ".join(sorted(endings))
        raise ValueError(f"The model has no linear layer named {unknown[0]!r}. It has {known}.")
    model.requires_grad_(False)
    for name, layer in linears.items():
        if name.rpartition(".")[2] in targets if targets else layer is not output:
            shape = layer.get_parameter("weight").shape
            outputs, inputs = shape if isinstance(layer, nn.Linear) else shape[::-1]
            layer.lora_A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
            layer.lora_B = nn.Parameter(torch.empty(outputs, rank, device="meta"))
    return model
