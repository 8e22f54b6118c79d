"""The files of a distributed checkpoint. torch's reader would unpickle them, and load them whole."""

import dataclasses
import enum
import io
import pickle
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from ravine._torch import nested_dicts

_METADATA, _DATA = ".metadata", "__0_0.distcp"
_PLAIN = {("torch", "Size"), ("torch.serialization", "_get_layout")}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePath
        if (module, name) in _PLAIN or isinstance(vars(torch).get(name), torch.dtype):
            return super().find_class(module if (module, name) in _PLAIN else "torch", name)
        if module in ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem"):
            found = super().find_class(module, name.rpartition(".")[2])
            if dataclasses.is_dataclass(found) or isinstance(found, enum.EnumType):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _optimizer_keys(paths: dict[str, tuple[Any, ...]]) -> set[str]:
    def roots(path: tuple[Any, ...], parts: tuple[str, ...]) -> set[tuple[Any, ...]]:
        return {path[:index] for index, part in enumerate(path) if f"{part}.".startswith(parts)}

    found = {root for path in paths.values() for root in roots(path, ("param_groups.",))}
    return {key for key, path in paths.items() if found & roots(path, ("param_groups.", "state."))}


class ShardedFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._metadata = _RecordsOnly(io.BytesIO((folder / _METADATA).read_bytes())).load()
            self._keys = _optimizer_keys(self._metadata.planner_data)
        except (FileNotFoundError, pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise ValueError(
                f"{folder} is no distributed checkpoint ({error}). Name one with {_METADATA}, or a file."
            ) from None

    def _bytes(self, place: Any) -> bytes:
        with (self._folder / PurePath(place.relative_path).name).open("rb") as file:
            file.seek(place.offset)
            return file.read(place.length)

    def read(self, empty: Callable[[Sequence[int], torch.dtype], Tensor]) -> Any:
        """The optimizers' entries. Other tensors have only a shape, and other values are None."""
        entries: dict[str, Any] = dict.fromkeys(self._metadata.state_dict_metadata)
        for key, record in self._metadata.state_dict_metadata.items():
            if hasattr(record, "size"):
                like = torch.empty(record.size, dtype=record.properties.dtype, device="meta")
                entries[key] = empty(like.shape, like.dtype) if key in self._keys else like
        for index, place in self._metadata.storage_data.items():
            if index.fqn in self._keys:
                try:
                    value = torch.load(io.BytesIO(self._bytes(place)), "cpu", weights_only=True)
                except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
                    raise ValueError(
                        f"{index.fqn} is damaged, or is no plain value. Use another checkpoint."
                    ) from error
                if index.offset is None:
                    entries[index.fqn] = value
                else:
                    spans = zip(index.offset, value.shape, strict=True)
                    entries[index.fqn][tuple(slice(start, start + size) for start, size in spans)] = value
        return nested_dicts().unflatten_state_dict(entries, self._metadata.planner_data)

    def write(self, tree: Any, folder: Path) -> None:
        """With the optimizers' entries from the tree, and all others as they are."""
        from torch.distributed.checkpoint import metadata as records

        old, (entries, paths) = self._metadata, nested_dicts().flatten_state_dict(tree)
        keys, like = _optimizer_keys(paths), next(iter(old.storage_data.values()))
        new = dataclasses.replace(old, planner_data=paths, storage_data={}, storage_meta=None)
        new.state_dict_metadata = {k: x for k, x in old.state_dict_metadata.items() if k not in self._keys}
        shutil.copytree(self._folder, folder, ignore=shutil.ignore_patterns("*.distcp", _METADATA))
        with (folder / _DATA).open("wb") as file:

            def append(index: Any, place: Any, data: bytes | memoryview) -> None:
                changes = {"relative_path": _DATA, "offset": file.tell(), "length": file.write(data)}
                new.storage_data[index] = dataclasses.replace(place, **changes)

            for index, place in old.storage_data.items():
                if index.fqn not in self._keys:
                    append(index, place, self._bytes(place))
            for key in filter(keys.__contains__, entries):
                torch.save(value := entries[key], data := io.BytesIO())
                start, new.state_dict_metadata[key] = None, records.BytesStorageMetadata()
                if isinstance(value, Tensor):
                    chunks = [
                        records.ChunkStorageMetadata(start := torch.Size([0] * value.ndim), value.shape)
                    ]
                    properties = records.TensorProperties(value.dtype)
                    new.state_dict_metadata[key] = records.TensorStorageMetadata(
                        properties, value.shape, chunks
                    )
                append(records.MetadataIndex(key, start), like, data.getbuffer())
        (folder / _METADATA).write_bytes(pickle.dumps(new))
