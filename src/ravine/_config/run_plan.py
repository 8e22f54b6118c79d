"""What a config says about the run around the optimizer. The trainer acts on it; ravine only advises."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ravine._config.sections import View


@dataclass(frozen=True)
class RunPlan:
    """None stands wherever the config does not say."""

    schedule: str | None = None
    warmup_steps: float | None = None
    warmup_fraction: float | None = None
    has_warmup: bool | None = None
    # 0 means no clipping. Where the key is absent this is the tool's default.
    max_grad_norm: float | None = None
    steps: int | None = None
    epochs: float | None = None
    # Samples (tokens, if OpenNMT-py batches by them) in one step, accumulation included.
    batch_size: int | None = None
    # The highest lr of the run over the stated one.
    peak_lr_scale: float = 1.0


def _number(value: Any, default: float | None = None) -> float | None:
    """An odd value here must not keep the optimizer from being built, so it counts as absent."""
    if isinstance(value, list) and value:
        value = value[0]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return default
    return number if math.isfinite(number) else default


def _first(view: View, *keys: str) -> Any:
    for key in keys:
        try:
            value = view.get(key)
        except ValueError:
            continue
        if value is not None:
            return value
    return None


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number and number >= 1 else None


def _batch_size(size: Any, accumulation: Any) -> int | None:
    count = _count(size)
    return count and count * (_count(accumulation) or 1)


def _warmup(amount: Any, fraction: Any = None) -> dict[str, Any]:
    """Trainer and kohya both read an amount below 1 as a share of the run."""
    steps, share = _number(amount) or None, _number(fraction) or None
    if steps and steps < 1:
        steps, share = None, steps
    return {"warmup_steps": steps, "warmup_fraction": share, "has_warmup": bool(steps or share)}


def _ai_toolkit(view: View) -> RunPlan:
    schedule = _word(_first(view, "lr_scheduler") or "constant")
    options = view.anchor.keys.get("lr_scheduler_params")
    options = options if isinstance(options, dict) else {}
    default_warmup = 1000 if schedule == "constant_with_warmup" else None
    return RunPlan(
        schedule=schedule,
        **_warmup(options.get("num_warmup_steps", options.get("warmup_steps", default_warmup))),
        max_grad_norm=_number(_first(view, "max_grad_norm"), 1.0),
        steps=_count(_first(view, "steps")),
        batch_size=_batch_size(
            _first(view, "batch_size"), _first(view, "gradient_accumulation", "gradient_accumulation_steps")
        ),
    )


def _kohya(view: View) -> RunPlan:
    percent = _number(_first(view, "lr_warmup"))
    return RunPlan(
        schedule=_word(_first(view, "lr_scheduler") or "constant"),
        **_warmup(
            _first(view, "lr_warmup_steps"), percent / 100 if percent else _first(view, "warmup_ratio")
        ),
        max_grad_norm=_number(_first(view, "max_grad_norm"), 1.0),
        steps=_count(_first(view, "max_train_steps")),
        epochs=_number(_first(view, "max_train_epochs", "epoch")) or None,
        batch_size=_batch_size(
            _first(view, "train_batch_size", "batch_size"), _first(view, "gradient_accumulation_steps")
        ),
    )


def _transformers(view: View) -> RunPlan:
    return RunPlan(
        schedule=_word(_first(view, "lr_scheduler_type", "lr_scheduler") or "linear"),
        **_warmup(_first(view, "warmup_steps"), _first(view, "warmup_ratio")),
        max_grad_norm=_number(_first(view, "max_grad_norm"), 1.0),
        steps=_count(_first(view, "max_steps")),
        epochs=_number(_first(view, "num_train_epochs", "num_epochs")),
        batch_size=_batch_size(
            _first(view, "per_device_train_batch_size", "micro_batch_size"),
            _first(view, "gradient_accumulation_steps"),
        ),
    )


def _in_unit(duration: Any, unit: str) -> float | None:
    """Composer writes a duration as a number and a unit: 100ba, 3ep, 0.06dur."""
    match = re.fullmatch(rf"([\d_.]++(?:e[+-]?\d++)?){unit}", str(duration).strip())
    return _number(match[1]) if match else None


def _composer_entries(value: Any) -> dict[str, dict[str, Any]]:
    """Named parts, from `{name: x, ...}`, `{x: {...}}` or a list of either."""
    entries: dict[str, dict[str, Any]] = {}
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and "name" in item:
            entries[str(item["name"])] = item
        elif isinstance(item, dict):
            entries |= {name: each if isinstance(each, dict) else {} for name, each in item.items()}
    return entries


def _llm_foundry(view: View) -> RunPlan:
    keys = view.anchor.keys
    schedules = _composer_entries(keys.get("scheduler", keys.get("schedulers")))
    warmup = next((each["t_warmup"] for each in schedules.values() if "t_warmup" in each), None)
    clipping = _composer_entries(keys.get("algorithms")).get("gradient_clipping", {})
    threshold = _number(clipping.get("clipping_threshold", keys.get("grad_clip_norm")))
    duration = keys.get("max_duration")
    return RunPlan(
        schedule=list(schedules)[-1] if schedules else None,
        warmup_steps=_in_unit(warmup, "ba") or None,
        warmup_fraction=_in_unit(warmup, "dur") or None,
        has_warmup=bool(_in_unit(warmup, "[a-z]+")) or "warmup" in schedules if schedules else None,
        # Only a whole config can be said not to clip.
        max_grad_norm=max(threshold, 0.0) if threshold is not None else 0.0 if duration else None,
        steps=_count(_in_unit(duration, "ba")),
        epochs=_in_unit(duration, "ep"),
        batch_size=_count(keys.get("global_train_batch_size", keys.get("train_batch_size"))),
    )


def _opennmt(view: View) -> RunPlan:
    schedule = _word(_first(view, "decay_method") or "none")
    warmup = _count(_first(view, "warmup_steps")) or 4000
    width = _count(_first(view, "hidden_size", "rnn_size")) or 500
    peaks = {"noam": (width * warmup) ** -0.5, "noamwd": (width * warmup) ** -0.5, "rsqrt": warmup**-0.5}
    return RunPlan(
        schedule=schedule,
        **_warmup(warmup if schedule.startswith("noam") else None),
        max_grad_norm=_number(_first(view, "max_grad_norm"), 5.0),
        steps=_count(_first(view, "train_steps")),
        batch_size=_batch_size(_first(view, "batch_size"), _first(view, "accum_count")),
        peak_lr_scale=peaks.get(schedule, 1.0),
    )


RUN_PLAN_READERS: Mapping[str, Callable[[View], RunPlan]] = {
    "ai-toolkit": _ai_toolkit,
    "kohya": _kohya,
    "transformers": _transformers,
    "llm-foundry": _llm_foundry,
    "opennmt": _opennmt,
}
