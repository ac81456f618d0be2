"""A plan in the user's terms: what runs where, and in how much memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stageline.compiler.cost import cost
from stageline.compiler.plan import Kind, Plan
from stageline.compiler.reading.source import Source
from stageline.ir.graph import Phase, Role
from stageline.ir.printing import format_bytes


@dataclass(frozen=True)
class StageReport:
    device: int
    weights: tuple[str, ...]
    parameters: int
    work: float  # its estimated share of the forward and backward passes


@dataclass(frozen=True)
class DeviceReport:
    weight_bytes: int
    state_bytes: int  # gradients and optimizer state
    stash_bytes: int
    scratch_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.stash_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Report:
    backend: str
    schedule: str
    reduction: str | None
    trainable: tuple[str, ...]
    stages: tuple[StageReport, ...]
    devices: tuple[DeviceReport, ...]
    fallbacks: dict[str, int]  # operators that ONNX Runtime runs, and how many of each
    aliases: dict[str, str]  # a readable name for each weight that has none
    repairs: tuple[str, ...]  # what was undone of an exporter's work
    warnings: tuple[str, ...]  # what could not be
    compiles: int  # of plans, in the session's life

    def __str__(self) -> str:
        summary = (
            f"{_count(len(self.stages), 'stage')} on {_count(len(self.devices), 'device')}, {self.backend} backend"
        )
        if self.reduction:
            summary += f", {self.schedule} schedule, {self.reduction} reduction"
            summary += f", training {_count(len(self.trainable), 'weight')}"
        stages = [("stage", "device", "parameters", "work (estimate)", "weights")] + [
            (
                str(number),
                str(stage.device),
                f"{stage.parameters:,}",
                f"{stage.work:.0%}",
                _span([self.aliases.get(name, name) for name in stage.weights]),
            )
            for number, stage in enumerate(self.stages)
        ]
        devices = [("device", "weights", "gradients, state", "stashes", "scratch", "total")] + [
            (
                str(number),
                *map(format_bytes, (x.weight_bytes, x.state_bytes, x.stash_bytes, x.scratch_bytes, x.total_bytes)),
            )
            for number, x in enumerate(self.devices)
        ]
        parts = [summary, _table(stages), _table(devices)]
        if self.fallbacks and self.backend != "onnxruntime":
            parts.append("On ONNX Runtime: " + ", ".join(f"{count} {op}" for op, count in self.fallbacks.items()))
        parts += [*self.repairs, *self.warnings]
        return "\n\n".join(parts)


def make_report(plan: Plan, backend: str, schedule: str, source: Source, compiles: int) -> Report:
    passes = [program for program in plan.programs if program.phase.repeats]
    work = [
        sum(cost(node) for p in passes if p.stage == stage for node in p.nodes)
        for stage in range(len(plan.graph.devices))
    ]
    stages = []
    for stage, device in enumerate(plan.graph.devices):
        used = {x for p in passes if (p.stage, p.phase) == (stage, Phase.FORWARD) for x in p.inputs}
        weights = [value for value in plan.graph.inputs_with(Role.WEIGHT) if value in used]
        names, share = tuple(value.name for value in weights), work[stage] / (sum(work) or 1)
        stages.append(StageReport(device, names, sum(value.size for value in weights), share))
    devices = []
    for each in plan.devices:
        weight, state = (sum(x.nbytes for x in each.variables if x.role is role) for role in (Role.WEIGHT, Role.STATE))
        devices.append(DeviceReport(weight, state, each.stash_bytes, each.scratch_bytes))
    programs = plan.programs + (plan.prelude.programs if plan.prelude else [])
    foreign = Counter(
        node.op for p in programs for kernel in p.kernels if kernel.kind is Kind.FOREIGN for node in kernel.nodes
    )
    layout = tuple(plan.trained), tuple(stages), tuple(devices)
    aliases = {name: others[0] for name, others in source.aliases.items() if others[0] != name}
    told = tuple(source.notes), tuple(source.warnings if plan.reduction else ())
    return Report(backend, schedule, plan.reduction, *layout, dict(foreign), aliases, *told, compiles)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _span(names: Sequence[str]) -> str:
    """The first and last name, cut to their outer scopes."""
    scopes = list(dict.fromkeys("/".join(name.split("/")[:-1][:3]) or name for name in names))
    return ", ".join(scopes) if len(scopes) < 3 else f"{scopes[0]} ... {scopes[-1]}"


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
