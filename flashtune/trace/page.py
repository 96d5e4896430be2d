"""A trace's report as one page that needs no other file and runs no script."""

import math
import shlex
from collections.abc import Iterable
from html import escape
from typing import Any

from . import wording
from .wording import Report

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 720, 360, 64, 48, 16
_MOST_POINTS = 24
_STYLE = """
:root { color-scheme: light dark; --accent: #d1453b; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin-top: 2rem } li { margin-bottom: .6rem }
h1, p, li, td small { overflow-wrap: anywhere } small { display: block; opacity: .7; font-size: .87em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; min-width: 44rem }
th, td { padding: .4rem .6rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
:is(th, td):nth-child(n+4):nth-child(-n+7) { text-align: right; font-variant-numeric: tabular-nums }
svg { width: 100%; max-width: 720px; fill: currentColor; font-size: 12px; text-anchor: middle }
line { stroke: var(--line) } polyline { fill: none; stroke: currentColor; stroke-width: 2 }
circle { fill: var(--accent) } circle + text { fill: white; font-size: 11px; pointer-events: none }
"""


def _decades(values: Iterable[float]) -> range:
    powers = [math.log10(value) for value in values]
    return range(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1) + 1)


def _roofline(card: str, ceilings: dict[str, float], shapes: list[dict[str, Any]]) -> str:
    points = [(n, shape) for n, shape in enumerate(shapes, 1) if shape["device"] == card and shape["tflops"]]
    points, peak, read = points[:_MOST_POINTS], ceilings["matmul_tflops"], ceilings["read_gbs"] / 1e3
    across = _decades([peak / read, *(shape["flops_per_byte"] for _, shape in points)])
    up = _decades([peak, read * 10 ** across[0], *(shape["tflops"] for _, shape in points)])
    right, floor = _WIDTH - 2 * _MARGIN, _HEIGHT - _BOTTOM

    def x(value: float) -> int:
        return round(_LEFT + (math.log10(value) - across[0]) / (len(across) - 1) * (right - _LEFT))

    def y(value: float) -> int:
        return round(floor - (math.log10(value) - up[0]) / (len(up) - 1) * (floor - _MARGIN))

    parts = []
    for value in (10.0**power for power in across):
        parts.append(f'<line x1="{x(value)}" x2="{x(value)}" y1="{_MARGIN}" y2="{floor}"/>')
        parts.append(f'<text x="{x(value)}" y="{floor + 18}">{value:,g}</text>')
    for value in (10.0**power for power in up):
        parts.append(f'<line x1="{_LEFT}" x2="{right}" y1="{y(value)}" y2="{y(value)}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:,g}</text>')
    corners = (f"{x(at)},{y(min(read * at, peak))}" for at in (10.0 ** across[0], peak / read, 10.0 ** across[-1]))
    parts.append(f'<polyline points="{" ".join(corners)}"/>')
    for number, shape in reversed(points):
        at_x, at_y, title = x(shape["flops_per_byte"]), y(shape["tflops"]), escape(shape["case"])
        parts.append(f'<circle cx="{at_x}" cy="{at_y}" r="9"><title>{title}</title></circle>')
        parts.append(f'<text x="{at_x}" y="{at_y + 4}">{number}</text>')
    parts.append(f'<text x="{(_LEFT + right) // 2}" y="{_HEIGHT - 8}">FLOPs per byte</text>')
    parts.append(f'<text transform="translate(12 {floor // 2}) rotate(-90)">TFLOP/s</text>')
    heading = f"<h2>Roofline of {escape(card)}</h2><p>As measured: {read:.2f} TB/s and {peak:,.0f} TFLOP/s.</p>"
    return f'{heading}<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="roofline">{"".join(parts)}</svg>'


def _table(shapes: list[dict[str, Any]]) -> str:
    rows = ["".join(f"<th>{header}</th>" for header in wording.HEADERS)]
    for number, shape in enumerate(shapes, 1):
        cells = [escape(cell) for cell in wording.cells(number, shape)]
        cells[1] += "".join(f"<small>{escape(note)}</small>" for note in wording.notes(shape))
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    return f'<h2>Shapes</h2><div class="wide"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def page(report: Report, command: list[str]) -> str:
    line = escape(shlex.join(command))
    parts = [f"<h1>{escape(wording.headline(report))}</h1><p><code>{line}</code></p>"]
    if report["shapes"]:
        items = "".join(
            f"<li>{escape(advice['text'])}<small>{escape(wording.advice_detail(advice, report['steps']))}</small></li>"
            for advice in report["advice"]
        )
        parts.append("<h2>Advice</h2>" + (f"<ol>{items}</ol>" if items else f"<p>{wording.without_advice(report)}</p>"))
        parts.append(_table(report["shapes"]))
    parts += [_roofline(card, ceilings, report["shapes"]) for card, ceilings in report["ceilings"].items()]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>flashtune: {line}</title>'
    return "\n".join(['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style>", *parts, "</html>\n"])
