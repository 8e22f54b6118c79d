"""What a rule sees: one parameter's step as expressions, with storage formats out of sight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ravine._compiler import roles
from ravine._compiler.codes import Powers
from ravine._compiler.expr import Expr, Space, Stored, host, load, position, where
from ravine._compiler.floats import Float, round_to_nearest
from ravine._compiler.functions import as_high_half, at_least, from_bits, high_half, sqrt, to_bits, total
from ravine._compiler.noise import noise
from ravine._compiler.roles import Format, Role, Use
from ravine._compiler.uses import State, Uses, second_moment

WEIGHT, GRAD = "weight", "grad"
# A square that overflows stops one weight in fp32 Adam, but would spoil all that share its scale or mean.
# There, a larger gradient counts as zero. This leaves room for a sum of such squares.
_OVERFLOWING_EXPONENT = 55


class Transform(NamedTuple):
    """Torch code that runs on batches of matrices, between two kernels."""

    function: Callable[..., Any]
    matrices: str | None
    # From a matrix's rows and columns, the shape and role of each state that the code keeps.
    state: Callable[[int, int], Mapping[str, tuple[tuple[int, int], Role]]] | None


@dataclass(frozen=True)
class Varying:
    """Stands for a number, or a tuple of `count` numbers, that is read on every step."""

    count: int = 0


# Every option of a group: its value if that shapes the kernel, or else a Varying.
Traits = tuple[tuple[str, Any], ...]


class Options:
    """A group's options: flags and names as they are, numbers as host values."""

    lr: Expr

    def __init__(self, traits: Traits, source: str = "option") -> None:
        self._traits, self._source = traits, source

    def __getattr__(self, name: str) -> Any:
        if name not in (traits := dict(self._traits)):
            raise AttributeError(f"The rule has no option {name!r}.")
        value = traits[name]
        if not isinstance(value, Varying):
            return value
        if value.count:
            return tuple(host(self._source, name, index) for index in range(value.count))
        return host(self._source, name, None)

    @property
    def weight_decay(self) -> Expr:
        """To be multiplied by lr, whatever the group's decay_scaling."""
        decay = host(self._source, "weight_decay", None)
        if self.decay_scaling == "lr":
            return decay
        return decay / where(self.decay_base_lr > 0, self.decay_base_lr, where(self.lr == 0, 1, self.lr))

    @property
    def next(self) -> "Options":
        """The group as the rule's `advance` leaves it after this step."""
        return Options(self._traits, "next")


# Stores one parameter's new state in the trace, and returns its new weight.
StepFunction = Callable[["Trace", Options], Expr]


class Variant(NamedTuple):
    """Everything that a rule's kernels depend on."""

    rule: StepFunction
    traits: Traits
    weight_dtype: str
    grad_dtype: str
    ndim: int  # 1 for vectors and scalars, and at most 3
    block: int
    unrolled: tuple[int, ...] = ()  # the columns, or the rows and columns, of matrices too small to loop over


def _with_loads_replaced(node: Expr, values: Mapping[Stored, Expr]) -> Expr:
    if node.op == "load":
        return values[node.value]
    return replace(node, args=tuple(_with_loads_replaced(arg, values) for arg in node.args))


def _without_overflow(grad: Expr, has_16_bits: bool) -> Expr:
    """Inf and NaN still show in their own weight."""
    if not has_16_bits:
        return where(abs(grad) < 2.0**_OVERFLOWING_EXPONENT, grad, grad * 0)
    half = high_half(to_bits(grad))
    is_kept = (half & 0x7FFF) + 0x80 < (128 + _OVERFLOWING_EXPONENT) << 7  # Inf and NaN wrap around.
    return from_bits(as_high_half(where(is_kept, half, 0)))


class Trace:
    """A rule reads these values and its state, stores new state, and returns the new weight.

    It may take sums anywhere; it is split into stages there.
    """

    def __init__(self, variant: Variant, draft: "Trace | None" = None) -> None:
        """How state is stored depends on what the rule does with it, which a draft has found out."""
        self._variant = variant
        self._uses = draft and Uses(draft.states, draft.values, draft.values.get(WEIGHT, draft.weight))
        self._options = options = Options(variant.traits)
        self._weight_format = roles.weight_format(variant.weight_dtype, options.weight_rounding)
        self.states: dict[str, State] = {}
        self.values: dict[str, Expr] = {}  # the new state and weight, unrounded
        self.reports: dict[str, Expr] = {}
        self.history_length = 0
        self.depends_on_order = self.is_flattened = self._keeps_matrix_state = False
        self.told_from_matrices: set[int] = set()  # the values of `ndim` for which the rule may differ

        self.count = host("step")  # this parameter's steps, this one included
        self.weight: Expr = self._weight_format.decode(WEIGHT)
        stored = Stored(GRAD, variant.grad_dtype)
        has_16_bits = bool(variant.block) and stored.dtype == "bfloat16" and options.max_grad_norm is None
        bits = as_high_half(load(stored, "short")) if has_16_bits else to_bits(load(stored))
        self.grad = from_bits(bits) if has_16_bits else load(stored)
        if options.max_grad_norm is not None:
            squares = Expr("sum", (self.grad * self.grad,), space=Space.TENSOR, value="of all tensors")
            self.grad = self.grad * (1 / at_least(sqrt(squares) / options.max_grad_norm, 1))
        if draft and draft.shares_squares and stored.dtype != "float16":
            self.grad = _without_overflow(self.grad, has_16_bits)
            if options.max_grad_norm is None:  # The last bits of a norm must not decide the noise.
                bits = to_bits(self.grad)
        self._noise = noise(bits, variant.block)

    @property
    def is_matrix(self) -> bool:
        """Whether the parameter has two dimensions or more."""
        self.told_from_matrices.add(1)
        return self._variant.ndim >= 2

    @property
    def ndim(self) -> int:
        self.told_from_matrices |= {1, 3}
        return self._variant.ndim

    def state(self, name: str, role: Role) -> Expr:
        """State with an entry for each weight. It starts at zero, or for Role.WEIGHTS as a copy."""
        stored_as = self._format(name, role)
        self.states[name] = State(role, stored_as, role not in roles.NEVER_NEGATIVE)
        if roles.is_relative(stored_as):
            return stored_as.decode(name) * roles.stored_root(*self._second_moment())
        return stored_as.decode(name)

    def _second_moment(self) -> tuple[Format, str]:
        name = (self._uses and second_moment(self._uses.states)) or ""
        return self._format(name, Role.SQUARES), name

    def _format(self, name: str, role: Role) -> Format:
        variant, use = self._variant, self._uses.of(name) if self._uses else Use.PLAIN
        return roles.state_format(role, self._options.state_format, variant.weight_dtype, variant.block, use)

    def statistic(self, name: str, space: Space, is_signed: bool = True) -> Expr:
        """State that is smaller than the weight, and so always at full precision. It starts at zero."""
        stored_as = Float(roles.precision(self._variant.weight_dtype), space=space)
        self.states[name] = State(None, stored_as, is_signed)
        return stored_as.decode(name)

    def store(self, name: str, value: Expr) -> Expr:
        """Returns the value unrounded: rounding touches only what is kept for the next step."""
        self.values[name] = value
        return value

    def stores(self) -> dict[str, dict[Stored, Expr]]:
        """For each of `values`, what its arrays are to hold."""
        return {name: self._encoded(name) for name in self.values}

    def _encoded(self, name: str) -> dict[Stored, Expr]:
        stored_as = self._weight_format if name == WEIGHT else self.states[name].format
        value, rounding_noise = self.values[name], self._noise
        if roles.is_relative(stored_as):
            code, squares = self._second_moment()
            root = roles.stored_root(code, squares)
            if squares in self.values and self.states[name].role is Role.AVERAGE:
                root = roles.root_of(self.values[squares])  # Rounding that then leaves the next update alone.
            elif squares in self.values:  # A slow average outlasts those errors, and must not collect them.
                root = _with_loads_replaced(root, self._encoded(squares))
            value = value / root
        elif name == second_moment(self.states) and (
            isinstance(stored_as, Powers) or any(roles.is_relative(s.format) for s in self.states.values())
        ):
            rounding_noise = rounding_noise.unrelated()
        return dict(zip(stored_as.arrays(name), stored_as.encode(value, rounding_noise), strict=True))

    def report(self, name: str, term: Expr) -> None:
        """Sums a term over every weight of the optimizer, for the rule's `advance`."""
        self.reports[name] = total(term)

    def index(self) -> Expr:
        """Each weight's index in the flattened whole tensor, modulo 2**31."""
        self.depends_on_order = True
        return position() & 0x7FFFFFFF

    def history(self, length: int) -> Expr:
        """Sets the length of statistics in Space.HISTORY, and gives their entries' indices."""
        self.history_length = length
        return position(Space.HISTORY)

    def transform(self, transform: Transform, value: Expr) -> Expr:
        """Without state, the value passes through bf16, which halves the temporary and what ranks send."""
        self.depends_on_order = True
        self._keeps_matrix_state |= bool(transform.state)
        value = value if transform.state else round_to_nearest(value, "bfloat16")
        return Expr("call", (value,), space=Space.ELEMENTS, value=transform)

    @property
    def shares_squares(self) -> bool:
        """Whether one element's square decides a scale or a mean that other elements are divided by."""
        return self._keeps_matrix_state or any(
            (role in (Role.SQUARES, Role.ACCUMULATOR) and not isinstance(stored_as, Float))
            or stored_as.arrays(name)[0].space is Space.ROWS
            for name, (role, stored_as, _) in self.states.items()
        )

    @property
    def arrays(self) -> tuple[Stored, ...]:
        """Everything that is kept in the optimizer's state."""
        kept = [array for name, state in self.states.items() for array in state.format.arrays(name)]
        return (*kept, *self._weight_format.arrays(WEIGHT)[1:])


def trace(variant: Variant) -> Trace:
    def run(step: Trace) -> Trace:
        if (weight := variant.rule(step, Options(variant.traits))) is not step.weight:
            step.store(WEIGHT, weight)
        return step

    draft = run(Trace(variant))
    return run(Trace(variant, draft)) if variant.block or draft.shares_squares else draft
