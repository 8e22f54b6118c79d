"""One parameter's step, as a transform sees it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import Tensor

from ravine._compiler.expr import Expr, Value, as_float, lift, where
from ravine._compiler.functions import average
from ravine._compiler.roles import NEVER_NEGATIVE, Role
from ravine._compiler.trace import Options, Trace, Transform
from ravine._optimizer.language.sums import SPACES, describe
from ravine._optimizer.options import one_of, suggest

RoleName = Literal[
    "average", "slow_average", "squares", "accumulator", "peak", "gradient", "weights", "exact"
]
StatePer = Literal["element", "tensor", "matrix", "row", "column", "history"]
_ROLES = {role.name.lower(): role for role in Role}
_TAKEN = re.compile(r"grad|weight|step|weight_residual|.*_(codes|scales)")


class Step:
    """The `x` of a transform. It runs once, to record expressions; they are worked out on every step.

    Attributes:
        weight: The parameter before this step.
        grad: Its gradient, after any clipping. A transform that changes what is minimised assigns to it.
        count: This parameter's number of steps, this one included.
        lr: What the final update is multiplied by. A transform may assign to it, as for a trust ratio.
        weight_decay: The rate of decay that is still to be applied, and to be multiplied by `lr`.
        next: The group's `rules.running` values as `advance` leaves them after this step.

    Example:
        >>> def scale_by_weight(x: rules.Step, update: rules.Expr) -> rules.Expr:
        ...     return x.average("exp_avg", update, 0.9) * abs(x.weight)
        >>> Mine = rules.optimizer("Mine", scale_by_weight)
    """

    def __init__(self, trace: Trace, options: Options) -> None:
        self._trace, self._options = trace, options
        self._declared: dict[str, tuple[str, str]] = {}
        self._is_decay_used = False
        self.weight, self.grad, self.count = trace.weight, trace.grad, trace.count
        self.lr: Value = options.lr
        self.weight_decay: Value = options.weight_decay
        self.next: Any = options.next

    @property
    def is_matrix(self) -> bool:
        """Whether the parameter has two dimensions or more."""
        return self._trace.is_matrix

    @property
    def ndim(self) -> int:
        """1 for a vector or a scalar, 2 for a matrix, and 3 for anything more."""
        return self._trace.ndim

    def flatten(self) -> None:
        """Makes the parameter one matrix for `per="row"` and `per="column"`, with a row for each index of its
        first dimension. Otherwise it is a stack of matrices in its last two."""
        self._trace.is_flattened = True

    def state(
        self, name: str, role: RoleName = "average", per: StatePer = "element", start: Value | None = None
    ) -> Expr:
        """Returns the value that the previous step stored under this name.

        Args:
            name: The state's key in `optimizer.state`.
            role: What the state is for, which decides how far `state_format` may quantize it.
            per: Whether it has a value for each element, or only for each row, say. The latter stays in
                fp32.
            start: Its value in the first step. By default 0, or with the role "weights" a copy of them.
        """
        if not (isinstance(name, str) and name.isidentifier()) or _TAKEN.fullmatch(name):
            raise ValueError(
                f"A state cannot be named {name!r}, which ravine uses itself. Choose another name."
            )
        kind = one_of(*_ROLES)("role", role), one_of(*SPACES)("per", per)
        if self._declared.setdefault(name, kind) != kind:
            raise ValueError(
                f"The state {name!r} is declared as {self._declared[name]} and {kind}. Rename one."
            )
        if per == "element":
            old = self._trace.state(name, _ROLES[role])
        else:
            old = self._trace.statistic(name, SPACES[per], _ROLES[role] not in NEVER_NEGATIVE)
        return old if start is None else where(self.count == 1, start, old)

    def store(self, name: str, value: Value) -> Expr:
        """Keeps a value for the next step, and returns it unrounded.

        Args:
            name: A state that `state` has declared.
            value: Its new value.
        """
        if name not in self._declared:
            hint = suggest(str(name), self._declared) if self._declared else ""
            raise ValueError(
                f"There is no state {name!r} to store in: read it with x.state first. {hint}".strip()
            )
        if name in self._trace.values:
            raise ValueError(
                f"The state {name!r} is stored twice. If two transforms use that name, rename one."
            )
        new, per = lift(as_float(value)), self._declared[name][1]
        if new.space not in SPACES[per]:
            raise ValueError(
                f"The state {name!r} has one value for each {per}, but this has one for each "
                f"{describe(new.space)}. Take rules.mean or rules.total of it."
            )
        return self._trace.store(name, new)

    def average(
        self, name: str, value: Value, beta: Value, role: RoleName = "average", per: StatePer = "element"
    ) -> Expr:
        """Updates an exponential moving average, stores it and returns it.

        Args:
            name: The state that holds the average.
            value: The value to move towards.
            beta: The decay rate.
            role: As in `state`.
            per: As in `state`.
        """
        return self.store(name, average(self.state(name, role, per), value, beta))

    def decay(self, update: Expr) -> Value:
        """Returns the weight decay term. If no transform asks for it, it is added after the last one.

        Args:
            update: The update that the term will be added to, which `cautious_decay` looks at.
        """
        self._is_decay_used = True
        if not isinstance(self.weight_decay, Expr) and not self.weight_decay:
            return 0.0
        term = self.weight_decay * self.weight
        return where(update * self.weight >= 0, term, 0) if self._options.cautious_decay else term

    def report(self, name: str, term: Expr) -> None:
        """Sums a term over the elements of all parameters, for `advance` to read with `total(name)`.

        Args:
            name: The name of the sum.
            term: Each element's contribution.
        """
        self._trace.report(name, term)

    def index(self) -> Expr:
        """Each element's index in the flattened parameter, modulo 2**31."""
        return self._trace.index()

    def history(self, length: int) -> Expr:
        """Returns the indices of the entries of states with `per="history"`.

        Args:
            length: How many entries those states have.
        """
        return lift(as_float(self._trace.history(length)))

    def apply(
        self,
        function: Callable[..., Tensor],
        value: Expr,
        matrices: str | None = None,
        state: Callable[[int, int], Mapping[str, tuple[tuple[int, int], RoleName]]] | None = None,
    ) -> Expr:
        """Runs torch code on whole matrices: `function(batch, group)` returns a tensor of the batch's shape.

        The batch is a stack of equally shaped matrices in bf16. Ranks share this work out.

        Args:
            function: The torch code.
            value: An expression with a value for each element.
            matrices: Which matrices the parameter holds, such as "stack" or "rows 3". By default it is one.
            state: `state(rows, columns)` gives the shape and the role of each state that the code keeps for a
                matrix. The batch is then in fp32, and `function` takes a `rules.MatrixState` too. Every rank
                keeps all this state and does all the work.
        """

        def declared(rows: int, columns: int) -> dict[str, tuple[tuple[int, int], Role]]:
            kept = state(rows, columns) if state else {}
            return {
                name: (shape, _ROLES[one_of(*_ROLES)("role", role)]) for name, (shape, role) in kept.items()
            }

        if value.space is not SPACES["element"]:
            raise ValueError(f"x.apply needs a value for each element, not for each {describe(value.space)}.")
        return self._trace.transform(Transform(function, matrices, declared if state else None), value)
