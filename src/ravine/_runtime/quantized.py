"""Quantized state: a tensor that holds codes and scales, and reads and writes like floats."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ravine import _torch
from ravine._compiler.floats import Float
from ravine._runtime import loans
from ravine._runtime.conversion import Encoded, convert
from ravine._runtime.counts import Clock
from ravine._runtime.layout import Layout
from ravine._torch import tree_leaves, tree_map_only

aten = torch.ops.aten
_View = Callable[[Any], Any]


class Codes(NamedTuple):
    """What a quantized tensor and its views share."""

    name: str
    encoded: Encoded
    layout: Layout
    clock: Clock
    relatives: tuple[Encoded, ...] = ()  # the states whose codes are relative to this one

    def empty(self, device: torch.device | str) -> Tensor:
        dtype = getattr(torch, self.layout.precision)
        return torch.empty(self.layout.local_shape, dtype=dtype, device=device)

    def read(self, encoded: Encoded | None = None) -> Tensor:
        floats = self.empty(self.encoded.parts[0].device)
        convert(encoded or self.encoded, Encoded(Float(self.layout.precision), (floats,)), self.layout)
        return floats

    def write(self, value: Tensor) -> None:
        """The relatives keep their values."""
        loans.settle()
        values = value, *map(self.read, self.relatives)
        for floats, target in zip(values, (self.encoded, *self.relatives), strict=True):
            source = Encoded(Float(self.layout.precision), (floats,))
            convert(source, target, self.layout, self.clock.for_an_edit)


def _viewed(tensor: Tensor, views: tuple[_View, ...]) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


class QuantizedTensor(Tensor):
    """Each operation decodes the state, and one that writes to it or to a view of it encodes it again."""

    source: Codes
    views: tuple[_View, ...]
    # Every step reads these two, so they are plain attributes: the codes and scales unless this is a view,
    # and those of the second moment if the codes are relative to it.
    parts: tuple[Any, ...]
    relative_to: tuple[Tensor, ...] | None
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, source: Codes, views: tuple[_View, ...] = ()) -> "QuantizedTensor":
        like, (_, parts, squares) = _viewed(source.empty("meta"), views), source.encoded
        geometry, device = (like.shape, like.stride(), like.storage_offset()), parts[0].device
        with torch.inference_mode(False):
            self: QuantizedTensor = _torch.wrapper_tensor(cls, *geometry, dtype=like.dtype, device=device)
        self.source, self.views = source, views
        self.parts, self.relative_to = (None, None) if views else parts, squares and squares.parts
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, arguments = kwargs or {}, _torch.schema_of(func).arguments
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"Quantized state cannot take {func}. Assign a new tensor to its key instead.")
        if func.is_view:
            return args[0]._view(func, args[1:], kwargs)
        if func is aten._to_copy.default and args[0]._only_moves(kwargs):  # Offloaded state stays small.
            source = args[0].source
            return cls(source._replace(encoded=source.encoded.to(kwargs["device"]), relatives=()))
        sources = {id(x.source): x.source for x in tree_leaves((args, kwargs)) if isinstance(x, cls)}
        values = {key: source.read() for key, source in sources.items()}
        plain_args, plain_kwargs = tree_map_only(
            cls, lambda x: _viewed(values[id(x.source)], x.views), (args, kwargs)
        )
        result = func(*plain_args, **plain_kwargs)
        given = dict(zip((argument.name for argument in arguments), args, strict=False), **kwargs)
        written = [given[a.name] for a in arguments if a.alias_info and a.alias_info.is_write]
        for key in dict.fromkeys(id(x.source) for x in tree_leaves(written) if isinstance(x, cls)):
            sources[key].write(values[key])
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return QuantizedTensor(self.source, self.views)
        views = (*self.views, lambda tensor: func(tensor, *args, **kwargs))
        if isinstance(several := _viewed(self.source.empty("meta"), views), Tensor):
            return QuantizedTensor(self.source, views)
        return [QuantizedTensor(self.source, (*views, itemgetter(index))) for index in range(len(several))]

    def _only_moves(self, kwargs: Mapping[str, Any]) -> bool:
        is_elsewhere = kwargs.get("device") not in (None, self.device)
        return is_elsewhere and kwargs.get("dtype") in (None, self.dtype) and not self.views

    @property
    def codes(self) -> Tensor:
        return self.source.encoded.parts[0]

    @property
    def scales(self) -> Tensor:
        return self.source.encoded.parts[1]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's would change the device or the shape, and leave the codes as they were."""
        if isinstance(value, QuantizedTensor):
            _torch.set_data(self, value)
            vars(self).update(vars(value))
        elif value.shape == self.shape:
            self.copy_(value)
        else:
            raise RuntimeError(
                "Quantized state cannot change its shape. Assign a new tensor to its key instead."
            )

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.codes.nbytes + self.scales.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """A fraction, so that code which adds up the state's memory gets the true size."""
        return self.nbytes / max(self.numel(), 1)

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
