"""The benchmark's rows."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ravine import _rules as rules
from ravine._config.factory import create
from ravine._config.footprint import bytes_moved, on_a_matrix
from ravine._optimizer.registry import NAMED, load_installed


class Case(NamedTuple):
    build: Callable[..., torch.optim.Optimizer]
    # The least that the rule must read and write for each weight. A sum that the update waits for
    # costs a second pass over what that update needs.
    bytes_moved: float
    peers: tuple[str, ...] = ()
    dtype: torch.dtype = torch.float32
    shapes: str | None = None  # None: the model's
    in_backward: bool = False  # so the whole iteration is timed, the baseline's too


def _stepping_in_backward(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = rules.AdamW(params)
    optimizer.step_in_backward()
    return optimizer


_ADAMW = ("torch foreach AdamW", "torch.compile AdamW")
_LION, _LAMB = ("lion-pytorch", "optimi Lion"), ("timm Lamb", "torch-optimizer Lamb")
_BF16, _SPARSE = torch.bfloat16, 512 / 200_000
_8BIT, _4BIT = 2 * (1 + 2 / 32), 2 * (0.5 + 2 / 32)  # one state's codes and scales, read and written
_adamw_8bit = partial(rules.AdamW, state_format="8bit")
_sparse_adam_8bit = partial(rules.SparseAdam, state_format="8bit")

CASES = {
    "adamw": Case(rules.AdamW, 28, _ADAMW),
    "lion": Case(rules.Lion, 20, _LION),
    "lamb": Case(rules.Lamb, 40, _LAMB),
    "prodigy": Case(rules.Prodigy, 48, ("prodigyopt",)),
    "adafactor": Case(rules.Adafactor, 20, ("transformers Adafactor", "torch Adafactor")),
    "sgd": Case(partial(rules.SGD, momentum=0.9), 20, ("torch fused SGD",)),
    "adagrad": Case(rules.Adagrad, 20, ("torch fused Adagrad",)),
    "dadapt-adam": Case(rules.DAdaptAdam, 36, ("dadaptation Adam",)),
    "dadapt-lion": Case(rules.DAdaptLion, 28, ("dadaptation Lion",)),
    "clip-lion": Case(rules.ClipLion, 24),
    "adalr-lion": Case(rules.AdaLRLion, 28),
    "schedule-free": Case(rules.ScheduleFreeAdamW, 28, ("schedulefree",)),
    "ademamix": Case(rules.AdEMAMix, 36, ("bitsandbytes AdEMAMix",)),
    "adamw-caution": Case(partial(rules.AdamW, caution=True), 36),
    "muon": Case(rules.Muon, 24, ("torch Muon", "emerging-optimizers Muon"), shapes="hidden"),
    "adamw-bf16": Case(rules.AdamW, 14, ("torch fused AdamW",), _BF16),
    "adamw-compensated": Case(partial(rules.AdamW, weight_rounding="compensated"), 16, (), _BF16),
    "adamw-8bit": Case(_adamw_8bit, 6 + 2 * _8BIT, ("bitsandbytes AdamW8bit",), _BF16),
    "adamw-8bit-offload": Case(partial(_adamw_8bit, offload=True), 6 + 2 * _8BIT, (), _BF16),
    "lion-8bit": Case(partial(rules.Lion, state_format="8bit"), 6 + _8BIT, ("bitsandbytes Lion8bit",), _BF16),
    "adamw-4bit": Case(partial(rules.AdamW, state_format="4bit"), 6 + 2 * _4BIT, (), _BF16),
    "lion-4bit": Case(partial(rules.Lion, state_format="4bit"), 6 + _4BIT, (), _BF16),
    "adamw-lora": Case(rules.AdamW, 28, _ADAMW[:1], shapes="lora"),
    "lamb-lora": Case(rules.Lamb, 40, _LAMB, shapes="lora"),
    "adamw-10x-tensors": Case(rules.AdamW, 28, shapes="lora, 10x tensors"),
    "lamb-10x-tensors": Case(rules.Lamb, 40, shapes="lora, 10x tensors"),
    "adamw-10x-weights": Case(rules.AdamW, 28, shapes="lora, 10x weights"),
    "lamb-10x-weights": Case(rules.Lamb, 40, shapes="lora, 10x weights"),
    "adamw-in-a-loop": Case(rules.AdamW, 28, shapes="loop"),
    "lion-in-a-loop": Case(rules.Lion, 20, _LION, shapes="loop"),
    "adamw-demo": Case(rules.AdamW, 28, shapes="demo"),
    "adamw-host-10": Case(rules.AdamW, 28, shapes="host, 10 tensors"),
    "adamw-host": Case(rules.AdamW, 28, shapes="host"),
    "lamb-host": Case(rules.Lamb, 40, shapes="host"),
    "adamw-host-experts": Case(rules.AdamW, 28, shapes="host, experts"),
    "adamw-host-backward": Case(_stepping_in_backward, 28, shapes="host, whole iteration", in_backward=True),
    # Here T is torch's SparseAdam, and 512 of 200,000 rows move.
    "sparse-adam": Case(rules.SparseAdam, 28 * _SPARSE, shapes="sparse"),
    "sparse-adam-8bit": Case(_sparse_adam_8bit, (12 + 2 * _8BIT) * _SPARSE, shapes="sparse"),
    "sparse-adagrad": Case(rules.Adagrad, 20 * _SPARSE, ("torch.optim.Adagrad",), shapes="sparse"),
    "sparse-sgd": Case(rules.SGD, 12 * _SPARSE, ("torch.optim.SGD",), shapes="sparse"),
    "lion-eager": Case(partial(rules.Lion, backend="eager"), 20, _LION),
    "lamb-eager": Case(partial(rules.Lamb, backend="eager"), 40, _LAMB),
    "prodigy-eager": Case(partial(rules.Prodigy, backend="eager"), 48, ("prodigyopt",)),
}
# Rows on bf16 weights, by their shapes. The first word of a row is a rule, and the second its state format.
_BF16_ROWS = {
    None: ("prodigy-8bit",),
    "llama": ("adamw-8bit", "adamw-4bit", "lion-8bit", "prodigy-8bit"),
    "conv": ("adamw-8bit", "adafactor", "came-8bit"),
    "conv, channels_last": ("adamw-8bit", "adafactor", "came-8bit"),
    "ragged": ("adamw-8bit", "adamw-4bit", "adafactor"),
}
CASES |= {f"adamw-{shapes}": Case(rules.AdamW, 28, shapes=shapes) for shapes in ("llama", "conv", "ragged")}


def _measured(name: str, dtype: torch.dtype, **options: Any) -> Case:
    """A row that is held to the bytes that its kernels move."""
    moved = bytes_moved(on_a_matrix(name, dtype, **options)[1])
    return Case(partial(create, name, **options), moved, (), dtype)


@cache
def _on_bf16(row: str) -> Case:
    is_listed = row in CASES and CASES[row].dtype == _BF16
    return CASES[row]._replace(peers=()) if is_listed else _measured(row.replace("-", ""), _BF16)


def all_cases() -> dict[str, Case]:
    """Any other rule gets a row beside its reference."""
    load_installed()
    timed = {getattr(case.build, "func", case.build) for case in CASES.values()} | {rules.NoOp}
    others = {rule: name for name, (rule, _) in reversed(NAMED.items()) if rule not in timed}
    cases = dict(CASES)
    for shapes, rows in _BF16_ROWS.items():
        suffix = "-" + re.sub("[, _]+", "-", shapes) if shapes else ""
        cases |= {row + suffix: _on_bf16(row)._replace(shapes=shapes) for row in rows}
    for rule, name in reversed(others.items()):
        peers = (rule._rule.reference.path,) if rule._rule.reference and rule._rule.reference.path else ()
        shapes = "hidden" if rule._rule.route else None
        cases[name.replace("_", "-")] = _measured(name, torch.float32)._replace(peers=peers, shapes=shapes)
    return cases


def case_named(name: str) -> Case:
    """The path of another package's class stands for its fused form, beside itself."""
    if "." not in name:
        return all_cases()[name]
    return _measured("fused", torch.float32, optimizer=name)._replace(peers=(name,))
