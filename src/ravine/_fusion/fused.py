"""`ravine.fuse`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch.optim import Optimizer

from ravine import _torch
from ravine._compiler.roles import Role
from ravine._fusion import clones
from ravine._fusion.kernels import Fusion
from ravine._fusion.standins import UnfusableError
from ravine._fusion.trial import tried_roles
from ravine._optimizer.declarations import SHARED
from ravine._optimizer.left_out import LeftOutWatch
from ravine._optimizer.optimizer import RuleOptimizer
from ravine._optimizer.settings import params_of

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
# A group's key in a checkpoint, for the count that the rounding noise follows.
_STEPS = "ravine_steps"


if TYPE_CHECKING:
    _Base = Optimizer
else:
    _Base = object  # It comes after Optimizer, where the original's calls of super() cannot reach it.


class FusedSteps(_Base):
    """The methods that replace those of the optimizer's own class."""

    _original: ClassVar[type[Optimizer]]
    _left_out: LeftOutWatch | None = None
    _fusion: Fusion

    @_torch.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        fusion, own_step = self._fusion, clones.own_step(self._original)
        self._opt_called = True  # for a scheduler that was made before
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._left_out:
            self._left_out.on_step(self)

        def call(optimizer: Any, again: Callable[[], Any] | None = None) -> Any:
            losses = [loss.detach() if isinstance(loss, torch.Tensor) else loss]
            first = (
                [lambda: losses.pop() if losses else (again or _refuse_another_call)()]
                if closure or args
                else []
            )
            return own_step(optimizer, *(first if closure else [None] * len(first)), *args, **kwargs)

        try:
            take = fusion.prepare(self, call)
        except UnfusableError as error:
            if not fusion.has_warned:
                fusion.has_warned = True
                warnings.warn(
                    f"This step runs unfused, as will any other like it: {self._original.__name__} {error}.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        else:
            take()
            return loss
        fusion.hand_back(self)
        if limit := fusion.options["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(params_of(self), limit)
        result = call(self, closure)
        return loss if result is None else result

    def state_dict(self) -> dict[str, Any]:
        """As the original class saves it, so quantized state is decoded."""
        saved, fusion = self._original.state_dict(self), self._fusion
        for key, param in zip(
            (key for group in saved["param_groups"] for key in group["params"]), params_of(self), strict=True
        ):
            if key in saved["state"]:
                saved["state"][key] = {
                    name: fusion.as_theirs(name, value, param) for name, value in saved["state"][key].items()
                }
        if fusion.rounds(self):
            saved["param_groups"] = [
                group | {_STEPS: int(fusion.store.clock.steps)} for group in saved["param_groups"]
            ]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._original.load_state_dict(self, state_dict)
        self._fusion.store.clock.steps = (
            max([int(group.pop(_STEPS, 0)) for group in self.param_groups], default=0)
            or self._fusion.store.clock.steps
        )

    def effective_lr(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for group in self.param_groups]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fusion = self._fusion
        fusion.hand_back(self)
        return _restored, (
            self._original,
            self.__getstate__() | clones.attributes(self),
            fusion.options,
            fusion.roles,
        )


def _refuse_another_call() -> None:
    raise UnfusableError("calls its closure again")


def _on_plain_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: FusedSteps, *args: Any, **kwargs: Any) -> Any:
        is_in_mode = method.__name__ in ("train", "eval") and all(
            group.get("train_mode") is (method.__name__ == "train") for group in self.param_groups
        )
        if not is_in_mode:  # Trainers call train() before every step.
            self._fusion.hand_back(self)
        return method(self, *args, **kwargs)

    return wrapper


@functools.cache
def _class_for(cls: type[Optimizer]) -> type[Optimizer]:
    """It has the original's name, since trainers file state under that and choose what to call by it."""
    own = (name for name in dir(cls) if not name.startswith("_") and not hasattr(Optimizer, name))
    methods = {
        name: _on_plain_state(method)
        for name in own
        if inspect.isfunction(method := inspect.getattr_static(cls, name))
    }
    methods |= {name: method for name, method in vars(FusedSteps).items() if inspect.isfunction(method)}
    names = {"__qualname__": f"fuse.<locals>.{cls.__name__}", "__doc__": cls.__doc__}
    # Python only lets an object change to a class whose first base gives the same memory layout.
    return type(cls.__name__, (cls, FusedSteps), methods | names | {"_original": cls})


def _install(optimizer: Any, options: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
    cls: Any = optimizer._original if isinstance(optimizer, FusedSteps) else type(optimizer)
    optimizer.__class__, optimizer._fusion = _class_for(cls), Fusion(cls, options, roles)
    _torch.rewrap_step(optimizer)


def _restored(
    cls: type[Optimizer], state: dict[str, Any], options: Mapping[str, Any], roles: Mapping[str, Role]
) -> Optimizer:
    optimizer = object.__new__(cls)
    optimizer.__setstate__(state)
    _install(optimizer, options, roles)
    return optimizer


def fuse(
    optimizer: _Optimizer,
    *,
    state_format: str = "auto",
    weight_rounding: str = "stochastic",
    max_grad_norm: float | None = None,
    backend: str = "auto",
) -> _Optimizer:
    """Makes another package's optimizer run on ravine's kernels. It is changed in place and returned.

    It is first checked against its own code on small tensors. If it cannot be fused, a ValueError names the
    operation and its line, and the optimizer stays as it was.

    Args:
        optimizer: Any `torch.optim.Optimizer`, new or in the middle of a run.
        state_format: How its exponential averages are stored: fp32, bf16, 8bit, 4bit, or like the weights.
            Any other state stays in fp32.
        weight_rounding: How a 16-bit weight takes its update: stochastic or nearest.
        max_grad_norm: Clips the gradients' global norm inside the step.
        backend: What runs the step: llvm, triton or eager.

    Example:
        >>> model = torch.nn.Linear(64, 96)
        >>> optimizer = ravine.fuse(torch.optim.Rprop(model.parameters()))
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
        >>> isinstance(optimizer, torch.optim.Rprop)
        True
    """
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, RuleOptimizer):
        remedy = (
            "It is fused already: pass the options to its constructor."
            if isinstance(optimizer, RuleOptimizer)
            else "Build it first."
        )
        raise TypeError(f"fuse takes another package's optimizer, not {type(optimizer).__name__}. {remedy}")
    given = {
        "state_format": state_format,
        "weight_rounding": weight_rounding,
        "max_grad_norm": max_grad_norm,
        "backend": backend,
    }
    options = {name: SHARED[name].parse(name, value) for name, value in given.items()}
    if options["weight_rounding"] == "compensated":
        raise ValueError(
            'The original\'s checkpoint has no place for weight_rounding="compensated". Use "stochastic".'
        )
    if isinstance(optimizer, FusedSteps):
        optimizer._fusion.hand_back(optimizer)
    cls = optimizer._original if isinstance(optimizer, FusedSteps) else type(optimizer)
    try:
        roles = tried_roles(optimizer, cls)
    except UnfusableError as error:
        raise ValueError(f"Cannot fuse {cls.__name__}: it {error}. Use it as it is.") from None
    if not roles and options["state_format"] in ("bf16", "8bit", "4bit"):
        warnings.warn(
            f"No state of {cls.__name__} is plainly an average, so all of it stays in fp32.", stacklevel=2
        )
    _install(optimizer, options, roles)
    return optimizer
