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
OPTIONS = ("state_format", "weight_rounding", "max_grad_norm", "backend")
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
        fusion, bare_step = self._fusion, clones.bare_step(self._original)
        self._opt_called = True  # for a scheduler that was made before
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._left_out:
            self._left_out.on_step(self)

        def call(optimizer: Any, again: Callable[[], Any] = _refuse_another_call) -> Any:
            losses = [loss.detach() if isinstance(loss, torch.Tensor) else loss]
            if not (closure or args):
                return bare_step(optimizer, **kwargs)
            replayed = (lambda: losses.pop() if losses else again()) if closure else None
            return bare_step(optimizer, replayed, *args, **kwargs)

        try:
            take = fusion.prepare(self, call)
        except UnfusableError as error:
            if not fusion.has_warned:
                fusion.has_warned = True
                text = f"This step runs unfused, as will any other like it: {fusion.cls.__name__} {error}."
                warnings.warn(text, RuntimeWarning, stacklevel=2)
        else:
            take()
            return loss
        fusion.hand_back(self)
        if limit := fusion.options["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(params_of(self), limit)
        result = call(self, closure or _refuse_another_call)
        return loss if result is None else result

    def state_dict(self) -> dict[str, Any]:
        """As the original class saves it, so quantized state is decoded."""
        saved, fusion = self._original.state_dict(self), self._fusion
        keys, states = [key for group in saved["param_groups"] for key in group["params"]], saved["state"]
        for key, param in zip(keys, params_of(self), strict=True):
            if key in states:
                states[key] = fusion.as_theirs(states[key], param)
        if fusion.rounds(self):
            steps = {_STEPS: int(fusion.store.clock.steps)}
            saved["param_groups"] = [group | steps for group in saved["param_groups"]]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._original.load_state_dict(self, state_dict)
        if steps := max([int(group.pop(_STEPS, 0)) for group in self.param_groups], default=0):
            self._fusion.store.clock.steps = steps

    def effective_lr(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for group in self.param_groups]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fusion = self._fusion
        fusion.hand_back(self)
        state = self.__getstate__() | clones.attributes(self)
        return _restored, (self._original, state, fusion.options, fusion.roles)


def _refuse_another_call() -> None:
    raise UnfusableError("calls its closure again")


def _on_plain_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: FusedSteps, *args: Any, **kwargs: Any) -> Any:
        mode = {"train": True, "eval": False}.get(method.__name__)  # Trainers call train() before every step.
        if mode is None or any(group.get("train_mode") is not mode for group in self.param_groups):
            self._fusion.hand_back(self)
        return method(self, *args, **kwargs)

    return wrapper


@functools.cache
def _class_for(cls: type[Optimizer]) -> type[Optimizer]:
    """It has the original's name, since trainers file state under that and choose what to call by it."""
    added = (name for name in dir(cls) if not name.startswith("_") and not hasattr(Optimizer, name))
    members = {name: inspect.getattr_static(cls, name) for name in added}
    methods = {name: _on_plain_state(value) for name, value in members.items() if inspect.isfunction(value)}
    methods |= {name: method for name, method in vars(FusedSteps).items() if inspect.isfunction(method)}
    names = {"__qualname__": f"fuse.<locals>.{cls.__name__}", "__doc__": cls.__doc__}
    # Python only lets an object change to a class whose first base gives the same memory layout.
    return type(cls.__name__, (cls, FusedSteps), methods | names | {"_original": cls})


def _install(optimizer: Any, cls: Any, options: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
    optimizer.__class__, optimizer._fusion = _class_for(cls), Fusion(cls, options, roles)
    _torch.rewrap_step(optimizer)


def _restored(
    cls: type[Optimizer], state: dict[str, Any], options: Mapping[str, Any], roles: Mapping[str, Role]
) -> Optimizer:
    optimizer = object.__new__(cls)
    optimizer.__setstate__(state)
    _install(optimizer, cls, options, roles)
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
    refusal = f"fuse takes another package's optimizer, not {type(optimizer).__name__}."
    if isinstance(optimizer, RuleOptimizer):
        raise TypeError(f"{refusal} It is fused already: pass the options to its constructor.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{refusal} Build it first.")
    given = zip(OPTIONS, (state_format, weight_rounding, max_grad_norm, backend), strict=True)
    options = {name: SHARED[name].parse(name, value) for name, value in given}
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
        text = f"No state of {cls.__name__} is plainly an average, so all of it stays in fp32."
        warnings.warn(text, stacklevel=2)
    _install(optimizer, cls, options, roles)
    return optimizer
