"""Quantized state under its usual name: a tensor that reads and writes the codes, and stores nothing."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ravine import _torch
from ravine._engine.conversion import Quantized
from ravine._torch import tree_leaves, tree_map_only

aten = torch.ops.aten
_View = Callable[[Any], Any]


def _viewed(tensor: Tensor, views: tuple[_View, ...]) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


class Dequantized(Tensor):
    """Each operation decodes the state, and one that writes to it or to a view of it encodes it again."""

    source: Quantized
    views: tuple[_View, ...]
    codes: Tensor | None  # unless it is a view of some of them
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, source: Quantized, views: tuple[_View, ...] = ()) -> "Dequantized":
        like, device = _viewed(source.empty("meta"), views), source.parts[0].device
        with torch.inference_mode(False):
            self: Dequantized = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        self.source, self.views, self.codes = source, views, None if views else source.parts[0]
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"Quantized state cannot take {func}. Assign a new tensor to its key instead.")
        if func.is_view:
            return args[0]._view(func, args[1:], kwargs)
        if func is aten._to_copy.default and args[0]._only_moves(kwargs):  # Offloaded state stays small.
            return cls(args[0].source.to(kwargs["device"]))
        sources = {
            id(each.source): each.source for each in tree_leaves((args, kwargs)) if isinstance(each, cls)
        }
        values = {key: source.read() for key, source in sources.items()}
        plain_args, plain_kwargs = tree_map_only(
            cls, lambda each: _viewed(values[id(each.source)], each.views), (args, kwargs)
        )
        result = func(*plain_args, **plain_kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | {
            **kwargs
        }
        written = [given[a.name] for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        for key in dict.fromkeys(id(each.source) for each in tree_leaves(written) if isinstance(each, cls)):
            sources[key].write(values[key])
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return Dequantized(self.source, self.views)
        views = (*self.views, lambda tensor: func(tensor, *args, **kwargs))
        if isinstance(several := _viewed(self.source.empty("meta"), views), Tensor):
            return Dequantized(self.source, views)
        return [Dequantized(self.source, (*views, itemgetter(index))) for index in range(len(several))]

    def _only_moves(self, kwargs: Mapping[str, Any]) -> bool:
        is_elsewhere = kwargs.get("device") not in (None, self.device)
        return is_elsewhere and kwargs.get("dtype") in (None, self.dtype) and not self.views

    def element_size(self) -> int:
        """Code that adds up the state's memory finds it in the codes and scales."""
        return 0

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return 0

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # It is a copy.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()
