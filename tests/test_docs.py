"""Runs each page's ```python blocks in order. Blocks marked ```py need another program around them."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from commands import command
from torch import nn

import ravine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def names_that_pages_assume():
    torch.manual_seed(0)
    inputs = torch.randn(60, 8, 64)
    return {
        "torch": torch,
        "ravine": ravine,
        "model": nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64), nn.Linear(64, 1)),
        "loader": list(zip(inputs, inputs[..., :1], strict=True)),
        "loss_fn": nn.functional.mse_loss,
    }


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_leave_a_sound_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/config/samples/trainer.yaml", "train.yaml")
    names = names_that_pages_assume() | {"__name__": "example"}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), names)
    assert all(param.isfinite().all() for param in names["model"].parameters())


@pytest.mark.parametrize(
    "name",
    [
        "loss-does-not-fall",
        "your-own-optimizer",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("less-memory", "trainer-config")),
    ],
)
def test_tutorial_runs_as_it_is_written(name, tmp_path):
    text = (ROOT / f"docs/tutorials/{name}.md").read_text()

    def blocks(language):
        return re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)

    for block in blocks("yaml"):
        (tmp_path / block.split()[1]).write_text(block)
    (tmp_path / "tutorial.py").write_text("\n".join(blocks("python")))
    script = "\n".join(["python tutorial.py", *blocks("sh")])
    output = command("sh", "-ec", script, folder=tmp_path, HF_HUB_OFFLINE="0")
    print(output)
    assert "loss" in output.lower()


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/tutorials/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
