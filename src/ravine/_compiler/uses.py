"""Finds out what a traced rule does with each of its states, which decides the state's code."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ravine._compiler.expr import Expr, Space, reached
from ravine._compiler.floats import Float
from ravine._compiler.roles import NEVER_NEGATIVE, Format, Role, Use

_DIVISIONS = ("div", "atan2", "pow")  # The exponent may be negative.


class State(NamedTuple):
    role: Role | None
    format: Format
    is_signed: bool


def second_moment(states: Mapping[str, State]) -> str | None:
    """The state that relative codes refer to."""
    return next((name for name, each in states.items() if each.role in (Role.SQUARES, Role.PEAK)), None)


def _nodes(root: Expr, is_elementwise: bool = True) -> Iterator[Expr]:
    def counts(node: Expr) -> bool:
        return node.space is Space.ELEMENTS or not is_elementwise

    return filter(counts, reached([root], counts))


class Uses(NamedTuple):
    states: Mapping[str, State]
    values: Mapping[str, Expr]  # of the states that the step changes
    weight: Expr

    def _read_by(self, value: Expr | None, is_elementwise: bool = True) -> set[str]:
        nodes = () if value is None else _nodes(value, is_elementwise)
        arrays = {node.value for node in nodes if node.op == "load"}
        return {name for name, state in self.states.items() if state.format.arrays(name)[0] in arrays}

    def _collects(self, name: str, squares: str) -> bool:
        """Whether a second moment's rounding errors would build up in this state, or in its updates."""
        role = self.states[name].role
        if role in NEVER_NEGATIVE:
            return name != squares and squares in self._read_by(self.values.get(name))
        harmful = {Role.AVERAGE: (Use.DIVIDED,), Role.SLOW_AVERAGE: (Use.DIVIDED, Use.OVER_ROOT)}
        return role in harmful and self.of(name) in harmful[role]

    def of(self, name: str) -> Use:
        if not self.states[name].is_signed:
            return Use.COMPOUNDED if any(self._collects(other, name) for other in self.states) else Use.PLAIN
        if any(node.op == "call" and name in self._read_by(node) for node in _nodes(self.weight, False)):
            return Use.IN_MATRIX
        under = (node.args[node.op != "pow"] for node in _nodes(self.weight) if node.op in _DIVISIONS)
        divisors = {each for node in under for each in self._read_by(node)}
        # What has gone into a state has already brought it to one scale.
        divisors -= {name, *self._read_by(self.values.get(name), False)}
        if not divisors or name not in self._read_by(self.weight):
            return Use.PLAIN
        squares = second_moment(self.states) or ""
        is_quantized = squares in divisors and not isinstance(self.states[squares].format, Float)
        # The rounding errors of two 4-bit momenta, as in Adan, would add up to too much.
        momenta = sum(state.role is Role.AVERAGE for state in self.states.values())
        return Use.OVER_ROOT if is_quantized and momenta < 2 else Use.DIVIDED
