"""report.html: a run's scores, curves and worst confusions. It has no script, and all text from the data is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources

from stageline.data.text import encodable
from stageline.train.fine_tuning.curves import Curves

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 230, 50, 505, 10, 195
_COLOURS = {"training": "var(--forward)", "held out": "var(--backward)"}
_STYLE = """
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 0 2rem; }
svg { min-width: 0; } svg text { font-size: 13px; }
table { width: auto; min-width: 40%; } td { white-space: normal; overflow-wrap: anywhere; }
"""


def report_page(model: str, facts: Sequence[str], curves: Curves, confusions: Sequence[tuple[str, str, int]]) -> str:
    scores = [(name, _number(curves.before.get(name)), _number(after)) for name, after in curves.after.items()]
    charts = []
    for name in curves.after:
        held_out = [(step, each[name]) for step, each in curves.held_out if name in each]
        charts.append(_chart(name, ({"training": curves.training} if name == "loss" else {}) | {"held out": held_out}))
    parts = [
        f"<h1>Tuning {escape(model)}</h1>",
        *(f"<p>{escape(fact)}</p>" for fact in facts),
        "<h2>Scores</h2>",
        _table(("Score", "Before", "After"), scores),
        f'<h2>Curves</h2><div class="charts">{"".join(charts)}</div>',
    ]
    if confusions:
        parts += ["<h2>Worst confusions</h2>", _table(("Right label", "Predicted", "Times"), confusions)]
    style = (resources.files("stageline.runtime.reports") / "page.css").read_text() + _STYLE
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Stageline report</title>'
    body = "\n".join(parts)
    return encodable(f'<!doctype html>\n<html lang="en">{head}<style>{style}</style>\n<body>{body}</body></html>\n')


def _number(score: float | None) -> str:
    return "" if score is None else f"{score:.4g}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows]
    return "<table><tr>" + "</tr><tr>".join(["".join(f"<th>{x}</th>" for x in titles), *lines]) + "</tr></table>"


def _chart(title: str, lines: Mapping[str, Points]) -> str:
    if not (points := [point for line in lines.values() for point in line]):
        return ""
    steps, values = (
        _ticks(0, max(4, *(x for x, _ in points))),
        _ticks(min(y for _, y in points), max(y for _, y in points)),
    )

    def across(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def up(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - values[0]) / (values[-1] - values[0]), 1)

    marks = [f'<text x="{across(x)}" y="{_BOTTOM + 16}" text-anchor="middle">{x:g}</text>' for x in steps]
    marks.append(f'<text x="{_RIGHT}" y="{_HEIGHT - 3}" text-anchor="end">updates</text>')
    for y in values:
        marks.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{up(y)}" y2="{up(y)}"/>')
        marks.append(f'<text x="{_LEFT - 6}" y="{up(y) + 4}" text-anchor="end">{y:g}</text>')
    for name, line in lines.items():
        path = " ".join(f"{across(x)},{up(y)}" for x, y in line)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{_COLOURS[name]}" stroke-width="1.5"/>')
        if name == "held out":
            marks += [f'<circle cx="{across(x)}" cy="{up(y)}" r="3" fill="{_COLOURS[name]}"/>' for x, y in line]
    legend = "".join(f'<span><i style="background: {_COLOURS[name]}"></i>{name}</span>' for name in lines)
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(marks)}</svg>'
    return f'<div><h3>{escape(title)}</h3><div class="legend">{legend}</div>{picture}</div>'


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from below the one to above the other."""
    span = max(high - low, 1e-3 * abs(high)) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
