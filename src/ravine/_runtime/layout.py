"""How one parameter and its state lie in memory, and what the kernels make of that."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ravine._compiler import roles
from ravine._compiler.expr import Space, Stored, is_4_bit, tensor_dtype
from ravine._compiler.kernel import Grid
from ravine._compiler.program import Program, program_for
from ravine._compiler.trace import StepFunction, Traits, Variant
from ravine._distributed import sharding
from ravine._runtime.matrices import matrices_of
from ravine._runtime.plain import as_real, holds_its_values, is_plain

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Rows this short would leave a vector mostly empty, so kernels unroll them, or the whole matrix.
_MOST_UNROLLED_COLUMNS, _MOST_UNROLLED_ELEMENTS = 8, 16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(array: Stored) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, tensor_dtype(array.dtype))
    return dtype


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def _transposition(tensor: Tensor) -> tuple[int, int] | None:
    """`Grid.channels` and `Grid.taps`, if the tensor is dense and no more permuted than `channels_last`."""
    if tensor.is_contiguous():
        return 1, 1
    tensor = tensor.squeeze()
    dims, order = list(range(tensor.ndim)), list(memory_order(tensor))
    if not tensor.permute(order).is_contiguous() or tensor.numel() > 1 << 30:  # for 32-bit division
        return None
    start = next(dim for dim in dims if order[dim] != dim)
    if order != dims[:start] + dims[(end := order[start]) :] + dims[start:end]:
        return None
    return math.prod(tensor.shape[start:end]), math.prod(tensor.shape[end:])


@functools.cache
def _keeping(name: str, role: roles.Role) -> StepFunction:
    """A rule that only has this state."""
    return lambda x, options: (x.state(name, role), x.weight)[1]


class Layout:
    def __init__(
        self, rule: StepFunction, traits: Traits, param: Tensor, grad_dtype: torch.dtype | None = None
    ) -> None:
        if param.layout is not torch.strided or param.is_nested:
            raise TypeError("A parameter is sparse or nested. Make it dense; its gradient may stay sparse.")
        self.is_complex = param.is_complex()
        pair = (2,) * self.is_complex
        self.shape = (*param.shape, *pair)
        dtypes = param.dtype, grad_dtype or param.dtype
        if any(dtype.to_real() not in _FLOATS or dtype.is_complex != self.is_complex for dtype in dtypes):
            raise TypeError(
                f"A parameter of shape {tuple(param.shape)} is {dtypes[0]}, and its gradient {dtypes[1]}. "
                "Use fp32, bf16, fp16 or fp64 for both, or complex numbers for both."
            )
        self._dtypes = dtype_name(dtypes[0].to_real()), dtype_name(dtypes[1].to_real())
        self.precision = roles.precision(self._dtypes[0])
        variant = Variant(rule, traits, *self._dtypes, ndim=min(max(param.ndim, 1), 3), block=0)
        self.program: Program = program_for(variant)
        options, size = dict(traits), math.prod(self.shape)
        self._variant, self.backend = variant, options["backend"]
        is_flattened = self.program.is_flattened and param.ndim > 2
        self._axes = sharding.MATRIX_AXES if is_flattened else sharding.STACK_AXES
        self.sharding = sharding.Sharding(param, self._axes) if sharding.is_sharded(param) else None
        self.possible_block = roles.block_size(self.shape, self.program.is_factored and not is_flattened)
        self.block = 0
        self.is_coded_by_rows = bool(self.possible_block) and size >= roles.SMALLEST_CODED_BY_ROWS
        # Blocks may run through the whole tensor where nothing needs its rows apart.
        self.is_flat = param.ndim > 1 and not (
            self.possible_block or self.sharding or self.program.is_factored or options.get("sparse")
        )
        self.possible_block = roles.BLOCKS[0] if self.is_flat else self.possible_block
        is_large = self.is_coded_by_rows if self.sharding else size >= roles.SMALLEST_CODED_TENSOR
        if options["state_format"] in ("8bit", "4bit") and is_large:
            self.program = program_for(variant._replace(block=self.possible_block))
            self.block = self.possible_block if self.program.quantized else 0

        if self.is_complex and (self.sharding or self.program.is_factored or self.program.has_transforms):
            raise TypeError(
                f"A parameter of shape {tuple(param.shape)} is complex, and so cannot be sharded or treated "
                "as a matrix. Keep it as a real one, and apply torch.view_as_complex to that in the model."
            )
        part = sharding.local(param)
        self.local_shape, self.device = (*part.shape, *pair), part.device
        self.is_offloaded = bool(options.get("offload")) and self.device.type not in ("cpu", "meta")
        # Such a weight is copied to plain memory for each step, and back.
        self.is_staged = not holds_its_values(part)
        part = torch.empty(self.local_shape, device="meta") if self.is_staged else as_real(part)
        self._check_cuts()
        self._check_positions()
        # Where the order of the elements is of no account, a channels-last weight is read as it lies.
        self.order: tuple[int, ...] | None = None
        is_free = not (
            self.program.depends_on_order or self.program.is_factored or self.block or self.sharding
        )
        if is_free and not part.is_contiguous() and part.permute(memory_order(part)).is_contiguous():
            self.order = memory_order(part)
        # Otherwise kernels go through it in the order of its indices, in which its state lies.
        self._weight_order = memory_order(part)
        self._transposition = (1, 1) if self.order else _transposition(part)
        self.why_unfused = self._why_unfused(part)
        self.is_fusable = not self.why_unfused
        if self.is_fusable and self.backend != "eager" and (unrolled := self._unrolled()):
            self.program = program_for(variant._replace(unrolled=unrolled))
        # States that torch code keeps have shapes of their own, and are whole on every rank.
        self.matrix_states = dict(self._matrix_states(traits, param.dtype))
        self.states: dict[str, Any] = self.program.states | {
            name: each.states[name] for name, each in self.matrix_states.items()
        }

    def _matrix_states(self, traits: Traits, dtype: torch.dtype) -> Iterator[tuple[str, "Layout"]]:
        formats = (
            # Torch code divides these states by each other, where 4 bits could throw a weight far off.
            ("state_format", dict(traits)["state_format"].replace("4bit", "8bit")),
            ("weight_rounding", "nearest"),
            ("max_grad_norm", None),
            ("backend", self.backend),
        )
        for transform in self.program.transforms:
            matrices = matrices_of(self.shape, transform.matrices)
            if not transform.state:
                continue
            if len(set(matrices.sizes)) > 1:
                raise ValueError(
                    f"This rule keeps state for each matrix, so matrices={transform.matrices!r} must give "
                    "equal blocks."
                )
            count = matrices.whole[0] * len(matrices.sizes)
            for name, (shape, role) in transform.state(*matrices.shapes[0]).items():
                stand_in = torch.empty(shape if count == 1 else (count, *shape), dtype=dtype, device="meta")
                layout = Layout(_keeping(name, role), formats, stand_in)
                layout.device = self.device
                yield name, layout

    @functools.cached_property
    def unsharded(self) -> "Layout":
        if not self.sharding:
            return self
        stand_in = torch.empty(self.shape, dtype=getattr(torch, self._dtypes[0]), device="meta")
        layout = Layout(self._variant.rule, self._variant.traits, stand_in)
        layout.device = self.device
        return layout

    def device_of(self, array: Stored) -> torch.device:
        return torch.device("cpu") if self.is_offloaded and array.space is Space.ELEMENTS else self.device

    def is_pinned(self, array: Stored) -> bool:
        return self.device.type == "cuda" and self.device_of(array) != self.device

    def of(self, state: str) -> "Layout":
        return self.matrix_states.get(state, self)

    @property
    def parts(self) -> list["Layout"]:
        return [self, *self.matrix_states.values()]

    @property
    def facts(self) -> tuple[Any, ...]:
        """Two layouts that have the same facts can share a row of a kernel's table."""
        cuts = self.sharding and (self.sharding.cuts, self.sharding.split)
        memory = self.device, self.order, self._transposition, self.is_flat, self.is_fusable, self.is_staged
        return self.program, self.shape, memory, cuts

    def _check_cuts(self) -> None:
        """Refuses shards that quantized state cannot follow."""
        if not (self.sharding and self.block):
            return
        blocked = len(self._packed(self.shape, self.possible_block)) - 1
        for dim in self.sharding.cut_dims:
            parts = self.sharding.slices(dim)
            is_between = dim == blocked and math.prod(self.shape[dim:]) % (parts * self.possible_block) == 0
            if dim >= blocked and not (is_between and self.shape[dim] % parts == 0):
                raise ValueError(
                    f"Sharding shape {self.shape} {parts} ways on dimension {dim} would split a parameter's "
                    f'quantized state inside a block of {self.block}. Give its group state_format="bf16".'
                )

    def _check_positions(self) -> None:
        if not self.sharding or self.sharding.is_one_grid or self.program.is_factored:
            return
        kernels = (stage.kernel for stage in self.program.stages if stage.space is Space.ELEMENTS)
        if any(step.op == "position" for kernel in kernels for step in kernel.instructions):
            raise ValueError(
                f"A parameter of shape {self.shape} is sharded on dimensions {self.sharding.cut_dims} in a "
                "way that stochastic rounding and slice_p cannot follow. Shard it on dimension 0 and at "
                "most one other, or keep its weights and state in fp32."
            )

    def _packed(self, shape: Sequence[int], span: int) -> tuple[int, ...]:
        if self.is_flat:
            return (-(-math.prod(shape) // span),)
        if self.shape[-1] % self.possible_block == 0:
            return (*shape[:-1], shape[-1] // span)
        return shape[0], math.prod(shape[1:]) // span

    def dims(self, array: Stored) -> list[int]:
        """The parameter's dimensions that the array's correspond to."""
        every = list(range(len(self.shape)))
        if array.space is Space.ELEMENTS:
            return every[: len(self.array_shape(array, self.shape))]
        return [dim for axis, dims in self._axes.items() if axis & array.space for dim in every[dims]]

    def cuts_of(self, array: Stored) -> list[sharding.Cut]:
        return self.sharding.cuts_for(self.dims(array)) if self.sharding else []

    def array_shape(self, array: Stored, shape: Sequence[int]) -> tuple[int, ...]:
        """For the parameter's global shape, or its local one."""
        if array.space is Space.HISTORY:
            return (self.program.history_length,)
        if array.space is not Space.ELEMENTS:
            return tuple(shape[dim] for dim in self.dims(array))
        span = 2 if is_4_bit(array.dtype) else array.span
        return self._packed(shape, span) if span > 1 else tuple(shape)

    def distributed(self, part: Tensor, array: Stored) -> Tensor:
        """This rank's part of an array as the state holds it: sharded or complex like the weight."""
        if self.sharding and self.dims(array):
            return self.sharding.wrap(part, self.array_shape(array, self.shape), self.dims(array))
        is_pairs = self.is_complex and array.space is Space.ELEMENTS and array.dtype in ("float32", "float64")
        return torch.view_as_complex(part) if is_pairs and holds_its_values(part) else part

    def state_bytes(self) -> int:
        arrays = ((part, array) for part in self.parts for array in part.program.arrays)
        return sum(math.prod(part.array_shape(a, part.shape)) * torch_dtype(a).itemsize for part, a in arrays)

    def global_size(self, axis: Space) -> int:
        return math.prod(self.shape[self._axes[axis]])

    def _matrices(self) -> list[int]:
        """This rank's matrices, rows and columns."""
        return [math.prod(self.local_shape[dims]) for dims in self._axes.values()]

    def _unrolled(self) -> tuple[int, ...]:
        """See `Variant.unrolled`. Each shape gets kernels of its own, which a small matrix is not worth."""
        program, (_, rows, columns) = self.program, self._matrices()
        if not program.is_factored or program.has_transforms or self.device.type not in ("cpu", "cuda"):
            return ()
        if self.sharding and set(self.sharding.split.axes) - {Space.BATCH_AXIS}:
            return ()
        if not rows * columns or (
            len(self.shape) < 4 and math.prod(self.shape) < roles.SMALLEST_CODED_TENSOR
        ):
            return ()
        if rows * columns <= _MOST_UNROLLED_ELEMENTS and not self.block:
            return rows, columns
        return (columns,) if columns <= _MOST_UNROLLED_COLUMNS else ()

    def grid(self, space: Space) -> Grid:
        """That of the program's kernels over this space."""
        unrolled = self.program.unrolled
        matrices, rows, columns = [1] * len(unrolled) + self._matrices()[: 3 - len(unrolled)]
        if space is not Space.ELEMENTS:
            small = {
                Space.ROWS: (matrices, rows),
                Space.COLUMNS: (matrices, columns),
                Space.MATRICES: (1, matrices),
                Space.HISTORY: (1, self.program.history_length),
                Space.TENSOR: (1, 1),
            }
            return Grid(1, *small[space])
        grid, (channels, taps) = self.element_grid(), self._transposition or (1, 1)
        if unrolled:
            grid = Grid(matrices, rows, columns, grid.first // math.prod(unrolled), columns)
        return grid._replace(channels=channels, taps=taps)

    def element_grid(self) -> Grid:
        """With a position for each element."""
        first, cut, pieces = 0, 0, 1
        if self.sharding and self.sharding.cuts and math.prod(self.local_shape):
            starts = (runs[0].start for runs in self.sharding.runs)
            first = sum(start * math.prod(self.shape[dim + 1 :]) for dim, start in enumerate(starts))
            cut = self.sharding.cut_dims[-1]
            pieces = self.sharding.pieces(cut) if self.sharding.is_one_grid else 1
        if self.program.is_factored:  # A stack that is cut across its rows draws other noise than the whole.
            matrices, rows, columns = self._matrices()
            return Grid(matrices, rows, columns, first, self.global_size(Space.COLUMN_AXIS))
        runs, length = math.prod(self.local_shape[:cut]) * pieces, math.prod(self.local_shape[cut:]) // pieces
        return Grid(1, runs, length, first, math.prod(self.shape[cut:]) // pieces)

    def ordered(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape, viewed in the order in which kernels go through it."""
        return tensor.permute(self.order) if self.order else tensor

    def lies_like_the_weight(self, tensor: Tensor) -> bool:
        is_permuted = self.order or self._transposition != (1, 1)
        return (tensor.permute(self._weight_order) if is_permuted else tensor).is_contiguous()

    def _why_unfused(self, weight: Tensor) -> str:
        """Empty if a kernel can reach this rank's part through a bare pointer."""
        if "float64" in self._dtypes:
            return "It or its gradient is fp64."
        if not (self.is_staged or is_plain(weight)):
            return f"Its class {type(weight).__name__} changes what torch's functions do."
        return "" if self._transposition else f"It has the strides {weight.stride()}. Make it contiguous."
