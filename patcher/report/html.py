"""One page that needs nothing else: the verdict, the findings, the patches and two plots."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from html import escape

from patcher.report.findings import Finding
from patcher.report.profile import LayerTime, headline, rankings
from patcher.report.summary import LayerRecord, PrecisionSummary, QuantizationSummary, Report

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 880, 240, 56, 28, 14
_FP16_LARGEST = 65504

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --warn: #9a6700; --dot: #0969da;
  --line: #8884; }
@media (prefers-color-scheme: dark) {
  :root { --good: #3fb950; --bad: #ff7b72; --warn: #d29922; --dot: #58a6ff; } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin-top: 2rem; }
.verdict { font-size: 1.15rem; font-weight: 600; color: var(--good); }
.verdict.error { color: var(--bad); }
pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .5rem .8rem; background: #8881;
  border-left: 4px solid var(--warn); font-size: 13px; }
pre.error { border-color: var(--bad); }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .25rem 1rem .25rem 0;
  border-bottom: 1px solid var(--line); overflow-wrap: break-word; }
svg { width: 100%; font-size: 12px; } svg text { fill: currentColor; }
svg line { stroke: var(--line); }
svg .limit { stroke: var(--bad); stroke-dasharray: 5 4; }
circle { fill: var(--dot); } circle.over { fill: var(--bad); }
"""


def page(title: str, report: Report) -> str:
    """Every name from the model passes through `escape`, and the page may run no script."""
    sections = [
        ("Findings", "".join(map(_finding, sorted(report.findings, key=lambda f: not f.is_error)))),
        ("Inputs", _inputs(report)),
        ("Outputs", _table(("Output", "Shape", "Error", "Tolerance"), _output_rows(report))),
        ("Time", _profile(report.profile) if report.profile else ""),
        (
            "Targets",
            _table(
                ("Target", "How", "Result"), [(t.name, t.method, t.summary) for t in report.targets]
            ),
        ),
        ("Quantisation", _quantization(report.quantization) if report.quantization else ""),
        ("Precision", _precision(report.precision) if report.precision else ""),
        (
            "Patches applied",
            _table(("Patch", "Uses", "Why"), [(p.name, p.count, p.why) for p in report.patches]),
        ),
        *_layer_sections(report),
        ("Files", "".join(f"<div><code>{escape(str(path))}</code></div>" for path in report.files)),
    ]
    body = "".join(f"<h2>{heading}</h2>{content}\n" for heading, content in sections if content)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n<h1>{escape(title)}</h1>"
        f'<p class="verdict {"" if report.ok else "error"}">{escape(report.verdict)}</p>\n'
        f"{body}</html>\n"
    )


def _finding(finding: Finding) -> str:
    return f'<pre class="{finding.severity}">{escape(str(finding))}</pre>'


def _precision(precision: PrecisionSummary) -> str:
    rows = [(layer.name, layer.kind, layer.module, layer.reason) for layer in precision.in_fp32]
    table = _table(("Layer", "Type", "Module", "In fp32 because"), rows)
    details = f"<details><summary>{len(rows)} layers</summary>{table}</details>" if rows else ""
    return f"<p>{escape(precision.headline)}. {escape(precision.evidence)}.</p>{details}"


def _quantization(summary: QuantizationSummary) -> str:
    rows = [(x.name, x.module, x.form, f"{x.share:.0%}") for x in summary.costliest]
    lines = "".join(f"<div>{escape(line)}</div>" for line in summary.lines()[:-1])
    return lines + _table(("Layer", "Module", "Form", "Share of the noise"), rows)


def _inputs(report: Report) -> str:
    table = _table(("Input", "Shape", "Type"), [astuple(blob) for blob in report.inputs])
    return table + "".join(f"<div>{escape(limit)}</div>" for limit in report.valid_sizes)


def _output_rows(report: Report) -> list[tuple[str, ...]]:
    shapes = {blob.name: f"{blob.shape} {blob.dtype}" for blob in report.outputs}
    return [
        (
            e.name,
            shapes.get(e.name, ""),
            f"{e.error:.2g}",
            f"{e.tolerance:g}" if e.tolerance else "exact",
        )
        for e in report.errors
    ]


def _profile(times: Sequence[LayerTime]) -> str:
    tables = (
        f"<details{' open' * (by != 'layer')}><summary>By {by}</summary>"
        f"{_table((by.capitalize(), 'Time', 'Share'), rows)}</details>"
        for by, rows in rankings(times).items()
    )
    return f"<p>{escape(headline(times))}.</p>{''.join(tables)}"


def _table(headings: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    def row(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return (
        f"<table>{row(headings, 'th')}{''.join(row(r, 'td') for r in rows)}</table>" if rows else ""
    )


def _layer_sections(report: Report) -> list[tuple[str, str]]:
    if not (layers := report.layers):
        return []
    errors = _plot(layers, [layer.error for layer in layers], 1e-8, report.tolerance, "tolerance")
    ranges = _plot(layers, [layer.scale for layer in layers], 1e-6, _FP16_LARGEST, "fp16's largest")
    rows = [
        (
            n,
            r.name,
            r.kind,
            r.module,
            r.precision,
            "" if r.error is None else f"{r.error:.2g}",
            f"{r.scale:.3g}",
        )
        for n, r in enumerate(layers, 1)
    ]
    table = _table(("", "Layer", "Type", "Module", "Precision", "Error", "Largest value"), rows)
    return [
        (
            "Error by layer",
            "<p>ncnn on the CPU against PyTorch, on the example, as a share of each scale. "
            f"A cross is a layer that no tensor in PyTorch resembles.</p>{errors}",
        ),
        ("Value range by layer", f"<p>The largest finite magnitude.</p>{ranges}"),
        ("Layers", f"<details><summary>{len(layers)} layers</summary>{table}</details>"),
    ]


def _plot(
    layers: Sequence[LayerRecord],
    values: Sequence[float | None],
    least: float,
    limit: float,
    label: str,
) -> str:
    """Dots on a logarithmic scale. What is below `least` lies on the bottom line."""
    known = [max(value, least) for value in (*values, limit) if value is not None]
    low, high = math.floor(math.log10(min(known))), math.floor(math.log10(max(known))) + 1

    def y(value: float) -> float:
        share = (math.log10(max(value, least)) - low) / (high - low)
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP), 1)

    def x(place: int) -> float:
        return round(_LEFT + (place + 0.5) / len(layers) * (_WIDTH - _LEFT), 1)

    def rule(value: float, text: str, attributes: str, text_place: str) -> str:
        line = f'<line {attributes} x1="{_LEFT}" x2="{_WIDTH}" y1="{y(value)}" y2="{y(value)}"/>'
        return f'{line}<text text-anchor="end" y="{y(value)}" {text_place}>{text}</text>'

    powers = range(low, high + 1, math.ceil((high - low) / 8))
    parts = [rule(10.0**power, f"1e{power}", "", f'x="{_LEFT - 8}" dy="4"') for power in powers]
    parts.append(rule(limit, label, 'class="limit"', f'x="{_WIDTH}" dy="-5"'))
    for place in range(0, len(layers), math.ceil(len(layers) / 10)):
        parts.append(
            f'<text text-anchor="middle" x="{x(place)}" y="{_HEIGHT - 8}">{place + 1}</text>'
        )
    for place, (layer, value) in enumerate(zip(layers, values, strict=True)):
        about = f"{layer.name} ({layer.kind}) {layer.module}"
        if value is None:
            where = f'x="{x(place)}" y="{_TOP}" text-anchor="middle"'
            parts.append(f"<text {where}>&times;<title>{escape(about)}</title></text>")
        else:
            style = "over" if value > limit else ""
            where = f'class="{style}" cx="{x(place)}" cy="{y(value)}" r="3"'
            parts.append(f"<circle {where}><title>{escape(about)}: {value:.2g}</title></circle>")
    return f'<svg role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'
