"""A report as text."""

from collections.abc import Sequence

from stageline.ir.errors import printable
from stageline.ir.printing import format_bytes, format_seconds
from stageline.runtime.reports.figures import DeviceReport, Figures

Table = Sequence[tuple[str, ...]]  # the first row is the heading
_MOST_ROWS = 64
_OFFLOADED = {"optimizer": "the optimizer's state", "embeddings": "the embeddings"}


def one_line(text: str) -> str:
    """Names come from the model, and must neither steer a terminal nor pass for lines of ours."""
    return printable(text).replace("\n", "\\n")


def describe(report: Figures) -> str:
    parts = [layout(report), _aligned(stages(report)), _aligned(devices(report)), timing(report)]
    if report.fallbacks and report.backend != "onnxruntime":
        parts.append("On ONNX Runtime: " + ", ".join(f"{n} {one_line(op)}" for op, n in report.fallbacks.items()))
    return "\n\n".join([*parts, *map(one_line, (*report.repairs, *report.warnings))])


def layout(report: Figures) -> str:
    summary = f"{_count(len(report.stages), 'stage')} on {_count(len(report.devices), 'device')}"
    summary += f", in each of {report.replicas:,} replicas" * (report.replicas > 1) + f", {report.backend} backend"
    summary += f", products in {report.precision}" * (report.precision != "float32")
    if report.reduction:
        summary += f", {report.schedule} schedule, {report.reduction} reduction"
        summary += f", training {_count(len(report.trainable), 'weight')}"
    summary += _meshes(report)
    summary += "\nWide products and their losses take a few rows at a time." * report.pieces
    summary += f"\nPadding is {one_line(report.padding)}." * bool(report.padding)
    sizes = ", ".join(f"{one_line(name)} {size:,}" for name, size in report.capacities.items())
    summary += f"\nIt serves every size up to {sizes}, and the figures below are for those." * bool(sizes)
    summary += f"\nThe session has compiled {report.compiles} plans." * (report.compiles > 1)
    kept = " and ".join(_OFFLOADED[name] for name in report.offloaded)
    return summary + f"\nThe host keeps {kept}." * bool(kept)


def _meshes(report: Figures) -> str:
    meshes = [" x ".join(f"{size} {one_line(axis)}" for axis, size in x.mesh.items()) for x in report.devices]
    if not any(meshes):
        return ""
    shapes = f"Each device is a mesh of {meshes[0]}" if len(set(meshes)) == 1 else f"The meshes are {', '.join(meshes)}"
    exchanges = ", ".join(_count(count, kind) for kind, count in report.exchanges.items()) or "no exchange"
    return (
        f"\n{shapes} shards, and the figures below are one shard's."
        f"\nSplit: {_count(len(report.splits), 'weight')}. A micro-batch takes {exchanges}."
    )


def timing(report: Figures) -> str:
    batches = f"{report.micro_batches:,} micro-batch{'es' * (report.micro_batches > 1)}"
    batches += " on each replica" * (report.replicas > 1)
    line = f"A step of {batches} takes {format_seconds(report.step_seconds)} on {one_line(report.target)}"
    line += f" ({basis(report)}), and devices are idle for {report.idle_share:.0%} of it."
    if report.measured_seconds is not None:
        line += f" Measured on this machine, it took {format_seconds(report.measured_seconds)}."
    return line


def basis(report: Figures) -> str:
    return "estimate, from figures that were not measured" if report.estimate else "predicted"


def stages(report: Figures) -> Table:
    time = f"time ({basis(report).partition(',')[0]})"
    return [("stage", "device", "parameters", time, "recomputes", "weights")] + [
        (
            str(number),
            device_name(report, stage.device),
            f"{stage.parameters:,}",
            format_seconds(stage.seconds),
            "yes" if stage.recomputes else "no",
            one_line(_span([report.aliases.get(name, name) for name in stage.weights])),
        )
        for number, stage in enumerate(report.stages)
    ]


def device_name(report: Figures, number: int) -> str:
    return str(number) if number < len(report.devices) else "host"


def devices(report: Figures) -> Table:
    everyone = [*report.devices, *filter(None, [report.host])]
    kinds = [kind for kind in vars(everyone[0].memory) if any(getattr(x.memory, kind) for x in everyone)]

    def row(number: int, x: DeviceReport) -> tuple[str, ...]:
        sizes = (format_bytes(getattr(x.memory, kind)) for kind in kinds)
        peak = format_bytes(x.peak_bytes) + (f" of {format_bytes(x.budget_bytes)}" if x.budget_bytes else "")
        return device_name(report, number), *sizes, peak, format_bytes(x.sent_bytes), f"{x.idle_share:.0%}"

    peak = "peak (estimate)" if report.estimate and report.target != "cpu" else "peak"
    return [("device", *kinds, peak, "sends", "idle"), *(row(*each) for each in enumerate(everyone))]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _span(names: Sequence[str]) -> str:
    """The first and last name, cut to their outer scopes."""
    scopes = list(dict.fromkeys("/".join(name.split("/")[:-1][:3]) or name for name in names))
    return ", ".join(scopes) if len(scopes) < 3 else f"{scopes[0]} ... {scopes[-1]}"


def _aligned(rows: Table) -> str:
    if len(rows) > _MOST_ROWS + 2:
        rows = [*rows[: _MOST_ROWS // 2], ("...",) * len(rows[0]), *rows[-_MOST_ROWS // 2 :]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
