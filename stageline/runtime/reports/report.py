"""A plan in the user's terms: what runs where, in how much memory, and for how long."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from stageline.compiler.lowering.cost import exchanged, kernel_work, priced, shares
from stageline.compiler.lowering.simulation import Timeline, predict, shared_bytes
from stageline.compiler.plan import Kind, Plan, Request, Run, Send, Share
from stageline.compiler.targets import Chip
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, atomic
from stageline.ir.graph import Node, Phase, Role, Value
from stageline.ir.operators import EXCHANGE
from stageline.ir.parts import PARTIAL, Split
from stageline.ir.sizes import Size, capacity
from stageline.runtime.reports import page, text, trace
from stageline.runtime.reports.figures import DeviceReport, Figures, LayerReport, StageReport
from stageline.runtime.worker import Stopwatch

_JSON_VERSION = 1
_RECENT = 4  # layers that may go on after others have begun. Later, as with a tied head, the name starts a new one.


class Report(Figures):
    """The figures, and the ways to show them."""

    def __str__(self) -> str:
        return text.describe(self)

    def to_json(self) -> str:
        public = {name: part for name, part in vars(self).items() if not name.startswith("_")}
        return json.dumps({"version": _JSON_VERSION, "idle_share": self.idle_share, **public}, default=asdict, indent=2)

    def write_html(self, path: PathLike) -> None:
        """One page that needs no other file."""
        _write(path, page.render(self, self._plan, self._timelines))

    def write_trace(self, path: PathLike) -> None:
        """The predicted step and any measured one, for Perfetto."""
        _write(path, trace.render(self, self._plan, self._timelines, self._stopwatch))


def _capacities(plan: Plan) -> dict[str, int]:
    sizes = (size for shape in plan.shapes.values() for size in shape if isinstance(size, Size))
    return {str(size): capacity(size) for size in sizes if size.axis is not None}


def _write(path: PathLike, content: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(content, "utf-8", "backslashreplace")


def make_report(plan: Plan, request: Request, backend: str, compiles: int, watch: Stopwatch | None = None) -> Report:
    source, target, training = request.source, request.target, plan.reduction is not None
    predicted = predict(plan, target)
    if not math.isfinite(predicted.seconds):
        raise Error(f"A step would never end on the target {target.name!r}. Check its figures.")
    timelines = {"predicted": predicted} | ({"measured": _measured(plan, watch)} if watch else {})
    layers = _layers(plan, source, plan.chips_of(target), watch)
    devices = [_device(plan, number, predicted) for number in range(len(plan.devices))]
    kernels = [x for each in filter(None, (plan, plan.prelude)) for program in each.programs for x in program.kernels]
    return Report(
        backend=backend,
        precision=request.precision.name,
        target=target.name,
        estimate=not target.measured,
        schedule=plan.layout.schedule if training else None,
        reduction=plan.reduction,
        replicas=plan.replicas,
        micro_batches=plan.micro_batches,
        pieces=bool(plan.pieces),
        offloaded=tuple(sorted(plan.layout.offloaded)) if plan.host is not None else (),
        step_seconds=predicted.seconds,
        measured_seconds=timelines["measured"].seconds if watch else None,
        trainable=tuple(plan.trained),
        splits=_splits(plan),
        exchanges=dict(Counter(filter(None, (_exchange_kind(x) for x in plan.graph.nodes if x.place.phase.repeats)))),
        stages=_stages(plan, layers),
        devices=tuple(devices[: plan.host]),
        host=None if plan.host is None else devices[plan.host],
        layers=layers,
        fallbacks=dict(Counter(node.op for kernel in kernels if kernel.kind is Kind.FOREIGN for node in kernel.nodes)),
        aliases={name: others[0] for name, others in source.aliases.items() if others[0] != name},
        repairs=tuple(source.notes),
        warnings=tuple(request.warnings if training else ()),
        compiles=compiles,
        _plan=plan,
        _timelines=timelines,
        _stopwatch=watch,
        padding=plan.padding,
        capacities=_capacities(plan),
    )


def _measured(plan: Plan, watch: Stopwatch) -> Timeline:
    """The last step, from the moment at which the host began it."""
    counts = [len(device.instructions) for device in plan.devices]
    spans = [watch.instructions[n][len(watch.instructions[n]) - count :] for n, count in enumerate(counts)]
    began = min(each[0][0] for each in spans if each) - watch.prelude
    spans = [[(start - began, end - began) for start, end in each] for each in spans]
    return Timeline(spans, max(each[-1][1] for each in spans if each), began)


def _device(plan: Plan, number: int, timeline: Timeline) -> DeviceReport:
    device, budget = plan.devices[number], plan.chips[number].memory
    sent = sum(x.value.nbytes for x in device.instructions if isinstance(x, Send) and x.target != number)
    sent += sum(shared_bytes(x, plan.replicas) for x in device.instructions if isinstance(x, Share))
    runs = (x.program for x in device.instructions if isinstance(x, Run) and plan.axes)
    sent += sum(exchanged(node)[0] for program in runs for node in program.nodes if node.op == EXCHANGE)
    mesh = dict(zip(plan.axes, plan.meshes[number], strict=True))
    idle = 1 - timeline.busy(plan, number) / timeline.seconds if timeline.seconds else 0.0
    return DeviceReport(
        device.memory.total, device.memory, int(budget) if budget < math.inf else None, sent, idle, mesh
    )


def _splits(plan: Plan) -> dict[str, dict[str, int]]:
    weights = {
        x.name: x.parts for device in plan.devices[: plan.host] for x in device.variables if x.role is Role.WEIGHT
    }
    pairs = {name: zip(plan.axes, parts.sharings, strict=True) for name, parts in weights.items() if parts}
    found = {name: {axis: x.dim for axis, x in each if isinstance(x, Split)} for name, each in pairs.items()}
    return {name: dims for name, dims in found.items() if dims}


def _exchange_kind(node: Node) -> str | None:
    """None if the node sends nothing."""
    if node.op != EXCHANGE or not exchanged(node)[1]:
        return None
    kinds = ("all-reduce", "reduce-scatter") if node.attrs["source"] == PARTIAL else ("all-gather", "all-to-all")
    return kinds[isinstance(node.attrs["target"], Split)]


def _stages(plan: Plan, layers: tuple[LayerReport, ...]) -> tuple[StageReport, ...]:
    read: dict[int, dict[Value, None]] = defaultdict(dict)
    for program in (program for program in plan.programs if program.phase is Phase.FORWARD):
        read[program.stage] |= dict.fromkeys(x for x in program.inputs if x.role is Role.WEIGHT)
    seconds: dict[int, float] = defaultdict(float)
    for layer in layers:
        seconds[layer.stage] += layer.seconds
    return tuple(
        StageReport(
            device, tuple(x.name for x in read[n]), sum(x.size for x in read[n]), n in plan.recomputed, seconds[n]
        )
        for n, device in enumerate(plan.passing)
    )


def _layers(plan: Plan, source: Source, chips: list[Chip], watch: Stopwatch | None) -> tuple[LayerReport, ...]:
    """A node belongs to the layer of the weight that it reads, or else to that of its largest input."""
    rows: list[list[Any]] = []
    row_of: dict[tuple[int, str], list[Any]] = {}
    layer_of: dict[Value, str] = {}
    for node in (node for node in plan.graph.nodes if node.place.phase is Phase.FORWARD):
        weight = next((x.name for x in node.operands if x.role is Role.WEIGHT), None)
        known = [x for x in reversed(node.operands) if x in layer_of]
        name = layer_of[max(known, key=lambda x: x.size)] if known else rows[-1][0] if rows else "inputs"
        name = _layer_name(source.aliases.get(weight, [weight])[0]) if weight else name
        layer_of |= dict.fromkeys(node.outputs, name)
        row = next((row for row in reversed(rows[-_RECENT:]) if row[:2] == [name, node.stage]), None)
        if row is None:
            rows.append(row := [name, node.stage, 0.0, 0.0 if watch else None])
        row_of.setdefault((node.stage, node.name), row)
    last = {row[1]: row for row in rows}
    for program in (program for program in plan.programs if program.phase.repeats and program.stage in last):
        for kernel in program.kernels:
            seconds = priced(kernel_work(kernel, program), chips[program.device])
            spans = watch.kernels[kernel][-plan.micro_batches :] if watch else []
            for name, share in shares(kernel, chips[program.device]).items():
                row = row_of.get((program.stage, name), last[program.stage])
                row[2] += share * seconds
                if spans:
                    row[3] += share * sum(end - start for start, end in spans) / len(spans)
    return tuple(LayerReport(*row) for row in rows if row[2])


def _layer_name(weight: str) -> str:
    """Up to the end of the first part that has a number, or else without the last part."""
    found = re.match(r"[^\d]*\d[^/.]*(?=[/.])", weight) or re.match(r".+(?=[/.][^/.]*$)", weight)
    return "/".join((found[0] if found else weight).split("/")[: None if found and found[0][-1].isdigit() else 2])
