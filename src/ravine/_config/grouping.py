"""Splits a model's parameters into groups, in the order in which each tool saves them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ravine._config.blocks import GroupPattern
from ravine._rules import Muon
from ravine._rules.muon_groups import muon_groups

Group = dict[str, Any]

_TRAINER_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(?:^|\.|_)norm(?:$|\.)")
_TEXT_ENCODER = re.compile(r"(?:^|\.)(?:lora_te\d?[_.]|te\d?\.|text_encoders?[\d_.]|text_model\.)")
_UNET = re.compile(r"(?:^|\.)(?:lora_)?unet(?:_loras)?[_.]")


def _owned_by(model: nn.Module, is_owner: Callable[[nn.Module], bool]) -> set[Tensor]:
    return {
        param for module in filter(is_owner, model.modules()) for param in module.parameters(recurse=False)
    }


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or bool(re.search(r"Norm(?:\dd)?$", type(module).__name__))


def decay_groups(model: nn.Module) -> list[Group]:
    """The weights, then the biases, norms and other vectors, which get no decay."""
    norms = _owned_by(model, _is_norm)
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, param in model.named_parameters():
        # FSDP1 shows every tensor as a vector.
        is_vector = param.ndim < 2 and not getattr(param, "_fsdp_flattened", False)
        (spared if is_vector or param in norms or name.endswith("bias") else decayed).append(param)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def trainer_groups(model: nn.Module) -> list[Group]:
    """The two groups that transformers' Trainer makes, so that its checkpoints line up."""
    norms = _owned_by(model, lambda module: isinstance(module, nn.LayerNorm))
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, param in model.named_parameters():
        if param.requires_grad:
            (spared if param in norms or _TRAINER_NO_DECAY.search(name.lower()) else decayed).append(param)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def _take(remaining: dict[str, Tensor], pattern: str | re.Pattern[str]) -> list[Tensor]:
    return [remaining.pop(name) for name in list(remaining) if re.search(pattern, name)]


def pattern_groups(model: nn.Module, patterns: Iterable[GroupPattern]) -> list[Group]:
    """llm-foundry's: the first match wins, the unmatched come first, and empty groups stay."""
    remaining: dict[str, Tensor] = dict(model.named_parameters())
    matched = [{"params": _take(remaining, pattern), **options} for pattern, options in patterns]
    return [{"params": list(remaining.values())}, *matched]


def part_groups(model: nn.Module, rates: Mapping[str, Sequence[float]]) -> list[Group] | None:
    """kohya's: text encoders, the UNet, the rest. None if the names show neither part."""
    remaining: dict[str, Tensor] = dict(model.named_parameters())
    parts = {"text_encoder": _take(remaining, _TEXT_ENCODER), "unet": _take(remaining, _UNET)}
    if not any(parts.values()):
        return None
    # What stands beside a text encoder is the denoiser, whatever it is called.
    parts["other" if parts["unet"] else "unet"] = list(remaining.values())
    for part, params in parts.items():
        if params and len(rates[part]) > 1:
            raise ValueError(
                f"The {part} lr is ambiguous: the config gives {', '.join(map(str, rates[part]))}. "
                "Give one, or build the groups yourself and pass them to ravine.create."
            )
    # Like kohya, leave out a part whose rate is 0: it then needs no state.
    return [
        {"params": params, "lr": rates[part][0]}
        for part, params in parts.items()
        if params and rates[part][0]
    ]


def route(rule: type, params: Any, groups: list[Group] | None) -> Any:
    """What the rule's constructor gets. `groups`, if any, divide the parameters of the module `params`."""
    if not isinstance(params, nn.Module):
        return params
    if not issubclass(rule, Muon):
        return groups or params.parameters()
    if groups is None:
        return params
    routes = [(each["use_muon"], {param for _, param in each["params"]}) for each in muon_groups(params)]
    divided = (
        {"use_muon": use_muon, **group, "params": [param for param in group["params"] if param in members]}
        for group in groups
        for use_muon, members in routes
    )
    return [group for group in divided if group["params"]]
