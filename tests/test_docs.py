"""Runs each page's ```python blocks in order. Blocks marked ```py need another program around them."""

import re
import shutil
from pathlib import Path

import pytest
import torch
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
