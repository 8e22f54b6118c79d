"""The report as one HTML page, with no script and nothing to fetch."""

import math
from html import escape
from importlib.resources import files

import numpy as np

from ravine._advice.doctor.charts import chart, decades, sparkline
from ravine._advice.doctor.contents import LAYERS_SHOWN, Contents, number_text, printable
from ravine._advice.doctor.finding import Finding
from ravine._advice.doctor.trends import median


def render_page(report: Contents) -> str:
    style = files("ravine._advice.doctor").joinpath("page.css").read_text(encoding="utf-8")
    findings = "".join(map(_finding, report.findings))
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in report.notes)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>ravine Doctor: {escape(report.headline)}</title>
<style>{style}</style>
<main>
<p class="product">ravine Doctor</p>
<h1>{escape(report.headline)}</h1>
{f"<ol>{findings}</ol>" if findings else ""}{notes}
<h2>The run</h2>
<div class="charts">{_charts(report)}</div>
{_layers(report)}
</main>
</html>
"""


def _name(layer: str) -> str:
    return f"<code>{escape(printable(layer))}</code>"


def _finding(finding: Finding) -> str:
    evidence = "".join(
        f"<div><dt>{escape(name.replace('_', ' '))}</dt><dd>{number_text(value)}</dd></div>"
        for name, value in finding.evidence.items()
    )
    first, others = finding.layers[:LAYERS_SHOWN], finding.layers[LAYERS_SHOWN:]
    layers = " ".join(map(_name, first))
    if others:
        layers += f" <details><summary>{len(others)} more</summary>{' '.join(map(_name, others))}</details>"
    return f"""<li class="finding">
<h2>{escape(finding.kind)}</h2>
<p>{escape(finding.summary)}</p>
<p class="remedy">{escape(finding.remedy)}</p>
<dl>{evidence}</dl>
<div class="names">{layers}</div>
</li>"""


def _charts(report: Contents) -> str:
    curves, last = report._curves, report.steps
    steps, sampled = np.arange(1.0, last + 1), curves.sampled_steps.astype(float)
    losses, norms, ratios = curves.losses, curves.gradient_norms, curves.typical_ratio
    drawn = {
        "Loss": chart(steps, losses, last, always_log=False, broken=steps[~np.isfinite(losses)]),
        "Gradient norm, as the optimizer gets it": chart(steps, norms, last, broken=steps[np.isinf(norms)]),
        "Update size over weight size, median layer": chart(sampled, ratios, last),
    }
    return "".join(f"<figure><figcaption>{title}</figcaption>{svg}</figure>" for title, svg in drawn.items())


def _layers(report: Contents) -> str:
    curves = report._curves
    if not curves.layers:
        return ""
    scale = decades(curves.update_ratio)
    concerned = {layer for finding in report.findings for layer in finding.layers}

    def cell(value: float, form: str) -> str:
        return f"<td>{form.format(value) if math.isfinite(value) else '&ndash;'}</td>"

    rows = "\n".join(
        f'<tr class="{"concerned" if layer in concerned else ""}"><th scope="row">{_name(layer)}</th>'
        f'<td class="spark">{sparkline(curves.sampled_steps.astype(float), ratios, report.steps, scale)}</td>'
        f"{cell(median(ratios), '{:.1e}')}{cell(growth, '{:.2f}&times;')}</tr>"
        for layer, ratios, growth in zip(curves.layers, curves.update_ratio.T, curves.growth, strict=True)
    )
    marked = " Layers named in a finding are red." if concerned else ""
    return f"""<h2>Update size over weight size, for each layer</h2>
<p class="legend">Every line spans the whole run, on the same logarithmic scale from {10.0 ** scale[0]:g} to
{10.0 ** scale[1]:g}. Growth is the weights' size now over their first size.{marked}</p>
<table>
<thead><tr><th>Parameter</th><th class="spark">Over the run</th><th>Median</th><th>Growth</th></tr></thead>
<tbody>{rows}</tbody>
</table>"""
