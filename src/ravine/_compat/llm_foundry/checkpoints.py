"""llm-foundry's Lions, of which the plain one saves what lion-pytorch does.

The outlier Lions' trackers are two queues of norms, which we keep as one ring.
"""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ravine._optimizer.reference import FEATURES, LION_OPTIONS, Reference
from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict

_HISTORY, _DELAY = 1000, 500
_OLDER, _NEWER = "delayed_moving_average", "intermediate_data_queue"


def _field(tracker: Any, name: str) -> Any:
    value = tracker.get(name) if isinstance(tracker, Mapping) else getattr(tracker, name, None)
    if value is None:
        raise ValueError(
            f"An outlier tracker of type {type(tracker).__name__} has no {name!r}. Pass llm-foundry's "
            "OutlierDetector, or a dict of its attributes."
        )
    return value


def _norms(tracker: Any) -> list[float]:
    """Oldest first."""
    older, newer = list(_field(tracker, _OLDER)), list(_field(tracker, _NEWER))
    if len(older) > _DELAY or len(newer) > _DELAY or (older and len(newer) < _DELAY):
        raise ValueError(f"An outlier tracker has another delay_interval than {_DELAY}, the only one here.")
    return older + newer


def _ring(values: Sequence[float], steps: int, length: int) -> Tensor:
    """Step k, counted from 0, has entry k modulo the length. `values` are those of the latest steps."""
    ring = torch.zeros(length, dtype=torch.float64)
    ring[torch.arange(steps - len(values), steps) % length] = torch.tensor(values, dtype=ring.dtype)
    return ring


def _tracker(ring: Tensor, steps: int, group: Group) -> Any:
    try:
        detection = importlib.import_module("llmfoundry.optim.outlier_detection")
    except ImportError as error:
        raise ValueError(
            "its outlier trackers are objects of its own. Export where llm-foundry is installed."
        ) from error
    norms = ring.cpu()[torch.arange(max(steps - _HISTORY, 0), steps) % len(ring)].tolist()
    tracker = detection.OutlierDetector(group["outlier_threshold"])
    getattr(tracker, _OLDER).extend(norms[:-_DELAY])
    getattr(tracker, _NEWER).extend(norms[-_DELAY:])
    return tracker


class _OutlierLion(Reference):
    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        """The threshold is saved only inside the trackers."""
        return {"outlier_threshold": _field(states[0][self.marks], "threshold")} if states else {}


class FoundryClipLion(_OutlierLion):
    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        norms = _norms(saved["grad_tracker"])  # Once the ring is full, the true count is of no account.
        return saved | {"step": len(norms), "grad_norms": _ring(norms, len(norms), _HISTORY)}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        tracker = _tracker(state["grad_norms"], state["step"], group)
        return state | {"grad_tracker": tracker, "clipped_batches": state["clipped_batches"].float().cpu()}


class FoundryAdaLRLion(_OutlierLion):
    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        steps, length = int(saved["step"]), max(_HISTORY, group["timeout"] + 1)
        times = {int(time) for time in saved["outlier_timestamp"]}
        recent = [float(k in times) for k in range(max(steps - 1 - group["timeout"], 0), steps)]
        return saved | {
            "moment_norms": _ring(_norms(saved["moment_tracker"]), steps, length),
            "outliers": _ring(recent, steps, length),
            "lr_scale": torch.tensor(max(group["min_scale"], group["lr_penalty"] ** sum(recent))),
        }

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        steps, outliers = state["step"], state["outliers"].tolist()
        recent = range(max(steps - 1 - group["timeout"], 0), steps)
        return state | {
            "moment_tracker": _tracker(state["moment_norms"], steps, group),
            "outlier_timestamp": [k for k in recent if outliers[k % len(outliers)]],
        }


_LION_PYTORCH = Reference(
    "lion-pytorch's or llm-foundry's Lion",
    rules="Lion",
    options=LION_OPTIONS,
    state="exp_avg errors",  # the 8-bit Lion's `errors` are fractions of a weight's last place
    step=None,
    is_scheduled=None,
    is_shardable=True,
)
REFERENCES = [
    _LION_PYTORCH,
    replace(_LION_PYTORCH, options=f"{LION_OPTIONS} fused", is_scheduled=True, is_exported=False),
    FoundryAdaLRLion(
        "llm-foundry's AdaLRLion",
        rules="AdaLRLion",
        options=LION_OPTIONS,
        unsaved="outlier_threshold timeout lr_penalty min_scale",
        state="exp_avg outlier_timestamp",
        marks="moment_tracker",
        is_scheduled=True,
        is_shardable=True,
    ),
    FoundryClipLion(
        "llm-foundry's ClipLion",
        rules="ClipLion",
        options=LION_OPTIONS,
        unsaved="outlier_threshold",
        state="exp_avg clipped_batches",
        marks="grad_tracker",
        step=None,
        is_scheduled=True,
        is_shardable=True,
    ),
    Reference("llm-foundry's NoOp", rules="NoOp", options="lr", step=None),
]
FEATURES["exp_avg::quantized"] = "compress_state_dict; save it again without"
