"""What there is to know about one other optimizer's checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ravine._engine.state import StateDict
from ravine._optimizer.settings import Group


@dataclass(frozen=True)
class Reference:
    """Another package's optimizer that a rule follows, and the layout of its checkpoints.

        Reference("torch's Adamax", "torch.optim.Adamax", options="lr betas eps", state="exp_avg exp_inf")

    With it, `load_state_dict` takes that optimizer's checkpoints, `export_state_dict` writes them, and
    `ravine bench` times it. Lists of keys are separated by spaces. A subclass converts what keys cannot say.
    """

    name: str
    path: str = ""  # where its class is imported from
    rules: str = ""  # the rules that continue it; none if it is listed only to be named in a refusal
    options: str = ""  # group keys that it always saves, and that mean what ours do
    optional: str = ""  # the same, but missing from older versions or before the first step
    unsaved: str = ""  # our options that it takes in its constructor and does not save, or never needs
    shared: str = ""  # options that it reads from the first group alone
    implied: Mapping[str, Any] = field(default_factory=dict)  # the value of an option that it does not save
    inert: Mapping[str, Any] = field(default_factory=dict)  # keys that we do not keep, as they are exported
    off: str = ""  # its flags that we cannot honour
    state: str = ""  # state keys that it may save, besides `step`
    marks: str = ""  # more state keys, which tell it from peers with the same groups
    step: Literal["tensor", "int", "group"] | None = "int"  # how it counts steps
    decoupled: bool | str = True  # whether its decay is, or the option that says so
    # Whether its decay is relative to the starting lr. None: a peer with the same keys has the other kind.
    is_scheduled: bool | None = False
    is_exported: bool = True  # whether `export_state_dict` may write it
    is_shardable: bool = False  # it works on DTensors
    is_wide: bool = False  # it keeps fp32 state for 16-bit weights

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
        if self.step != "group" or not (counts := {own["step"] for own in states}):
            return {}
        if len(counts) > 1:
            raise ValueError(
                f"it keeps one step count a group. Set each state['step'] to {max(counts)} first."
            )
        return {"step": max(counts)}

    def write_state(self, own: StateDict, param: Tensor, group: Group) -> StateDict:
        """Takes decoded state, and gives it under the peer's keys."""
        return own

    def fresh_state(self, param: Tensor, group: Group) -> StateDict:
        """What it holds for a parameter that has not taken a step."""
        return {}

    def divergence(self, groups: Sequence[Group], states: Sequence[Sequence[StateDict]]) -> str:
        """How it would go on differently from us, given a checkpoint in its layout."""
        return ""
