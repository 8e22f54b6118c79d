"""Everything that a release offers. A line of interface.txt may gain optional arguments, and never goes.

After an addition: make generated
"""

import dataclasses
import importlib.metadata
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import torch
import typer

import ravine
from ravine._advice.doctor.finding import Finding, Kind
from ravine._advice.doctor.report import Report
from ravine._advice.translation.translator import Translation
from ravine._cli.app import app
from ravine._config.dialects import TOOLS
from ravine._demo.comparison import Comparison
from ravine._demo.results import Reached, Result
from ravine.rules import Optimizer as RuleOptimizer

RETURNED = (Report, Finding, Translation, Comparison, Result, Reached)


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def members(label, cls, inherited=()):
    for name in sorted(set(dir(cls)) - {name for parent in inherited for name in dir(parent)}):
        if not name.startswith("_") and callable(member := getattr(cls, name)):
            yield f"{label}.{name}{signature(member)}"
    if dataclasses.is_dataclass(cls):
        yield f"{label}: " + " ".join(f.name for f in dataclasses.fields(cls) if not f.name.startswith("_"))


def module_members(label, module):
    for name in module.__all__:
        member = getattr(module, name)
        if member is ravine.rules.Optimizer:
            yield f"{label}.{name}{signature(member.__init_subclass__)}"
        elif member in (ravine.rules.Expr, ravine.rules.MatrixState, ravine.rules.Step):
            yield from (
                members(f"{label}.{name}", member) if member is ravine.rules.Step else [f"{label}.{name}"]
            )
        else:
            yield re.sub(r"=Option\(.*?added_later=\w+\)", "=...", f"{label}.{name}{signature(member)}")


def interface():
    yield from members("optimizer", RuleOptimizer, [torch.optim.Optimizer])
    for name in ravine.__all__:
        if inspect.ismodule(exported := getattr(ravine, name)):
            yield from module_members(name, exported)
            continue
        yield f"{name}{signature(exported)}"
        if inspect.isclass(exported):
            yield from members(name, exported, [RuleOptimizer])
    # Made when they are first asked for, as is a class for each of `names()`.
    yield f"LightningCallback{signature(ravine.LightningCallback)}"
    for cls in RETURNED:
        yield from members(cls.__name__, cls, [dict])
    yield "Finding.kind: " + " ".join(typing.get_args(Kind))
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"ravine {name} " + " ".join("/".join(p.opts + p.secondary_opts) for p in command.params)
    for dialect in (None, *TOOLS):
        own = set(ravine.names(dialect)) - set(ravine.names() if dialect else ())
        yield f"names({dialect!r}): " + " ".join(sorted(own))
    yield "entry points: " + " ".join(sorted(importlib.metadata.distribution("ravine").entry_points.names))


def test_the_interface_is_the_pinned_one():
    # In a process of its own, where no other test has registered a rule.
    lines = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines() == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_nothing_else_is_exported():
    assert {name for name in vars(ravine) if not name.startswith("_")} == set(ravine.__all__)


if __name__ == "__main__":
    print(*interface(), sep="\n")
