"""The figures of a report, which its text, its page and its trace show."""

from dataclasses import dataclass, field

from stageline.compiler.lowering.simulation import Timeline
from stageline.compiler.plan import Memory, Plan
from stageline.runtime.worker import Stopwatch


@dataclass(frozen=True)
class StageReport:
    device: int
    weights: tuple[str, ...]
    parameters: int
    recomputes: bool
    seconds: float  # predicted, for one micro-batch


@dataclass(frozen=True)
class DeviceReport:
    peak_bytes: int
    memory: Memory  # the same, by kind
    budget_bytes: int | None
    sent_bytes: int  # in a step
    idle_share: float
    mesh: dict[str, int]  # the figures above are those of each of its shards


@dataclass(frozen=True)
class LayerReport:
    name: str
    stage: int
    seconds: float  # predicted, for one micro-batch
    measured_seconds: float | None


@dataclass(frozen=True, eq=False)
class Figures:
    """A step is an update, or for inference a run. docs/planning.md describes each field."""

    backend: str
    precision: str
    target: str
    estimate: bool  # whether the target's figures are assumed, not measured
    schedule: str | None
    reduction: str | None
    replicas: int
    micro_batches: int  # of each
    pieces: bool
    offloaded: tuple[str, ...]
    step_seconds: float
    measured_seconds: float | None
    trainable: tuple[str, ...]
    splits: dict[str, dict[str, int]]  # for each weight that is split, its dimension along each axis of the mesh
    exchanges: dict[str, int]  # how many of each kind the shards make for a micro-batch
    stages: tuple[StageReport, ...]
    devices: tuple[DeviceReport, ...]
    host: DeviceReport | None
    layers: tuple[LayerReport, ...]
    fallbacks: dict[str, int]  # operators that ONNX Runtime runs, and how many of each
    aliases: dict[str, str]  # a readable name for each weight that has none
    repairs: tuple[str, ...]  # what was undone of an exporter's work
    warnings: tuple[str, ...]  # what could not be
    compiles: int  # of plans, in the session's life
    _plan: Plan = field(repr=False)
    _timelines: dict[str, Timeline] = field(repr=False)
    _stopwatch: Stopwatch | None = field(repr=False)
    padding: str = ""  # whether it is skipped, and if not why, for a model that has some
    capacities: dict[str, int] = field(default_factory=dict)  # of the feeds' open axes. All figures are for these.

    @property
    def idle_share(self) -> float:
        return sum(device.idle_share for device in self.devices) / len(self.devices)
