"""Converts one optimizer's state dict, a parameter at a time."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ravine._compat.pytorch.fixed_keys import fixed_group, fixed_state, with_residuals
from ravine._config.choices import choose
from ravine._config.names import NATIVE
from ravine._config.recipes import FUSED
from ravine._optimizer import checkpoint
from ravine._optimizer.added import RULE_KEY
from ravine._optimizer.peers.exporting import export_peers, exported_groups, exported_state
from ravine._optimizer.peers.recognition import flattened, recognise
from ravine._optimizer.registry import NAMED, fold
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict, others
from ravine._runtime.store import in_current_formats

_PACKAGES = {
    "torch": ("torch", "auto"),
    "bitsandbytes": ("bitsandbytes", "8bit"),
    "bitsandbytes8bit": ("bitsandbytes", "8bit"),
    "bitsandbytes32bit": ("bitsandbytes", "fp32"),
}
_PASS_WEIGHTS = "Pass the model's weights with --weights."


def _class_that_continues(saved: Mapping[str, Any]) -> Any:
    groups, states = saved["param_groups"], [flattened(state) for state in saved["state"].values() if state]
    classes = {cls._rule.name: cls for cls, _ in NAMED.values()}
    if (name := groups[0].get(RULE_KEY)) in classes:
        return classes[name]
    for name in ("AdamW", *classes):
        with contextlib.suppress(ValueError):
            recognise(name, groups, states, ())
            return classes[name]
    return classes["AdamW"]  # whose refusal says what this is


def _guessed_shapes(tensors: Mapping[str, Tensor], is_4_bit: bool) -> set[tuple[int, ...]]:
    shapes = {tuple(tensor.shape) for tensor in tensors.values()}
    for key, tensor in tensors.items():
        if is_4_bit and key.endswith("_codes"):
            shapes.add((*tensor.shape[:-1], 2 * tensor.shape[-1]))
        if (columns := tensors.get(key.replace("_row", "_col"), tensor)) is not tensor:
            shapes.add((*tensor.shape, columns.shape[-1]))
    return shapes or {(1, 1)}


def _stand_in(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(tuple(shape))


class Conversion:
    def __init__(self, saved: Mapping[str, Any], to: str, weights: Mapping[str, Tensor]) -> None:
        """Refuses what cannot be converted. `weights` has the model's tensors by each ending of a name."""
        self._package, state_format = _PACKAGES.get(fold(to), ("", ""))
        if self._package:
            self._cls, self._options = _class_that_continues(saved), {"state_format": state_format}
        else:
            choice = choose(to, NATIVE, {})
            self._cls, self._options = choice.recipe.rule, choice.options
        if self._cls is FUSED.rule:
            raise ValueError("A fused optimizer loads its own class's checkpoints as they are. Name another.")
        self._saved, self._weights, self._shapes = saved, weights, dict[Any, tuple[int, ...]]()
        groups = [
            {
                "params": [
                    self._param(group, *pair)
                    for pair in zip(keys, group.get("param_names", keys), strict=True)
                ]
            }
            for group in saved["param_groups"]
            for keys in [group["params"]]
        ]
        self._optimizer = self._cls(groups, **self._options)
        self._checkpoint = checkpoint.read(self._optimizer, with_residuals(self._optimizer, saved))
        for live, group in zip(self._optimizer.param_groups, self._checkpoint.groups, strict=True):
            live.update(group | {"params": live["params"]})
        self._optimizer._stepper.aliases.start(self._optimizer.param_groups)

    def _refusal(self, group: Group, key: Any, param: Tensor) -> ValueError | None:
        saved = {"state": {key: self._saved["state"][key]}, "param_groups": [group | {"params": [key]}]}
        try:
            with warnings.catch_warnings(action="ignore"):
                checkpoint.read(
                    optimizer := self._cls([param], **self._options), with_residuals(optimizer, saved)
                )
        except ValueError as error:
            return error
        return None

    def _param(self, group: Group, key: Any, name: Any) -> Tensor:
        """No checkpoint records its parameters' shapes, so this is the one that its state fits."""
        state, weight = flattened(self._saved["state"].get(key, {})), self._weights.get(str(name))
        tensors = {key: x for key, x in state.items() if isinstance(x, Tensor) and key != "step"}
        floats = [
            x.dtype for key, x in tensors.items() if x.dtype.itemsize > 1 and not key.endswith("_scales")
        ]
        dtype = max(floats, key=lambda x: x.itemsize, default=torch.float32)
        if "weight_residual" in tensors or not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.bfloat16 if "weight_residual" in tensors else torch.float32
        if weight is not None and (not tensors or "z" in tensors):
            dtype = weight.dtype
        if not state or (
            weight is not None and not self._refusal(group, key, _stand_in(weight.shape, dtype))
        ):
            return _stand_in((1, 1) if weight is None else weight.shape, dtype)
        if (
            kind := (id(group), *((key, x.shape, x.dtype) for key, x in tensors.items()))
        ) not in self._shapes:
            self._shapes[kind] = self._only_shape(group, key, tensors, dtype)
        return _stand_in(self._shapes[kind], dtype)

    def _only_shape(self, group: Group, key: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
        is_4_bit = group.get("state_format") == "4bit" and any(name.endswith("_codes") for name in tensors)
        known = {tuple(weight.shape) for weight in self._weights.values()} if tensors else set()
        for shapes in (known, _guessed_shapes(tensors, is_4_bit) - known):
            refusals = {shape: self._refusal(group, key, _stand_in(shape, dtype)) for shape in sorted(shapes)}
            if len(fitting := [shape for shape, error in refusals.items() if not error]) > 1:
                remedy = (
                    "Convert it in Python, where the model is known." if shapes is known else _PASS_WEIGHTS
                )
                raise ValueError(f"The state of parameter {key!r} fits the shapes {fitting[:4]}. {remedy}")
            if fitting:
                if is_4_bit and shapes is not known:
                    warnings.warn(
                        f"4-bit state is taken to be that of matrices. With convolutions: {_PASS_WEIGHTS}",
                        stacklevel=1,
                    )
                return fitting[0]
        error = self._refusal(group, key, _stand_in(max(known | shapes, key=math.prod), dtype))
        raise ValueError(f"{error} {_PASS_WEIGHTS}" if "shape" in str(error) and not known else error)

    def result(self, is_distributed: bool, keep: Callable[[StateDict], StateDict]) -> dict[str, Any]:
        """`keep` gets each parameter's new state, to move it out of memory."""
        optimizer, rule, states = self._optimizer, self._optimizer._rule, {}
        peer = export_peers(rule, self._package)[0] if self._package else None
        try:
            groups = exported_groups(rule, optimizer, peer, None) if peer else []
        except ValueError as reason:
            raise ValueError(f"{peer and peer.name} could not continue from this state: {reason}") from None
        for saved, group in zip(self._saved["param_groups"], optimizer.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                if state := self._checkpoint.state_of(param):
                    layout = rule.layout(param, group)
                    optimizer.state[param] = step = {"step": int(state.get("step", 0))}
                    if peer:
                        state = exported_state(rule, peer, state | step, param, group)
                    else:
                        state = in_current_formats(state, param, layout) | others(state, layout) | step
                        state = fixed_state(state, param, group, layout) if is_distributed else state
                    states[key] = keep(state)
        if not peer:
            optimizer._stepper.clock.steps = self._checkpoint.steps
            groups = optimizer.state_dict()["param_groups"]
            for index, live in enumerate(optimizer.param_groups if is_distributed else ()):
                groups[index] = fixed_group(groups[index], live, optimizer)
        pairs = zip(groups, self._saved["param_groups"], strict=True)
        return {"state": states, "param_groups": [group | {"params": old["params"]} for group, old in pairs]}
