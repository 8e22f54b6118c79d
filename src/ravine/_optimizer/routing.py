"""Sorts a module's parameters into groups, for a rule that treats them differently."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ravine._optimizer.rule import Rule
from ravine._optimizer.settings import Group


class Routing(NamedTuple):
    model: nn.Module
    # The parameters of each group that was given, or None if the module was given whole.
    given: list[list[Tensor]] | None = None


def divided(rule: Rule, model: nn.Module, groups: Iterable[Group], options: Mapping[str, Any]) -> list[Group]:
    """Splits each group where the rule's groups part. Parameters of other modules are left out."""
    assert rule.route
    routes = [(route, {param for _, param in route["params"]}) for route in rule.route(model, options)]
    parts = (
        {**route, **group, "params": [param for param in group["params"] if param in members]}
        for group in groups
        for route, members in routes
    )
    return [group for group in parts if group["params"]]


def with_later_group(rule: Rule, model: nn.Module, group: Group, optimizer: Optimizer) -> list[Group]:
    """What to add for a group of bare tensors. It stays one group unless its matrices need several."""
    if isinstance(params := group["params"], set):  # which torch refuses
        return [group]
    params = [params] if isinstance(params, Tensor) else list(params)
    if not all(isinstance(param, Tensor) for param in params):
        return [group | {"params": params}]
    names, parts = {param: name for name, param in model.named_parameters()}, [group | {"params": params}]
    if params and names.keys() >= set(params):
        parts = divided(rule, model, parts, optimizer.defaults)
        if len(needed := [part for part in parts if any(p.ndim > 1 for p in part["params"])]) == 1:
            parts = [needed[0] | {"params": params}]
    if (groups := optimizer.param_groups) and "param_names" in groups[
        0
    ]:  # torch wants names in all groups or in none.
        for part in parts:
            numbered = enumerate(part["params"])
            part["param_names"] = [names.get(param, f"group{len(groups)}.{i}") for i, param in numbered]
    return parts
