"""ravine's keys in a checkpoint's groups, and how a release adds an option without adding a key.

Distributed checkpoint looks up each key of the live optimizer's state dict in the file, and fails on one
that an earlier release did not save. So a rule's saved keys never change, and whatever comes later is
saved as JSON under one key that has been there from the start. The rule declares such an option with
`added_later=True`. In the live groups it is an option like any other.
"""

import json
from collections.abc import Mapping
from typing import Any

# Both are group keys, since distributed checkpoint drops every other top-level entry.
RULE_KEY, VERSION_KEY = "ravine_rule", "ravine_format"
FORMAT_VERSION = 3
ADDED_KEY, NONE_ADDED = "ravine_added", "{}"
# The optimizer's own count, where that is not the largest count of a parameter.
STEPS = "optimizer_steps"


def marks_of(rule: str) -> dict[str, Any]:
    return {ADDED_KEY: NONE_ADDED, RULE_KEY: rule, VERSION_KEY: FORMAT_VERSION}


def packed(group: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is as `before` is not written, so earlier releases read those who leave it alone."""
    values = {name: group[name] for name in before if name in group and group[name] != before[name]}
    result = {name: value for name, value in group.items() if name not in before}
    return result | {ADDED_KEY: json.dumps(values, sort_keys=True)}


def unpacked(group: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    try:
        values = dict(json.loads(group.get(ADDED_KEY, NONE_ADDED)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The group key {ADDED_KEY!r} is damaged. Leave it as ravine wrote it.") from error
    if unknown := values.keys() - before.keys():
        raise ValueError(f"This checkpoint uses {sorted(unknown)}, of a later release. Upgrade ravine.")
    by_name = {name: value for name, value in group.items() if name not in before or value != {}}
    return {**before, **values, **by_name, ADDED_KEY: NONE_ADDED}
