"""Every public class and function describes its arguments, and has an example that gives its output."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest
import torch

import ravine
from ravine._config.footprint import footprint

PUBLIC = {
    f"{module.__name__}.{name}": member
    for module in (ravine, ravine.rules, ravine.testing)
    for name in module.__all__
    if not inspect.ismodule(member := getattr(module, name))
} | {"ravine.LightningCallback": ravine.LightningCallback}
# Users receive these and never call their constructors.
RECEIVED = (ravine.rules.Expr, ravine.rules.Step, ravine.rules.MatrixState)
# Its example patches the trainers of the whole process, so it runs in another.
PATCHES = "ravine.patch_trainers"


def failures_of_the_example(name):
    torch.manual_seed(0)
    names = {"torch": torch, "ravine": ravine, "rules": ravine.rules, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    assert example.examples
    return doctest.DocTestRunner(verbose=False).run(example).failed


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {PATCHES}))
def test_the_example_gives_its_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not failures_of_the_example(name)


def test_the_example_of_patching(tmp_path):
    subprocess.run([sys.executable, __file__, PATCHES], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", [name for name, member in PUBLIC.items() if member not in RECEIVED])
def test_every_argument_is_described(name):
    member = PUBLIC[name]
    called = member.__init_subclass__ if member is ravine.rules.Optimizer else member
    called = member.__init__ if member is ravine.Fused else called
    described = re.findall(r"^    (\w+): \S", inspect.getdoc(member), re.MULTILINE)
    assert set(inspect.signature(called).parameters) - {"self"} <= set(described)


def test_the_stated_bytes_of_state_are_right():
    stated = {
        name: int(found[1])
        for name, member in PUBLIC.items()
        if (found := re.search(r"State: (\d+) bytes per parameter", member.__doc__))
    }
    assert len(stated) > 15
    assert stated == {
        name: round(footprint(name.split(".")[1], torch.float32).state_bytes) for name in stated
    }


if __name__ == "__main__":
    sys.exit(failures_of_the_example(sys.argv[1]))
