"""Finds the optimizers in a file or a distributed checkpoint, and writes a copy with them converted.

Tensors are mapped from files, so memory holds about one at a time.
"""

import itertools
import math
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ravine._compat.pytorch.sharded_files import ShardedFiles
from ravine._convert.shapes import StandIns
from ravine._convert.states import converted
from ravine._torch import tree_map_only

_SMALLEST_MAPPED = 1 << 14
_PARTS = ("state.", "param_groups.")


class _Scratch:
    def __init__(self, folder: Path) -> None:
        self._paths = (str(folder / str(number)) for number in itertools.count())

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (size := math.prod(shape)) < _SMALLEST_MAPPED:
            return torch.empty(tuple(shape), dtype=dtype)
        return torch.from_file(next(self._paths), shared=True, size=size, dtype=dtype).view(tuple(shape))


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"Cannot read {path} without running code from it, or torch.save did not write it. Save "
            "optimizer.state_dict() in a file of its own."
        ) from error


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, dict) and any(f"{key}.".startswith("param_groups.") for key in node)


def _leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if is_optimizer := _is_optimizer(node):
        yield name, node
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            if not (is_optimizer and f"{key}.".startswith(_PARTS)):
                yield from _leaves(child, f"{name}.{key}")
    else:
        yield name, node


def _take_out(node: dict[str, Any]) -> dict[str, Any]:
    """As an ordinary state dict. The flattened form has a group for each parameter."""
    if "param_groups" in node:
        groups, states = node.pop("param_groups"), node.pop("state", {})
        if not (
            isinstance(groups, list) and groups and all(isinstance(x, dict) and "params" in x for x in groups)
        ):
            raise ValueError("The optimizer's param_groups is damaged. Use another checkpoint.")
        keys = {str(key): key for group in groups for key in group["params"]}
        return {"state": {keys.get(str(key), key): x for key, x in states.items()}, "param_groups": groups}
    parts: dict[str, dict[str, Any]] = {"state": defaultdict(dict), "param_groups": defaultdict(dict)}
    for key in [key for key in node if key.startswith(_PARTS)]:
        part, *name, entry = key.split(".")
        parts[part][".".join(name)][entry] = node.pop(key)
    return parts | {"param_groups": [x | {"params": [name]} for name, x in parts["param_groups"].items()]}


def _flattened(saved: Mapping[str, Any]) -> dict[str, Any]:
    result = {f"state.{name}.{key}": x for name, state in saved["state"].items() for key, x in state.items()}
    for group in saved["param_groups"]:
        result |= {f"param_groups.{group['params'][0]}.{k}": x for k, x in group.items() if k != "params"}
    return result


def convert(
    source: Path, target: Path, to: str, weights: Sequence[Path], report: Callable[[int, int], None]
) -> None:
    """`report` gets the number of parameters that are done, and that of all."""
    if target.exists() or source.resolve() in target.resolve().parents:
        raise ValueError(
            f"{target} exists, or lies inside {source}. Nothing is overwritten: name a new path."
        )
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}-") as folder:
        scratch, draft = _Scratch(Path(folder)), Path(folder, "result")
        files = ShardedFiles(source) if source.is_dir() else None
        tree = files.read(scratch.empty) if files else _load(source)
        leaves = sorted(_leaves([tree, *map(_load, weights)]), key=lambda leaf: -len(leaf[0]))
        if not (nodes := [node for _, node in leaves if _is_optimizer(node)]):
            raise ValueError(f"{source} holds no optimizer. Name the file or folder with its state.")
        tensors = ((name.split("."), x) for name, x in leaves if isinstance(x, Tensor))
        by_ending = {".".join(name[start:]): x for name, x in tensors for start in range(len(name))}
        are_flat, saved = ["param_groups" not in node for node in nodes], list(map(_take_out, nodes))
        done, total = itertools.count(1), sum(bool(x) for each in saved for x in each["state"].values())

        def keep(state: dict[str, Any]) -> Any:
            report(next(done), total)
            return tree_map_only(Tensor, lambda x: scratch.empty(x.shape, x.dtype).copy_(x), state)

        for node, is_flat, old in zip(nodes, are_flat, saved, strict=True):
            is_by_name = any(isinstance(key, str) for key in old["state"])
            new = converted(old, to, StandIns(by_ending), bool(files) or is_by_name, keep)
            node.update(_flattened(new) if is_flat else new)
        files.write(tree, draft) if files else torch.save(tree, draft)
        draft.rename(target)
