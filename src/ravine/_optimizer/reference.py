"""What there is to know about one other optimizer's checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ravine._optimizer.settings import Group
from ravine._runtime.saved_form import StateDict

ADAM_OPTIONS, LION_OPTIONS = "lr betas eps weight_decay", "lr betas weight_decay"
MOMENTS = "exp_avg exp_avg_sq"


@dataclass(frozen=True)
class Reference:
    """Describes the checkpoints of another package's optimizer, the reference that a rule follows.

    With it, `load_state_dict` accepts that optimizer's checkpoints, `export_state_dict` writes them, and
    `ravine bench` times it. Lists of keys are strings, separated by spaces. Where keys alone cannot
    describe the layout, subclass it and override its methods.

    Args:
        name: What error messages call it.
        path: The import path of its class.
        rules: The ravine classes that can continue from it. Filled in when it is given as `reference=`.
        options: Group keys that it always saves, and that mean the same as ravine's.
        optional: The same, for keys that are missing in older versions or before the first step.
        unsaved: ravine's options that it takes in its constructor but does not save, or never needs.
        shared: Options that it reads from the first group only.
        implied: The values of options that it does not save.
        inert: Its keys that ravine does not keep, with the values to export.
        off: Its flags that ravine cannot honour.
        state: The state keys that it may save, besides `step`.
        marks: Further state keys, which distinguish it from optimizers with the same group keys.
        step: How it counts steps: as a "tensor" or an "int" in each state, in the "group", or not at all.
        decoupled: Whether its weight decay is decoupled, or the name of the option that decides that.
        is_scheduled: Whether its decay is relative to the initial lr. None if its keys do not tell.
        is_exported: Whether `export_state_dict` may write this layout.
        is_shardable: Whether it works on DTensors.
        is_wide: Whether it keeps fp32 state for 16-bit weights.

    Example:
        >>> adamax = rules.Reference(
        ...     "torch's Adamax", "torch.optim.Adamax", options="lr betas eps", state="exp_avg exp_inf"
        ... )
    """

    name: str
    path: str = ""
    rules: str = ""
    options: str = ""
    optional: str = ""
    unsaved: str = ""
    shared: str = ""
    implied: Mapping[str, Any] = field(default_factory=dict)
    inert: Mapping[str, Any] = field(default_factory=dict)
    off: str = ""
    state: str = ""
    marks: str = ""
    step: Literal["tensor", "int", "group"] | None = "int"
    decoupled: bool | str = True
    is_scheduled: bool | None = False
    is_exported: bool = True
    is_shardable: bool = False
    is_wide: bool = False

    def keys(self, *fields: str) -> list[str]:
        return [key for name in fields for key in getattr(self, name).split()]

    def matches(self, groups: Sequence[Group]) -> bool:
        """For peers whose keys are the same, whether the values are this one's."""
        return True

    def read_options(self, saved: Group, states: Sequence[StateDict], live: Group) -> Group:
        """Our options that differ from the saved ones."""
        return {}

    def read_state(self, saved: StateDict, param: Tensor, group: Group) -> StateDict:
        """One parameter's state under our keys. Keys that the rule has no use for do no harm."""
        return saved

    def write_options(self, group: Group, states: Sequence[StateDict]) -> Group:
        """Its options that differ from ours. Raises ValueError for those that it cannot express."""
        if self.step != "group" or not (counts := {state["step"] for state in states}):
            return {}
        if len(counts) > 1:
            raise ValueError(
                f"it keeps one step count a group. Set each state['step'] to {max(counts)} first."
            )
        return {"step": max(counts)}

    def write_state(self, state: StateDict, param: Tensor, group: Group) -> StateDict:
        """Takes decoded state, and gives it under the peer's keys."""
        return state

    def fresh_state(self, param: Tensor, group: Group) -> StateDict:
        """What it holds for a parameter that has not taken a step."""
        return {}

    def divergence(self, groups: Sequence[Group], states: Sequence[Sequence[StateDict]]) -> str:
        """How it would go on differently from us, given a checkpoint in its layout."""
        return ""


# Every layout that is recognised. Of those of a rule, an export takes the first that can continue.
PEERS: list[Reference] = []
# The packages that `export_state_dict(to=...)` may name.
TARGETS: list[str] = []
# State keys that show a feature which ravine lacks, and those under which a peer nests others.
FEATURES: dict[str, str] = {}
NESTING_KEYS: list[str] = []
