"""Splits a model's parameters into groups."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.routing import divided
from ravine._optimizer.settings import tensors_in
from ravine._patterns import check_pattern
from ravine._torch import is_flattened

Group = dict[str, Any]

_LORA_B = re.compile(r"lora_(?:embedding_)?(?:B|b|up)(?:$|[._])")


class GroupPattern(NamedTuple):
    """The parameters whose names contain a match of `pattern` get `options`."""

    pattern: str
    options: dict[str, Any]


def parse_pattern(field: str, value: Any) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError(f"{field} must be a regular expression over parameter names, not {value!r}.")
    try:
        return check_pattern(str(value))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{field} {value!r} is not a regular expression: {error}.") from None


def require_module(params: Any, need: str) -> nn.Module:
    if not isinstance(params, nn.Module):
        raise TypeError(f"{need} needs the model itself, not its parameters: pass the torch.nn.Module.")
    return params


def owned_by(model: nn.Module, is_owner: Callable[[nn.Module], bool]) -> set[Tensor]:
    return {
        param for module in filter(is_owner, model.modules()) for param in module.parameters(recurse=False)
    }


def sort_into(
    model: nn.Module, options: Sequence[Group], place: Callable[[str, Tensor], int | None]
) -> list[Group]:
    """A group for each of `options`. `place` gives a parameter's, or None to leave it out."""
    groups = [{"params": [], **each} for each in options]
    for name, param in model.named_parameters():
        if (index := place(name, param)) is not None:
            groups[index]["params"].append(param)
    return groups


def refine(groups: list[Group], model: nn.Module, changes: Callable[[str, Group], Group]) -> list[Group]:
    """Splits each group by the options that `changes` gives for a parameter's name in that group."""
    names = {param: name for name, param in model.named_parameters()}
    refined: list[Group] = []
    for group in groups:
        parts: dict[Any, Group] = {}
        for param in group["params"]:
            options = changes(names[param], group)
            key = repr(options), *(id(tensor) for value in options.values() for tensor in tensors_in(value))
            parts.setdefault(key, group | options | {"params": []})["params"].append(param)
        refined += parts.values()
    return refined


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or bool(re.search(r"Norm(?:\dd)?$", type(module).__name__))


def decay_groups(model: nn.Module) -> list[Group]:
    """The weights, then the biases, norms and other vectors, which get no decay."""
    norms = owned_by(model, _is_norm)

    def is_spared(name: str, param: Tensor) -> bool:
        # FSDP1 shows every tensor as a vector.
        is_vector = param.ndim < 2 and not is_flattened(param)
        return is_vector or param in norms or name.endswith("bias")

    return sort_into(model, [{}, {"weight_decay": 0.0}], is_spared)


def is_lora_b(name: str) -> bool:
    """The factor that starts at zero, under any of its usual names."""
    return bool(_LORA_B.search(name))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost stacks of layers."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_uniform = isinstance(module, nn.Sequential) and len(set(map(type, children))) == 1
    if len(children) > 1 and (is_uniform or isinstance(module, nn.ModuleList)):
        yield from children
    else:
        for child in children:
            yield from _blocks(child)


def depths_from_output(model: nn.Module) -> dict[str, int]:
    """By parameter name: 0 after the last block, 1 in it, and so on back to the embeddings."""
    blocks = list(_blocks(model))
    if not blocks:
        raise ValueError(
            "layer_decay needs a stack of layers, a ModuleList or a Sequential of blocks of one class, and "
            "this model has none. Give each part its lr with groups=."
        )
    in_block = {
        param: len(blocks) - index for index, block in enumerate(blocks) for param in block.parameters()
    }
    depths, outside = {}, len(blocks) + 1
    for name, param in model.named_parameters():
        depths[name] = in_block.get(param, outside)
        outside = in_block[param] - 1 if param in in_block else outside
    return depths


def route(
    rule: type[RuleOptimizer], params: Any, groups: list[Group] | None, options: Mapping[str, Any]
) -> Any:
    """What the rule's constructor gets. `groups`, if any, divide the parameters of the module `params`."""
    if not isinstance(params, nn.Module):
        return groups or params
    if not rule._rule.route:
        return groups or params.parameters()
    return params if groups is None else divided(rule._rule, params, groups, options)
