"""The two conventions of decoupled decay, which are a factor of lr apart and are saved with the same keys.

torch's takes `lr * weight_decay` of a weight in a step; Composer's takes `lr / initial_lr * weight_decay`.
"""

import math
import warnings

from ravine._optimizer.reference import Reference
from ravine._optimizer.settings import Group

# Composer warns of a weight_decay of this or more, and torch's AdamW is seldom given less.
_BORDER = 1e-3
_SMALLEST_USUAL_SHRINK = 1e-7


def _is_scheduled(peer: Reference, saved: Group, live: Group, base: float) -> bool:
    """Where the keys do not say, the live optimizer does. A reading that looks wrong is warned of."""
    decay, given = float(saved["weight_decay"]), float(live["weight_decay"])
    is_live_scheduled: bool = live["decay_scaling"] == "schedule"
    is_same = math.isclose(decay, given)
    if not saved.get("decoupled_weight_decay", True):
        return False
    # Composer and llm-foundry always save `initial_lr`. lion-pytorch has both conventions, and saves neither.
    if "initial_lr" not in saved and not (peer.rules == "Lion" and (is_same or decay < _BORDER)):
        return False
    if not is_same and math.isclose(*((decay * base, given) if is_live_scheduled else (decay, given * base))):
        return not is_live_scheduled  # The live optimizer was given this very decay, converted.
    if is_live_scheduled:
        is_usual = decay < _BORDER
    else:
        is_usual = decay >= _BORDER or (is_same and decay * base >= _SMALLEST_USUAL_SHRINK)
    if not is_usual:
        owners = {"lr": "torch's", "schedule": "Composer's"}
        taken, other = ("schedule", "lr") if is_live_scheduled else ("lr", "schedule")
        warnings.warn(
            f"The checkpoint does not say whether its weight_decay={decay:g} is in torch's convention or in "
            f"Composer's. It is taken in {owners[taken]}, as this optimizer was built, and so shrinks the "
            f"weights by {decay if is_live_scheduled else decay * base:.2g} a step at the starting lr. If "
            f'it is in {owners[other]}, build the optimizer with decay_scaling="{other}".',
            stacklevel=2,
        )
    return is_live_scheduled


def read_decay(peer: Reference, saved: Group, live: Group, defaults: Group) -> Group:
    # With lion-pytorch's decoupled_weight_decay, the base is the constructor's lr whatever the group's.
    has_one_base = "decay_base_lr" in defaults
    base = float(live["decay_base_lr"] if has_one_base or "initial_lr" not in saved else saved["initial_lr"])
    if not saved.get("weight_decay"):
        return {"decay_base_lr": base}
    is_scheduled = peer.is_scheduled
    if is_scheduled is None:
        saved = {"initial_lr": base} | saved if has_one_base else saved
        is_scheduled = _is_scheduled(peer, saved, live, base)
    return {"decay_base_lr": base, "decay_scaling": "schedule" if is_scheduled else "lr"}


def write_decay(peer: Reference, group: Group, defaults: Group, scaling: str | None) -> Group:
    """The group's decay in the convention asked for, or else in the peer's."""
    is_scheduled = group["decay_scaling"] == "schedule"
    decay, base = group["weight_decay"], group["decay_base_lr"] or group["lr"] or 1
    if scaling is None and "decay_base_lr" in defaults:
        # lion-pytorch, given the same decoupled_weight_decay, divides by its constructor's lr.
        return {"weight_decay": decay * (defaults["decay_base_lr"] / (base if is_scheduled else 1))}
    wants_scheduled = scaling == "schedule" if scaling else bool(peer.is_scheduled)
    if peer.is_scheduled not in (None, wants_scheduled):
        raise ValueError(f'it has no decay_scaling="{scaling}". Leave that argument out.')
    switch = {peer.decoupled: True} if isinstance(peer.decoupled, str) else {}

    if wants_scheduled:
        is_decoupled = is_scheduled or (peer.decoupled and all(group[name] for name in switch))
        if (decay and not is_decoupled) or group.get("maximize"):
            raise ValueError(
                "Composer's version has no maximize, and no decay that joins the gradient. Export without "
                "decay_scaling."
            )
        start = float(group["initial_lr" if "initial_lr" in group else "decay_base_lr"])
        factor = (start or group["lr"] or 1) / (base if is_scheduled else 1)
        return switch | {"weight_decay": decay * factor, "initial_lr": start}
    if not is_scheduled:
        return {}
    if decay and not peer.decoupled:
        remedy = 'For Composer\'s, pass decay_scaling="schedule". ' if peer.is_scheduled is None else ""
        raise ValueError(
            f'its decay joins the gradient, and decay_scaling="schedule" is decoupled. {remedy}To go '
            "without decay, set each group's weight_decay to 0 first."
        )
    if decay and scaling is None and peer.is_scheduled is None:
        warnings.warn(
            "weight_decay is exported in torch's convention, divided by the starting lr. For Composer or "
            'llm-foundry, pass decay_scaling="schedule"; decay_scaling="lr" silences this.',
            stacklevel=2,
        )
    return switch | {"weight_decay": decay / base}
