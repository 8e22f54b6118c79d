"""What a rule says of itself. The base class's helpers see an optimizer as this, and so need not
import it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from ravine._engine import state
from ravine._engine.counts import Clock
from ravine._engine.layout import Layout
from ravine._engine.trace import Options, Trace, Traits
from ravine._engine.wrappers import Zero
from ravine._expressions.expr import Expr
from ravine._optimizer.capture import Capturable
from ravine._optimizer.options import Parser
from ravine._optimizer.settings import COMMON_OPTIONS, Group, GroupSettings, running_parsers, without_tensors


class DescribedOptimizer(Optimizer):
    """`ravine.rules` fills these in from a rule's transforms."""

    # In checkpoints. A subclass that declares no transforms of its own shares its parent's.
    _name: ClassVar[str]
    _options: ClassVar[Mapping[str, Parser]] = {}
    # Options that came after the rule's first release, each with the value that earlier releases behaved by.
    _added: ClassVar[Mapping[str, Any]] = {}
    # Values that the rule keeps in its groups, as they start. `_advance` moves them on.
    _running: ClassVar[Mapping[str, Any]] = {}
    _shares_running: ClassVar[bool] = False
    # Options that steer the whole optimizer, and so cannot differ between groups.
    _shared: ClassVar[tuple[str, ...]] = ()
    _zero: Zero | None = None
    _capturable: Capturable | None = None
    _clock: Clock
    _places: dict[int, tuple[int, int, int]]

    @staticmethod
    def _rule(x: Trace, o: Options) -> Expr:
        """Stores one parameter's new state, and returns its new weight."""
        raise NotImplementedError

    @staticmethod
    def _switches(group: Group) -> dict[str, Any]:
        """Facts about a group's numbers that the rule branches on. A change of one recompiles."""
        return {}

    @staticmethod
    def _advance(o: Options, total: Callable[..., Expr]) -> Mapping[str, Expr]:
        """A group's next running values. `total` gives the sum of what the rule reported under a name."""
        return {}

    @staticmethod
    def _check_group(group: Group) -> None:
        """Refuses options that do not go together."""

    @classmethod
    @functools.cache
    def _parsers(cls) -> dict[str, Parser]:
        return {**COMMON_OPTIONS, **cls._options, **running_parsers(cls._running)}

    def _traits(self, group: Group) -> Traits:
        return GroupSettings(self._parsers(), self._switches, self._running).read(group).traits

    def _plain(self, group: Group) -> Group:
        """A copy in which options and running values are numbers, which no later step changes."""
        kinds = {name: type(self._running.get(name, 0.0)) for name in group.keys() & self._parsers().keys()}
        return group | {name: without_tensors(group[name], kind) for name, kind in kinds.items()}

    def _layout(self, param: Tensor, group: Group) -> Layout:
        return Layout(self._rule, self._traits(group), param)

    def _decoded_state(self, param: Tensor) -> state.StateDict:
        """A copy of a parameter's state with `step` and plain floats, whatever format it is kept in."""
        if "step" not in (own := self.state.get(param, {})):
            return {}
        layout = self._layout(param, self.param_groups[self._place(param)[0]])
        return {"step": int(own["step"]), **state.decoded(own, layout, layout.precision)}

    def _place(self, param: Tensor) -> tuple[int, int]:
        """The parameter's group, and its number among all parameters."""
        index, offset, number = self._places.get(id(param), (0, 0, 0))
        own = self.param_groups[index]["params"] if index < len(self.param_groups) else ()
        if offset >= len(own) or own[offset] is not param:
            self._places = {}
        if not self._places:
            numbers = itertools.count()
            self._places = {
                id(known): (index, offset, next(numbers))
                for index, group in enumerate(self.param_groups)
                for offset, known in enumerate(group["params"])
            }
        if id(param) not in self._places:
            raise ValueError("This parameter is not one of the optimizer's. Add it with add_param_group().")
        index, _, number = self._places[id(param)]
        return index, number
