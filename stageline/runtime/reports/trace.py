"""A report in the Trace Event format, which Perfetto opens: a process for each step, a thread for each device."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stageline.compiler.lowering.instructions import format_instruction
from stageline.compiler.lowering.simulation import Span, Timeline
from stageline.compiler.plan import Plan, Run
from stageline.runtime.reports import text
from stageline.runtime.reports.figures import Figures
from stageline.runtime.worker import Stopwatch


def render(report: Figures, plan: Plan, timelines: Mapping[str, Timeline], watch: Stopwatch | None) -> str:
    events: list[dict[str, Any]] = []
    for process, (kind, timeline) in enumerate(timelines.items(), start=1):
        title = "measured" if kind == "measured" else f"{report.target}: {text.basis(report)}"
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for device in range(len(plan.devices)):
            where, label = {"pid": process, "tid": device + 1}, f"device {text.device_name(report, device)}"
            events.append({"ph": "M", "name": "thread_name", "args": {"name": label}, **where})
            for name, category, (start, end) in _slices(plan, device, timeline, watch if kind == "measured" else None):
                times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
                events.append({"ph": "X", "name": name, "cat": category, **times, **where})
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events})


def _slices(plan: Plan, device: int, timeline: Timeline, watch: Stopwatch | None) -> Iterator[tuple[str, str, Span]]:
    for instruction, span in zip(plan.devices[device].instructions, timeline.spans[device], strict=True):
        program = instruction.program
        category = program.phase.name if isinstance(instruction, Run) else type(instruction).__name__
        yield format_instruction(instruction), category.lower(), span
        if watch and isinstance(instruction, Run) and not program.replica:
            position = instruction.micro - plan.micro_batches if program.phase.repeats else -1
            for kernel in program.kernels:
                start, end = (time - timeline.began for time in watch.kernels[kernel][position])
                yield f"{kernel.nodes[0].name} ({kernel.nodes[0].op})", "kernel", (start, end)
