"""Turns transforms into a `torch.optim.Optimizer` class."""

import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ravine._backends.devices import Download, is_capturing
from ravine._engine import running
from ravine._optimizer.base import RuleOptimizer
from ravine._optimizer.composer import MonitorMetrics
from ravine._optimizer.declarations import SHARED, Option, Running
from ravine._optimizer.options import one_of
from ravine._optimizer.peers.reference import Reference
from ravine._optimizer.peers.table import PEERS
from ravine._optimizer.registry import register
from ravine._optimizer.settings import Group
from ravine.rules._chain import Chain, Function
from ravine.rules._constructor import Constructor

_KINDS = "adam lion lamb adafactor prodigy dadapt_adam dadapt_lion muon adagrad rmsprop sgd other"


class Optimizer(MonitorMetrics, RuleOptimizer):
    """The base class of ravine's optimizers. Subclass it, rather than call `rules.optimizer`, to add methods.

    The arguments are keywords of the class statement.

    Args:
        transforms: The functions that make the update, in order.
        names: What `create` and configs may call it: a name, or a dict from names to their own defaults.
        signature: The arguments after `params`, separated by spaces; after a `*`, keywords. All other
            options follow as keywords. It may list `foreach`, `fused` and the like, which have no effect.
        fixed: Options that are in every group but not in the signature, with their values.
        presets: Options that only the constructor takes, for `prepare` to act on.
        kind: The family that advice counts it in, such as "adam", "lion" or "sgd".
        reference: The `rules.Reference` whose checkpoints it loads.
        advance: `advance(total, ...)` returns the next `rules.running` values by name. `total(name)` is what
            the transforms have reported, and `total(name, of_group=True)` the group's own share of that.
        prepare: `prepare(arguments)` may change the dict of the constructor's arguments, which are parsed.
        after_init: `after_init(optimizer)` may look at what the constructor made, and warn.
        check: `check(group)` raises ValueError for options that do not go together.
        complete: `complete(group, written)` may change or refuse a new group; `written` is what was given.
        before_step: `before_step(groups)` may refuse a step.
        observe: `observe(group, before)` sees the first group after a step, and its values at the last
            call. On a GPU it is called late, so that the host never waits. It returns True to end the calls.
        route: `route(module, options)` sorts a module's named parameters into groups. The class then takes a
            module.
        sparse: `sparse(group)` lets a sparse gradient step only its rows. It returns "same" if the others
            would not have changed anyway, "lazy" to leave them alone regardless, or None to make the gradient
            dense.
        defaults: Any other keyword is the default of that option, as in `lr=1e-4`.

    Example:
        >>> class Mine(rules.Optimizer, transforms=[rules.scale_by_adam], lr=1e-4):
        ...     '''Adam with decoupled weight decay.'''
    """

    _observe: ClassVar[Callable[[Group, Group], bool | None] | None] = None

    def __init_subclass__(
        cls,
        transforms: Sequence[Function] | None = None,
        *,
        names: str | Mapping[str, Mapping[str, Any]] | None = None,
        signature: str = "lr",
        fixed: Mapping[str, Any] | None = None,
        presets: Mapping[str, Any] | None = None,
        kind: str = "other",
        reference: Reference | None = None,
        advance: Function | None = None,
        prepare: Callable[[dict[str, Any]], None] | None = None,
        after_init: Callable[["Optimizer"], None] | None = None,
        check: Callable[[Group], None] | None = None,
        complete: Callable[[Group, Group], None] | None = None,
        before_step: Callable[[Iterable[Group]], None] | None = None,
        observe: Callable[[Group, Group], bool | None] | None = None,
        route: Callable[[nn.Module, Mapping[str, Any]], list[Group]] | None = None,
        sparse: Callable[[Group], str | None] | None = None,
        **defaults: Any,
    ) -> None:
        if transforms is None and not (defaults or names):
            return
        if transforms is None or "__init__" in vars(cls):
            raise TypeError(
                f"To declare a rule, {cls.__name__} needs transforms=, and no __init__ of its own."
            )
        if hasattr(torch.optim, cls.__name__):
            cls.__bases__ = (_named_like_torchs(*cls.__bases__),)
        chain = Chain(transforms, advance, sparse)
        cls._takes_sparse = sparse is not None
        own = {name: each for name, each in chain.declared.items() if isinstance(each, Option)}
        kept = {name: each for name, each in chain.declared.items() if isinstance(each, Running)}
        cls._name, cls._declared_by, cls._kind = cls.__name__, cls, one_of(*_KINDS.split())("kind", kind)
        cls._options = {name: each.parse for name, each in own.items()}
        cls._added = {name: each.default for name, each in (own | SHARED).items() if each.added_later}
        cls._shared = tuple(name for name, each in own.items() if each.for_all_groups)
        cls._running = {
            name: 0.0 if isinstance(each.start, str) else each.start for name, each in kept.items()
        }
        cls._starts_at = {name: each.start for name, each in kept.items() if isinstance(each.start, str)}
        cls._shares_running = any(each.for_all_groups for each in kept.values())
        cls._presets, cls._reference = tuple(presets or ()), reference
        hooks: dict[str, Any] = {"_rule": chain, "_advance": chain.advance, "_switches": chain.switches}
        hooks |= {"_check_group": check, "_complete_group": complete, "_check_step": before_step}
        for name, hook in (hooks | {"_observe": observe, "_route": route}).items():
            setattr(cls, name, staticmethod(hook) if hook else inspect.getattr_static(Optimizer, name))

        named: Mapping[str, Mapping[str, Any]] = {names: {}} if isinstance(names, str) else names or {}
        options, first = {**own, **(presets or {}), **SHARED}, next(iter(named.values()), {})
        if not transforms:  # No option has anything to act on.
            fixed = {name: each.default for name, each in options.items()} | defaults
        Constructor(cls, options, signature, defaults, fixed or {}, first, prepare, after_init).install()
        if not cls.__module__.startswith("ravine."):  # Those have tests, and importing ravine must be quick.
            _try_out(cls)
        for name, own_defaults in named.items():
            register(name, cls, own_defaults)
        if reference:
            PEERS.insert(0, replace(reference, rules=cls._name))

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._download: Download | None = None
        self._observed: Group | None = {} if type(self)._observe else None

    def _after_step(self) -> None:
        if self._observed is None or not (observe := type(self)._observe):
            return
        group = self.param_groups[0]
        values = {name: group[name] for name in self._running}
        if tensors := {name: value for name, value in values.items() if isinstance(value, Tensor)}:
            if is_capturing(next(iter(tensors.values())).device.type):
                return
            numbers = self._download and self._download.arrived()
            if numbers or not self._download:
                self._download = Download(torch.stack(list(tensors.values())))
            if not numbers:
                return
            values |= zip(tensors, numbers, strict=True)
        self._observed = None if observe(group | values, self._observed) else values


def _named_like_torchs(*bases: type) -> type:
    """LightningCLI looks `AdamW` up among all subclasses of Optimizer, and refuses it if there are two.
    It does not look below a local class, so under one the name stays torch's once ravine is imported."""
    return type("NamedLikeTorchs", bases, {"__qualname__": "ravine.<locals>.NamedLikeTorchs"})


def _try_out(rule: Callable[..., Optimizer]) -> None:
    """Shows a mistake where the rule is defined, rather than at its first step."""
    params = [torch.empty(shape, device="meta") for shape in ((2, 2), (2,))]
    with warnings.catch_warnings(action="ignore"):
        trial = rule(params)
    group = trial.param_groups[0]
    for param in params:
        trial._layout(param, group)
    running.program_of(trial._advance, trial._traits(group))


def optimizer(name: str, *transforms: Function, **declarations: Any) -> Callable[..., Optimizer]:
    """Makes a `torch.optim.Optimizer` class from transforms.

    Args:
        name: The name of the class, which its checkpoints record.
        transforms: The functions that make the update, in order.
        declarations: Defaults of options, and the other keywords of `rules.Optimizer`.

    Example:
        >>> SignSGD = rules.optimizer("SignSGD", lambda x, update: rules.sign(update), lr=0.25)
        >>> weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
        >>> weight.square().sum().backward()
        >>> SignSGD([weight]).step()
        >>> weight.detach()
        tensor([ 0.7500, -1.7500])
    """
    if not (isinstance(name, str) and name.isidentifier() and transforms):
        raise TypeError('rules.optimizer takes a name, then transforms: rules.optimizer("Mine", step).')
    members = {"__module__": sys._getframe(1).f_globals.get("__name__"), "__doc__": None}
    keywords = {"transforms": transforms, **declarations}
    return types.new_class(name, (Optimizer,), keywords, lambda body: body.update(members))
