"""Sums within one parameter. They run over all its shards."""

from typing import Literal

from ravine._compiler import functions
from ravine._compiler.expr import Expr, Space
from ravine._optimizer.options import one_of

Per = Literal["tensor", "matrix", "row", "column"]
SPACES = {
    "element": Space.ELEMENTS,
    "tensor": Space.TENSOR,
    "matrix": Space.MATRICES,
    "row": Space.ROWS,
    "column": Space.COLUMNS,
    "history": Space.HISTORY,
}


def describe(space: Space) -> str:
    return next((name for name, each in SPACES.items() if each is space), "tensor")


def _kept(value: Expr, per: str) -> Space:
    space = value.space if isinstance(value, Expr) else Space.HOST
    keep = SPACES[one_of("tensor", "matrix", "row", "column")("per", per)]
    if keep not in space or keep is space:
        raise ValueError(
            f"There is nothing to sum for each {per}: this has one value for each {describe(space)}."
        )
    if keep is Space.MATRICES and space is Space.ELEMENTS:
        raise ValueError('To sum for each matrix, first sum with per="row", and then that with per="matrix".')
    return keep


def total(value: Expr, per: Per = "tensor") -> Expr:
    """The sum over a parameter's elements, across all its shards.

    Args:
        value: An expression.
        per: "tensor" gives one result for the whole parameter. "row", "column" and "matrix" give one for
            each of those in its last two dimensions.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / rules.total(abs(update)))
    """
    return functions.total(value, _kept(value, per))


def mean(value: Expr, per: Per = "tensor") -> Expr:
    """The mean over a parameter's elements, across all its shards.

    Args:
        value: An expression.
        per: "tensor" gives one result for the whole parameter. "row", "column" and "matrix" give one for
            each of those in its last two dimensions.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update - rules.mean(update))
    """
    return functions.mean(value, _kept(value, per))


def norm(value: Expr, per: Per = "tensor") -> Expr:
    """The L2 norm over a parameter's elements, across all its shards.

    Args:
        value: An expression.
        per: "tensor" gives one result for the whole parameter. "row", "column" and "matrix" give one for
            each of those in its last two dimensions.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / (rules.norm(update) + 1e-8))
    """
    return functions.sqrt(total(value * value, per))


def rms(value: Expr, per: Per = "tensor") -> Expr:
    """The root mean square over a parameter's elements, across all its shards.

    Args:
        value: An expression.
        per: "tensor" gives one result for the whole parameter. "row", "column" and "matrix" give one for
            each of those in its last two dimensions.

    Example:
        >>> Mine = rules.optimizer("Mine", lambda x, update: update / (rules.rms(update) + 1e-8))
    """
    return functions.sqrt(mean(value * value, per))
