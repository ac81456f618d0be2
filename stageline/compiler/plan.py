"""What the compiler is asked for, and the plain data that it answers with."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.compiler.views import View
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Phase, Shape, Value

if TYPE_CHECKING:
    from stageline.compiler.hyperparameters import Optimizer
    from stageline.compiler.reading.source import Source

KEY = "stageline/key"  # the feed that random masks are drawn from
NORM = "stageline/gradient_norm"  # the output of each update
GRADIENT = "Gradient___"

Formula = tuple[Any, ...]  # an operator and its operands


def grad(tensor: str | Tensor) -> str:
    """The name by which to fetch a micro-batch's share of the gradient of its update's loss."""
    if not isinstance(tensor, str | Tensor):
        raise Error(f"grad takes a tensor or its name, not {tensor!r}.")
    return GRADIENT + (tensor if isinstance(tensor, str) else tensor.name)


class Kind(enum.Enum):
    """How a backend runs a node."""

    VIEW = "view"  # it does not: readers use other strides
    LOOP = "loop"  # in a generated loop, with its neighbours
    TEMPLATE = "template"  # in a kernel written for this operator
    FOREIGN = "foreign"  # in ONNX Runtime


@dataclass(frozen=True)
class Lowering:
    """What a backend tells the compiler about itself."""

    rules: Sequence[Rules]  # rewrites towards operators that it runs
    kind: Callable[[Node], Kind]
    reads: Callable[[Node, int, View], bool]  # whether a template can read an input through these strides
    absorbs: Callable[[Node, Node], bool]  # whether a template can also do the one node that reads its result


@dataclass(frozen=True)
class Request:
    source: Source
    shapes: Mapping[str, Shape]  # of one micro-batch of each feed
    outputs: Sequence[str]
    gradients: Sequence[str]  # the tensors whose gradients are outputs too
    lowering: Lowering
    micro_batches: int = 1  # of an update, or of a whole run for inference
    devices: int | None = None
    schedule: str = "1f1b"
    loss: str | None = None
    optimizer: Optimizer | None = None
    trainable: Sequence[str] = ()
    reduction: str | None = None
    recompute: bool = False
    totals: bool = False  # whether to give only the scalar outputs, in a form that adds up over batches
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the feeds that decide a shape
    varying: Collection[str] = ()  # the feeds that would, but differ between micro-batches
    cuts: Mapping[str, int] | None = None  # an earlier plan's, to keep its placement


@dataclass(eq=False)
class Kernel:
    """Nodes that run as one call."""

    kind: Kind
    nodes: list[Node]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Extent:
    """A value's bytes in its device's arena. A stashed value has a slot for each micro-batch in flight."""

    offset: int
    slots: int = 1
    stride: int = 0

    def start(self, micro: int) -> int:
        return self.offset + micro % self.slots * self.stride


@dataclass(eq=False, repr=False)
class Program:
    """One phase of one stage."""

    stage: int
    phase: Phase
    device: int
    nodes: list[Node]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    views: dict[Value, View] = field(default_factory=dict)  # of the values that have no bytes of their own
    extents: dict[Value, Extent] = field(default_factory=dict)
    slots: int = 1

    def view(self, value: Value) -> View:
        return self.views.get(value) or View.of(value)

    def __repr__(self) -> str:
        return f"stage {self.stage} {self.phase.name.lower()}"


@dataclass(frozen=True)
class Load:
    """Copies a feed or a setting from the host."""

    program: Program
    micro: int
    value: Value


@dataclass(frozen=True)
class Recv:
    program: Program
    micro: int
    value: Value
    source: int


@dataclass(frozen=True)
class Run:
    program: Program
    micro: int


@dataclass(frozen=True)
class Send:
    """Never waits for the receiver."""

    program: Program
    micro: int
    value: Value
    target: int


@dataclass(frozen=True)
class Fetch:
    """Copies an output to the host."""

    program: Program
    micro: int
    value: Value
    name: str


Instruction = Load | Recv | Run | Send | Fetch


@dataclass(frozen=True)
class Device:
    """A device's instructions for one update, or for inference one run.

    No device starts on `update` until every device has finished `passes`, so a failure leaves no weight changed.
    """

    passes: list[Instruction]
    update: list[Instruction]
    variables: list[Value]
    stash_bytes: int = 0
    scratch_bytes: int = 0

    @property
    def instructions(self) -> list[Instruction]:
        return self.passes + self.update

    @property
    def arena_bytes(self) -> int:
        return self.stash_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Count:
    """What a mean in the loss divides by: max(count, floor) + offset. The prelude gives the count under `name`."""

    name: str
    floor: float = -float("inf")
    offset: float = 0.0


@dataclass(frozen=True)
class Bounds:
    """Where some indices must lie. The prelude gives their least and greatest under `name` + "/min" and "/max"."""

    name: str
    low: int
    high: int
    node: str
    feeds: tuple[str, ...]


@dataclass(frozen=True)
class Statistic:
    """A weight that keeps `momentum` of itself in each micro-batch, and takes the rest from the tensor `moment`."""

    weight: str
    moment: str
    momentum: float


@dataclass(eq=False)
class Plan:
    """Each pass fills in or rewrites a part."""

    graph: Graph
    cuts: dict[str, int] = field(default_factory=dict)  # the stage of each of the user's nodes, if we chose it
    reduction: str | None = None
    trained: list[str] = field(default_factory=list)
    statistics: list[Statistic] = field(default_factory=list)
    sparse: dict[str, int] = field(default_factory=dict)  # the rows of each such table that a micro-batch looks up
    formulas: dict[str, Formula] = field(default_factory=dict)  # of each scalar, if totals were asked for
    terms: list[str | float] = field(default_factory=list)  # that they number: outputs' names, or fixed counts
    groups: list[tuple[str, ...]] = field(default_factory=list)  # each set of the optimizer's globs that a weight has
    prelude: Plan | None = None  # runs on the host before the devices start, from the feeds alone
    counts: list[Count] = field(default_factory=list)
    bounds: list[Bounds] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
