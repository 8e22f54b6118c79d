"""The Doctor's result, and its form for a terminal."""

import io
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ravine._advice.doctor.contents import LAYERS_SHOWN, Contents, number_text, printable

if TYPE_CHECKING:
    from rich.console import RenderableType


class Report(Contents):
    """What the Doctor found. `print(report)` shows it, and so does a Rich console, in colour.

    Attributes:
        findings: What is wrong, most important first. Empty for a healthy run.
        notes: What could not be judged, and why.
        optimizer: The name of the optimizer's class.
        steps: The number of recorded steps.
    """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page with the findings and charts. It needs no other file and no network.

        Args:
            path: The file to write.
        """
        from ravine._advice.doctor.page import render_page

        page = render_page(self)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(page, encoding="utf-8")

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        width = max(60, min(110, shutil.get_terminal_size().columns))
        Console(file=text, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.padding import Padding
        from rich.table import Column, Table
        from rich.text import Text

        parts: list[RenderableType] = [Text(self.headline, style="bold" if self.findings else "bold green")]
        for number, finding in enumerate(self.findings, 1):
            layers = ", ".join(map(printable, finding.layers[:LAYERS_SHOWN]))
            if len(finding.layers) > LAYERS_SHOWN:
                layers += f" and {len(finding.layers) - LAYERS_SHOWN} more"
            evidence = ", ".join(f"{name}={number_text(value)}" for name, value in finding.evidence.items())
            rows = {"Seen": finding.summary, "Evidence": evidence, "Layers": layers, "Remedy": finding.remedy}
            table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            for label, content in rows.items():
                if content:
                    table.add_row(label, Text(content, style="bold" if label == "Remedy" else ""))
            parts += [Text(f"\n{number}. {finding.kind}", style="bold red"), Padding(table, (0, 0, 0, 3))]
        return Group(*parts, *(Text(f"\nNote: {note}", style="yellow") for note in self.notes))
