"""The optimizer class: PyTorch's contract, for any rule."""

import contextlib
import math
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, overload

import torch
from torch import Tensor, nn

from ravine._distributed import sharding
from ravine._optimizer import adoption, checkpoint, hooks
from ravine._optimizer.added import marks_of
from ravine._optimizer.aliases import Aliases
from ravine._optimizer.backward import BackwardHooks, take_over
from ravine._optimizer.constructors import add_constructor, arguments_of, with_arguments
from ravine._optimizer.declarations import SHARED
from ravine._optimizer.language.chain import Chain, Function
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.options import brief_errors, one_of, parse_flag, suggest, whole
from ravine._optimizer.peers.exporting import export
from ravine._optimizer.reference import PEERS, Reference
from ravine._optimizer.registry import register
from ravine._optimizer.routing import Routing, with_later_group
from ravine._optimizer.rule import Alias, Rule
from ravine._optimizer.settings import Group, check_shared, params_of, parsed, parsers_of, with_given_tensors
from ravine._optimizer.steps import Stepper
from ravine._runtime import running
from ravine._runtime.checks import is_only_faked
from ravine._runtime.counts import Count
from ravine._runtime.layout import Layout
from ravine._runtime.saved_form import StateDict, packed, unpacked
from ravine._runtime.store import Store
from ravine._torch import disable_dynamo, hooked_when_observed, is_traced

_KINDS = "adam lion lamb adafactor prodigy dadapt_adam dadapt_lion muon adagrad rmsprop sgd other"


class Optimizer(torch.optim.Optimizer):
    """The base class of ravine's optimizers. Subclass it, rather than call `rules.optimizer`, to add methods.

    The arguments are keywords of the class statement.

    Args:
        transforms: The functions that make the update, in order.
        names: What `create` and configs may call it: a name, or a dict from names to their own defaults.
        signature: The arguments after `params`, separated by spaces; after a `*`, keywords. All other
            options follow as keywords. It may list `foreach`, `fused` and the like, which have no effect.
        fixed: Options that are in every group but not in the signature, with their values.
        presets: Options that only the constructor takes, for `prepare` to act on.
        aliases: Group keys that the reference reads in the place of an option. When one gets a new value,
            `alias(value, group)` returns the options that this stands for.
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

    _rule: ClassVar[Rule]
    _left_out: LeftOutWatch | None = None
    _routing: Routing | None = None
    profile_hook_step = staticmethod(hooked_when_observed)  # type: ignore[assignment]

    def __init_subclass__(
        cls,
        transforms: Sequence[Function] | None = None,
        *,
        names: str | Mapping[str, Mapping[str, Any]] | None = None,
        signature: str = "lr",
        fixed: Mapping[str, Any] | None = None,
        presets: Mapping[str, Any] | None = None,
        aliases: Mapping[str, Alias] | None = None,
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
        options = {name: each for name, each in chain.options.items() if name not in SHARED}
        options |= {**(presets or {}), **SHARED}
        if not transforms:  # No option has anything to act on.
            fixed = {name: option.default for name, option in options.items()} | defaults
        arguments = arguments_of(options, signature, defaults, fixed or {})
        positional, kind = tuple(signature.partition("*")[0].split()), one_of(*_KINDS.split())("kind", kind)
        declared: dict[str, Any] = {"kind": kind, "fixed": fixed or {}, "presets": tuple(presets or ())}
        declared.update(aliases=aliases or {}, reference=reference, prepare=prepare, after_init=after_init)
        declared.update(check=check, complete=complete, before_step=before_step, observe=observe, route=route)
        cls._rule = Rule(cls.__name__, arguments, positional, parsers_of(chain.declared), chain, **declared)
        add_constructor(cls, cls._rule, Optimizer._initialise)
        cls.__doc__ = with_arguments(cls.__doc__ or cls.__name__, cls._rule)
        if not cls.__module__.startswith("ravine."):  # Those have tests, and importing ravine must be quick.
            _try_out(cls)
        for name, name_defaults in ({names: {}} if isinstance(names, str) else names or {}).items():
            register(name, cls, name_defaults)
        if reference:
            PEERS.insert(0, replace(reference, rules=cls.__name__))

    def _initialise(self, stated: dict[str, Any]) -> None:
        rule = self._rule
        for name in stated.keys() - {"params", *rule.arguments}:
            hint = suggest(name, rule.arguments)
            raise TypeError(f"{rule.name} got an unexpected keyword argument {name!r}. {hint}")
        self._stepper = Stepper(rule)
        with contextlib.ExitStack() as callers:
            for hook in hooks.on_construction:
                callers.enter_context(hook(self, stated))
            arguments, model = {**rule.defaults, **rule.fixed, **stated}, stated["params"]
            if rule.route and isinstance(model, nn.Module):
                arguments["params"] = rule.route(model, arguments)
            self._stated = set(stated)  # A checkpoint is not to override these without a word.
            if rule.prepare:
                before = arguments | {name: rule.parsed(name, arguments[name]) for name in rule.arguments}
                rule.prepare(arguments := dict(before))
                self._stated |= {k for k, x in arguments.items() if isinstance(x, str) and x != before.get(k)}
            params = adoption.copy_if_param_groups(arguments.pop("params"))
            self._stepper.aliases = Aliases(rule, arguments, stated)
            self._stepper.set_capturable(arguments)
            given = {name: value for name, value in arguments.items() if name not in rule.presets}
            super().__init__(
                params, with_given_tensors(parsed(given, rule.parsers), given) | marks_of(rule.name)
            )
        self._routing = Routing(model) if rule.route and isinstance(model, nn.Module) else None
        if rule.after_init:
            rule.after_init(self)

    def __getstate__(self) -> dict[str, Any]:
        states = defaultdict(dict, {param: checkpoint.saved(state) for param, state in self.state.items()})
        steps, capturable = int(self._stepper.clock.steps), bool(self._stepper.capturable)
        return super().__getstate__() | {"state": states, "steps": steps, "capturable": capturable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: state[key] for key in state.keys() - {"capturable", "steps"}})
        self.defaults.pop("differentiable", None)  # torch has just added it
        if not hasattr(self, "_stepper"):  # in a copy
            self._stepper, self._stated = Stepper(self._rule, state.get("steps", 0)), set()
            self._stepper.aliases = Aliases(self._rule, self._rule.defaults | self.defaults)
            self._stepper.set_capturable(state)
            for param in filter(self.state.get, params_of(self)):
                self.state[param] = unpacked(self.state[param], self._layout(param), self._stepper.clock)
        self._stepper.reset()
        self._stepper.aliases.start(self.param_groups)
        self._all_groups = self.param_groups  # also while a wrapper shows the optimizer only some of them

    @brief_errors()
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, Mapping):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        parts, count = [adoption.as_written(param_group)], len(self.param_groups)
        if self._routing:
            parts = with_later_group(self._rule, self._routing.model, parts[0], self)
        try:
            for part in parts:
                self._add_group(part)
        except ValueError:
            del self.param_groups[count:]
            raise
        if len(parts) == 1:
            adoption.adopt(self, param_group, parts[0], self._rule.running.keys())
        for group in self.param_groups[count:]:
            self._stepper.aliases.note(group)
        take_over(self, self._stepper.backward)
        self._all_groups = self.param_groups
        self._stated.update(*parts)
        self._stepper.set_capturable(parts[0])

    def _add_group(self, written: Group) -> None:
        rule, marks = self._rule, marks_of(self._rule.name)
        rule.warn_of_misspelt_keys(written)
        first = self.param_groups[0] if self.param_groups else self.defaults
        shared = {name: first[name] for name in rule.shared}
        group = {**self.defaults, **shared, **written, **marks}
        group.setdefault("decay_base_lr", group["lr"])
        group |= self._stepper.aliases.translated(group, written) | written | marks
        starts = {name: group.get(value.start, value.start) for name, value in rule.running.items()}
        if rule.shares_running and self.param_groups:
            starts = {name: first[name] for name in starts}
        group = with_given_tensors(parsed(starts | group, rule.parsers), group)
        if rule.check:
            rule.check(group)
        check_shared([shared, group], shared, "Pass it to the constructor, not to a group.")
        super().add_param_group(group)
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError(
                "A parameter is listed twice, and would be updated twice. For tied weights, pass "
                "model.parameters(), which lists each once."
            )
        if rule.complete:
            rule.complete(group, written)
            group.update(with_given_tensors(parsed(group, rule.parsers), group))

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    @disable_dynamo
    def _step_all(self) -> None:
        if is_traced():
            return self._pretend_to_step()
        if not self.state and any(is_so() for is_so in hooks.only_creates_state):
            return self.init_state()
        if self._left_out:
            self._left_out.on_step(self)
        self._stepper.step(self)

    def _pretend_to_step(self) -> None:
        """Under FakeTensorMode, which estimates memory, a step creates state and counts."""
        stepping = [param for param in params_of(self) if param.grad is not None]
        if not is_only_faked(stepping):
            raise RuntimeError(
                "The step runs kernels that FakeTensorMode and make_fx do not see. Call it outside that "
                "mode, or create the parameters inside FakeTensorMode."
            )
        self._create_state(stepping)
        for param in stepping:  # Such tools count storages, so codes and scales are left apart.
            self.state[param] = packed(self.state[param]) | {"step": Count(self.state[param]["step"] + 1)}

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        """Updates one parameter now, for gradient hooks such as OneTrainer's. Free its gradient afterwards.

        The step ends with `step()`, or else when the same parameter comes again.

        Args:
            p: The parameter.
            group: Its group. Accepted for compatibility; the optimizer looks it up.
            i: Its index in the group. Accepted likewise.
        """
        self._step_some([p])

    @disable_dynamo
    def _step_some(self, params: Sequence[Tensor]) -> None:
        if is_traced():
            raise RuntimeError(
                "Parameters cannot step one at a time under FakeTensorMode or make_fx. Use step()."
            )
        self._stepper.step_some(self, params)

    def step_in_backward(self, accumulation_steps: int = 1, *, enabled: bool = True) -> None:
        """From now on, updates each parameter during the backward pass and then frees its gradient.

        The training loop stays as it is.

        Args:
            accumulation_steps: The number of backward passes in one step. The last of them updates.
            enabled: False goes back to updating in `step()`.
        """
        count = whole(1)("accumulation_steps", accumulation_steps)
        backward = BackwardHooks(self, count) if parse_flag("enabled", enabled) else None
        if self._stepper.backward:
            self._stepper.backward.remove()
        self._stepper.backward = backward
        if backward:
            backward.attach(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        take_over(self, backward := self._stepper.backward)
        if backward:
            backward.on_zero_grad(self, is_before_step := bool(self._stepper.early.params))
            if is_before_step:
                self._stepper.end_step(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this. No: it is to unscale, and to skip the step where others can see that."""
        if self._stepper.backward:
            raise RuntimeError(
                "A loss scaler unscales gradients after the backward pass, and step_in_backward() has used "
                "them by then. Train in bf16 without a scaler, or use the plain step."
            )
        return False

    def active_backends(self) -> tuple[str, ...]:
        """Returns the back ends that recent steps ran on. There are none before the first step."""
        buckets = self._stepper.planner.plan.buckets if self._stepper.planner.plan else ()
        return tuple(sorted({name for bucket in buckets for name in bucket.backends}))

    def unfused_parameters(self) -> dict[Tensor, str]:
        """Returns the parameters that no fused kernel can step, each with the reason. They use the slower
        eager back end."""
        reasons = {param: self._layout(param).why_unfused for param in params_of(self) if param.requires_grad}
        return {param: reason for param, reason in reasons.items() if reason}

    def effective_lr(self) -> list[float]:
        """Returns each group's next step size: its lr, or `d * lr` where the optimizer estimates `d`."""
        factors = ["lr", *(name for name, value in self._rule.running.items() if value.multiplies_lr)]
        return [math.prod(float(group[name]) for name in factors) for group in self.param_groups]

    def init_state(self) -> None:
        """Creates every trainable parameter's state now, rather than at its first gradient."""
        self._create_state([param for param in params_of(self) if param.requires_grad])

    def _create_state(self, params: Iterable[Tensor]) -> None:
        layouts = {param: self._layout(param) for param in params if "step" not in self.state.get(param, ())}
        for param, layout in layouts.items():
            Store(self.state, self._stepper.clock).repair(param, layout, sharding.local(param))

    def _group_of(self, param: Tensor) -> Group:
        return self.param_groups[self._stepper.place(self.param_groups, param)[0]]

    def _layout(self, param: Tensor) -> Layout:
        return self._rule.layout(param, self._group_of(param))

    def _decoded_state(self, param: Tensor) -> StateDict:
        return self._rule.decoded(self.state.get(param, {}), param, self._group_of(param))

    def state_dict(self) -> dict[str, Any]:
        self._stepper.before_saving(self)
        with self.register_state_dict_post_hook(checkpoint.to_saved_form, prepend=True):
            return super().state_dict()

    def export_state_dict(self, *, decay_scaling: str | None = None, to: str | None = None) -> dict[str, Any]:
        """Returns a copy of the state in the layout of the reference implementation, for that package to
        load.

        Args:
            decay_scaling: "schedule" writes the layout of Composer and llm-foundry.
            to: "torch" or "bitsandbytes" writes that package's layout; the latter's has 8-bit codes if the
                state is quantized.

        Raises:
            ValueError: The other package lacks an option that is in use.
        """
        return export(self._rule, self, decay_scaling, to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load(self, state_dict, super().load_state_dict)


RuleOptimizer = Optimizer  # for the modules that also name torch's class


def _named_like_torchs(*bases: type) -> type:
    """LightningCLI looks `AdamW` up among all subclasses of Optimizer, and refuses it if there are two.
    It does not look below a local class, so under one the name stays torch's once ravine is imported."""
    return type("NamedLikeTorchs", bases, {"__qualname__": "ravine.<locals>.NamedLikeTorchs"})


def _try_out(rule: Callable[..., Optimizer]) -> None:
    """Shows a mistake where the rule is defined, rather than at its first step."""
    params = [torch.empty(shape, device="meta") for shape in ((2, 2), (2,))]
    with warnings.catch_warnings(action="ignore"):
        trial = rule(params)
    for param in params:
        trial._layout(param)
    running.program_of(trial._rule.chain.advance, trial._rule.traits(trial.param_groups[0]))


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
