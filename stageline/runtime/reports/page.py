"""A report as one HTML page, with its charts as SVG. It has no script, and every name from the model is escaped."""

from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape
from importlib import resources

import numpy as np

from stageline.compiler.lowering.instructions import format_instruction
from stageline.compiler.lowering.memory import padded, stashes
from stageline.compiler.lowering.simulation import Timeline
from stageline.compiler.plan import Instruction, Plan, Program, Run
from stageline.ir.graph import Phase
from stageline.ir.printing import format_bytes, format_seconds
from stageline.runtime.reports import text
from stageline.runtime.reports.figures import Figures

_WIDTH, _LEFT, _RIGHT = 1100, 70, 1020
_MOST_DEVICES = 32  # that are drawn
_COLOURS = {"forward": "forward", "backward": "backward", "weights": "weights' gradients", "update": "update"}
_HELD = {"resident": "weights, state and buffers", "stashes": "stashes", "scratch": "scratch"}


def render(report: Figures, plan: Plan, timelines: Mapping[str, Timeline]) -> str:
    count = len(plan.devices)
    shown = np.unique(np.linspace(0, count - 1, min(count, _MOST_DEVICES)).round()).astype(int).tolist()
    longest = max(timeline.seconds for timeline in timelines.values()) or 1.0
    titles = {"predicted": f"On {report.target} ({text.basis(report)})", "measured": "Measured on this machine"}
    used = {_colour(x) for device in shown for x in plan.devices[device].instructions}
    parts = [
        "<h1>Stageline plan</h1>",
        *(f"<p>{escape(line)}</p>" for line in (text.layout(report), text.timing(report))),
        f"<p>The charts show {len(shown)} of the {count:,} devices.</p>" * (len(shown) < count),
        "<h2>Schedule</h2>",
        _legend({key: label for key, label in (_COLOURS | {"transfer": "transfer"}).items() if key in used}),
        *(
            f"<h3>{escape(titles[kind])}</h3>{_schedule(report, plan, timeline, shown, longest)}"
            for kind, timeline in timelines.items()
        ),
        "<h2>Memory</h2>",
        f"<h3>In use over the step. {escape(titles['predicted'])}</h3>",
        _legend(_HELD),
        _memory(report, plan, timelines["predicted"], shown, longest),
        _table(text.devices(report)),
        "<h2>Stages</h2>",
        _table(text.stages(report)),
        "<h2>Layers</h2>",
        "<h3>Time for one micro-batch, in all passes</h3>",
        _layers(report),
    ]
    style = (resources.files(__package__) / "page.css").read_text("utf-8")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Stageline plan</title>'
    return "\n".join(['<!doctype html><html lang="en">', head, f"<style>{style}</style>", *parts, "</html>\n"])


def _colour(instruction: Instruction) -> str:
    phase = instruction.program.phase
    return "transfer" if not isinstance(instruction, Run) else phase.name.lower() if phase.repeats else "update"


def _schedule(report: Figures, plan: Plan, timeline: Timeline, shown: list[int], longest: float) -> str:
    height, scale, shapes = 30 if len(shown) <= 8 else 16, (_RIGHT - _LEFT) / longest, []
    for row, device in enumerate(shown):
        top = row * (height + 3)
        shapes += _lane(report, device, top, height)
        drawn = -1.0
        for instruction, (start, end) in zip(plan.devices[device].instructions, timeline.spans[device], strict=True):
            left, width = _LEFT + start * scale, (end - start) * scale
            if width > 0.5 or (isinstance(instruction, Run) and left > drawn + 0.5):  # the rest could not be seen
                title = escape(f"{format_instruction(instruction)}: {format_seconds(end - start)}")
                box = f'x="{left:.1f}" y="{top}" width="{max(width, 0.5):.1f}" height="{height}"'
                shapes.append(f'<rect class="{_colour(instruction)}" {box}><title>{title}</title></rect>')
                drawn = left
            if isinstance(instruction, Run) and instruction.program.phase.repeats:
                label = str(instruction.micro)
                where = f'x="{left + width / 2:.1f}" y="{top + height / 2 + 4}"'
                shapes += [f'<text class="micro" {where}>{label}</text>'] * (width > 2 + 7 * len(label))
    return _chart(shapes, len(shown) * (height + 3), longest, "The instructions of each device over time")


def _memory(report: Figures, plan: Plan, timeline: Timeline, shown: list[int], longest: float) -> str:
    height, scale, shapes = 70 if len(shown) <= 8 else 34, (_RIGHT - _LEFT) / longest, []
    reports = [*report.devices, *filter(None, [report.host])]
    ceiling = max(max(x.peak_bytes, min(x.budget_bytes or 0, 2 * x.peak_bytes)) for x in report.devices) or 1
    for row, device in enumerate(shown):
        top, own = row * (height + 6) + 2, reports[device]
        shapes += _lane(report, device, top, height)
        points, tall = list(_held(plan, device, timeline)), max(ceiling, own.peak_bytes)
        for depth, kind in reversed(list(enumerate(_HELD))):
            steps = (
                f"H{_LEFT + t * scale:.1f}V{top + height * (1 - sum(x[: depth + 1]) / tall):.1f}" for t, *x in points
            )
            outline = f"M{_LEFT},{top + height}{''.join(steps)}H{_LEFT + timeline.seconds * scale:.1f}V{top + height}Z"
            shapes.append(f'<path class="{kind}" d="{outline}"/>')
        shapes.append(f'<text x="{_RIGHT + 6}" y="{top + height / 2 + 4}">{format_bytes(own.peak_bytes)}</text>')
        if own.budget_bytes and own.budget_bytes <= tall:
            y = f"{top + height * (1 - own.budget_bytes / tall):.1f}"
            shapes.append(
                f'<line class="budget" x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"><title>budget</title></line>'
            )
    return _chart(shapes, len(shown) * (height + 6), longest, "The memory in use on each device over time")


def _held(plan: Plan, device: int, timeline: Timeline) -> Iterator[tuple[float, int, int, int]]:
    """From each moment on: the bytes that are always there, those of full stashes, and those of scratch space."""
    memory, filled, emptied = plan.devices[device].memory, Counter[Program](), Counter[Program]()
    for (first, last), values in stashes(x for x in plan.programs if x.device == device).items():
        filled[first] += sum(map(padded, values))
        emptied[last] += sum(map(padded, values))
    resident, stashed = memory.total - memory.arena, 0
    yield 0.0, resident, 0, 0
    for instruction, (start, end) in zip(plan.devices[device].instructions, timeline.spans[device], strict=True):
        if isinstance(instruction, Run) and instruction.program.phase is not Phase.BEGIN:
            stashed += filled[instruction.program]
            yield start, resident, stashed, instruction.program.scratch_bytes
            stashed -= emptied[instruction.program]
            yield end, resident, stashed, 0


def _lane(report: Figures, device: int, top: float, height: float) -> list[str]:
    name = text.device_name(report, device)
    return [
        f'<text x="0" y="{top + height / 2 + 4}">{name if name == "host" else f"device {name}"}</text>',
        f'<rect class="lane" x="{_LEFT}" y="{top}" width="{_RIGHT - _LEFT}" height="{height}"/>',
    ]


def _chart(shapes: list[str], height: float, seconds: float, label: str) -> str:
    unit = 10 ** np.floor(np.log10(seconds / 4))
    step = next(each * unit for each in (1, 2, 5, 10) if seconds / (each * unit) <= 9)
    for time in np.arange(0, seconds, step):
        x = f"{_LEFT + time / seconds * (_RIGHT - _LEFT):.1f}"
        shapes.append(f'<line x1="{x}" x2="{x}" y1="{height}" y2="{height + 5}"/>')
        shapes.append(
            f'<text x="{x}" y="{height + 17}" text-anchor="middle">{format_seconds(time) if time else 0}</text>'
        )
    box = f'viewBox="0 0 {_WIDTH} {height + 24}" role="img" aria-label="{label}"'
    return f'<div class="wide"><svg {box}>{"".join(shapes)}</svg></div>'


def _layers(report: Figures) -> str:
    kinds = {"predicted": text.basis(report).partition(",")[0]}
    kinds |= {} if report.measured_seconds is None else {"measured": "measured"}
    times = [[x.seconds, x.measured_seconds or 0.0][: len(kinds)] for x in report.layers]
    longest = max((time for each in times for time in each), default=1)
    rows = ["<tr><th>layer<th>stage" + "".join(f"<th>{label}" for label in kinds.values()) + f"<th>{_legend(kinds)}"]
    for layer, each in zip(report.layers, times, strict=True):
        bars = (
            f'<i class="{kind}" style="width:{time / longest:.1%}"></i>' for kind, time in zip(kinds, each, strict=True)
        )
        texts = text.one_line(layer.name), str(layer.stage), *map(format_seconds, each)
        cells = "".join(f"<td>{escape(cell)}" for cell in texts)
        rows.append(f'<tr>{cells}<td class="bars">{"".join(bars)}')
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'


def _legend(labels: Mapping[str, str]) -> str:
    keys = (f'<span><i class="{key}"></i>{escape(label)}</span>' for key, label in labels.items())
    return f'<div class="legend">{"".join(keys)}</div>'


def _table(rows: text.Table) -> str:
    lines = ("<tr>" + "".join(f"<{'td' if n else 'th'}>{escape(cell)}" for cell in row) for n, row in enumerate(rows))
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'
