"""The report in a terminal, and its page in Chromium."""

import html
import io
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from patient import network, train
from rich.console import Console
from torch import nn

import ravine

NAMES = [
    '<img src=x onerror="alert(1)">',
    "</code></table><script>alert(1)</script>",
    "[bold]$x^2$[/] & é:smile:",
]
WIDTHS = (1200, 360)
# The page allows no script of its own, so it is measured from a page around it.
FRAMES = """<!doctype html><body>{frames}<script>
const measure = ({{contentDocument: page}}) => ({{
  kinds: [...page.querySelectorAll(".finding h2")].map(node => node.textContent),
  concerned: [...page.querySelectorAll(".names code")].map(node => node.textContent),
  rows: [...page.querySelectorAll("tbody th")].map(node => node.textContent),
  lines: [...page.querySelectorAll("tbody polyline")].map(node => node.points.length),
  charts: [...page.querySelectorAll("figure svg")].map(node => node.getBoundingClientRect().width),
  foreign: page.querySelectorAll("script, img, link, iframe, [src]").length,
  fetched: page.defaultView.performance.getEntriesByType("resource").length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
}});
onload = () =>
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(measure));
</script>"""


def report_on(names):
    model = network()
    odd = nn.ParameterDict({name: torch.ones(2) for name in names})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    doctor = ravine.Doctor(optimizer, nn.ModuleDict({"body": model, "odd": odd}))
    train(model, optimizer, 60, doctor)
    return doctor.report()


@pytest.fixture(scope="module")
def report():
    return report_on(NAMES)


@pytest.fixture(scope="module")
def rendered(report, tmp_path_factory):
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    folder = tmp_path_factory.mktemp("page")
    report.save(folder / "page.html")
    frames = "".join(f'<iframe src="page.html" width="{width}" height="800"></iframe>' for width in WIDTHS)
    (folder / "frames.html").write_text(FRAMES.format(frames=frames))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    dom = subprocess.run(
        [*command, (folder / "frames.html").as_uri()], capture_output=True, check=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom.stdout.decode(), re.DOTALL)[1]))


def test_the_page_shows_findings_charts_and_every_layer_at_any_width(rendered):
    for page in rendered:
        assert page["kinds"] == ["parameters_left_out", "lr_too_low"]
        assert [width > 250 for width in page["charts"]] == [True] * 3
        assert page["lines"] == [8] * 9
        assert page["overflow"] == 0


def test_names_stay_text_on_the_page_and_nothing_is_fetched(rendered):
    page, names = rendered[0], sorted(f"odd.{name}" for name in NAMES)
    assert sorted(page["rows"][6:]) == sorted(page["concerned"][:3]) == names
    assert (page["foreign"], page["fetched"]) == (0, 0)


def test_the_terminal_shows_kind_evidence_layers_and_remedy(report):
    coloured = io.StringIO()
    Console(file=coloured, width=300, force_terminal=True, color_system="standard").print(report)
    assert "\x1b[" in coloured.getvalue()
    assert all(name in coloured.getvalue() for name in NAMES)
    plain = " ".join(str(report).split())
    assert plain.startswith("AdamW, 60 steps: 2 findings 1. parameters_left_out")
    assert "Change the peak lr from 1e-05 to 0.0001." in plain
    assert "tensors=3, weights=6" in plain


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    text = str(report_on(["\x1b[2Jwiped"]))
    assert "\x1b" not in text
    assert r"odd.\x1b[2Jwiped" in text
