"""What the compiler is asked for, and the plain data that it answers with."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.compiler.feed_values import FeedValues
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.targets import TYPICAL_CPU, Chip, Target
from stageline.compiler.views import View
from stageline.frontend.source import Source
from stageline.ir.dtypes import FLOAT32
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Phase, Shape, Value
from stageline.ir.meshes import Constraints, Mesh
from stageline.ir.parts import Parts
from stageline.ir.sizes import OpenAxes
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

KEY = "stageline/key"  # the feed that random masks are drawn from
NORM = "stageline/gradient_norm"  # the output of each update
GRADIENT = "Gradient___"


def coordinate_name(axis: int) -> str:
    """The setting that tells a shard where it is along an axis of its mesh."""
    return f"stageline/shard{axis}"


Step = tuple[Any, ...]  # an operator or a kind of leaf, the numbers of earlier steps, and any settings
Formula = tuple[Step, ...]  # the last gives the result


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
    EXCHANGE = "exchange"  # it does not: the worker does, with the other shards


@dataclass(frozen=True)
class Lowering:
    """What a backend tells the compiler about itself."""

    rules: Sequence[Rules]  # rewrites towards operators that it runs
    kind: Callable[[Node], Kind]
    reads: Callable[[Node, int, View], bool]  # whether a template can read an input through these strides
    absorbs: Callable[[Node, Node], bool]  # whether a template can also do the one node that reads its result
    workspace: Callable[[Kernel], int] = lambda kernel: 0  # no fewer bytes than each of a kernel's threads needs
    takes_half_floats: Callable[[Node], bool] = lambda product: False
    prepare: Callable[[Graph], None] = lambda graph: None  # a rewrite of several nodes together, before the rules
    # Whether a template that does these nodes can go on with one more, whose other inputs are dense.
    finishes: Callable[[Sequence[Node], Node], bool] = lambda nodes, node: False
    takes_channels_last: bool = False  # whether it has kernels for the operators in `ops/convolution.py`
    takes_open_sizes: bool = False
    takes_packed_rows: bool = False  # whether its attention does
    takes_windows: bool = False  # likewise. Otherwise a window becomes a bias.
    fills_rows: bool = (
        False  # whether each number of live rows costs it so much that they are filled up to one of a few
    )
    overwrites: bool = False  # whether it runs an Accumulate that `overwrites`
    panel_width: Callable[[], int] | None = None  # if its products read weights that are stored in `Panels`


OPTIMIZER, EMBEDDINGS = OFFLOADS = ("optimizer", "embeddings")  # what the host can keep
AUTO = "auto"
PADDINGS = ("skip", "compute")
REPLICAS, SHARDS = "replicas", "shards"


@dataclass(frozen=True)
class Layout:
    """Every choice that the planner makes. None of them changes a result."""

    cuts: Mapping[str, int] = field(default_factory=dict)  # the stage of the user's nodes; others follow their inputs
    devices: tuple[int, ...] = (0,)  # of each stage
    schedule: str = "1f1b"
    recomputed: frozenset[int] = frozenset()  # stages
    pieces: bool = False  # whether wide products and their losses take a few rows at a time
    offloaded: frozenset[str] = frozenset()
    annotated: bool = False  # whether the cuts are the model's own
    replicas: int = 1
    meshes: Sequence[Mesh] = ()


@dataclass(frozen=True)
class Request:
    source: Source
    shapes: Mapping[str, Shape]  # of one micro-batch of each feed
    outputs: Sequence[str]
    gradients: Sequence[str]  # the tensors whose gradients are outputs too
    lowering: Lowering
    micro_batches: int = 1  # of each replica in an update, or in a whole run for inference
    shard_optimizer: bool = False  # whether each weight's state is kept by one replica
    devices: int | str | None = None  # or AUTO
    schedule: str = "1f1b"  # or AUTO
    loss: str | None = None
    optimizer: Optimizer | None = None
    trainable: Sequence[str] = ()
    warnings: Sequence[str] = ()  # of how training may differ from what the model's author would expect
    reduction: str | None = None
    precision: np.dtype = FLOAT32  # of products
    recompute: bool | None = None  # here and in `offload`, None leaves it to the planner
    checkpoints: Collection[str] = ()  # tensors that a recomputing stage keeps
    offload: frozenset[str] | None = None
    target: Target = TYPICAL_CPU
    held_here: bool = False  # whether the plan is to run in this machine's memory
    constraints: Constraints = Constraints()
    choices: frozenset[str] = frozenset()  # of REPLICAS and SHARDS, those that are left to the planner
    totals: bool = False  # whether to give only the scalar outputs, in a form that adds up over batches
    values: FeedValues = field(default_factory=FeedValues)  # of the feeds that decide a shape
    earlier: Layout | None = None  # to keep weights where they are
    open: OpenAxes | None = None  # those that `shapes` has
    padding: str | None = None  # one of PADDINGS. By default it is skipped where no result reads it.
    serves_only: bool = False  # whether it is for a session that has no optimizer
    packs: bool = False  # whether this very build may skip rows
    rehearses: bool = False  # whether, with no optimizer, it is to compute what the next update's forward pass will
    as_served: bool = False  # whether, with an optimizer, the gradients are to be those of the model in inference

    @property
    def in_training_mode(self) -> bool:
        """Whether dropout is on, and batch norm takes the batch's own statistics."""
        return (bool(self.optimizer) and not self.as_served) or self.rehearses


@dataclass(eq=False)
class Kernel:
    """Nodes that run as one call."""

    kind: Kind
    nodes: list[Node]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    work: dict[str, float] | None = None  # by kind, once it has been counted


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
    replica: int | None = None  # if only one runs it
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    views: dict[Value, View] = field(default_factory=dict)  # of the values that have no bytes of their own
    extents: dict[Value, Extent] = field(default_factory=dict)
    slots: int = 1  # after so many micro-batches, it is back at the same bytes
    scratch_bytes: int = 0

    def view(self, value: Value) -> View:
        return self.views.get(value) or View.of(value)

    def base(self, value: Value) -> Value:
        """Whose bytes the value has."""
        return self.views[value].base if value in self.views else value

    def __repr__(self) -> str:
        return f"stage {self.stage} {self.phase.name.lower()}" + f" on replica {self.replica}" * (
            self.replica is not None
        )


@dataclass(frozen=True)
class Load:
    """Copies a feed or a setting from the host."""

    program: Program
    micro: int
    value: Value


@dataclass(frozen=True)
class Move:
    """A message between two meshes that differ. Between equal ones, each shard sends its array to its like."""

    sent: Value
    source: Parts
    target: Parts


@dataclass(frozen=True)
class Recv:
    program: Program
    micro: int
    value: Value
    source: int
    move: Move | None = None


@dataclass(frozen=True)
class Run:
    program: Program
    micro: int


@dataclass(frozen=True)
class Send:
    """Waits only while the receiver's mailbox is full."""

    program: Program
    micro: int
    value: Value  # as the receiver knows it
    target: int
    move: Move | None = None


@dataclass(frozen=True)
class Fetch:
    """Copies an output to the host."""

    program: Program
    micro: int
    value: Value
    name: str


@dataclass(frozen=True)
class Share:
    """Makes variables equal on this device of every replica: their sum, or else the copy of the replica `root`."""

    program: Program
    micro: int
    values: tuple[Value, ...]
    root: int | None = None

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.values)


BUCKET = 8 * 2**20  # the most bytes that replicas share at a time

Instruction = Load | Recv | Run | Send | Fetch | Share


Channel = tuple[int, int, Value]  # from which device to which, and what


@dataclass(frozen=True)
class Memory:
    """The most bytes that a device holds, by kind."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    constants: int = 0
    stashes: int = 0
    scratch: int = 0
    messages: int = 0
    workspace: int = 0  # of single kernels

    @property
    def arena(self) -> int:
        return self.stashes + self.scratch

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass
class Device:
    """A device's instructions for one update, or for inference one run.

    No device starts on `update` until every device has finished `passes`, so a failure leaves no weight changed.
    """

    passes: list[Instruction]
    update: list[Instruction]
    variables: list[Value]
    memory: Memory = Memory()

    @property
    def instructions(self) -> list[Instruction]:
        return self.passes + self.update


@dataclass(frozen=True)
class Bounds:
    """Where some indices must lie. The prelude gives their least and greatest under `name` + "/min" and "/max"."""

    name: str
    low: int
    high: int
    node: str
    feeds: tuple[str, ...]


@dataclass(frozen=True)
class Packing:
    """A feed that the host makes: the places of the rows for which the prelude's output `live` is true.

    They count among all rows, or among those for which its output `among` is. Their number is an open axis.
    If they are `filled`, the last place is repeated until there are as many as the next of a few capacities.
    """

    feed: str
    axis: int
    live: str
    among: str | None
    filled: bool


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
    layout: Layout = Layout()
    micro_batches: int = 1
    replicas: int = 1  # copies of the devices, which all replay the same lists
    axes: list[str] = field(default_factory=list)  # of the meshes
    meshes: list[tuple[int, ...]] = field(default_factory=list)  # of each device. Its shards replay the same lists.
    keepers: dict[Value, int] = field(default_factory=dict)  # the one replica that has some optimizer state
    chips: list[Chip] = field(default_factory=list)  # of each device
    host: int | None = None  # the last device stands for the host, if that keeps anything
    recomputed: set[int] = field(default_factory=set)  # stages, as the graph numbers them
    pieces: set[Node] = field(default_factory=set)  # the nodes of products and losses that were cut up
    reduction: str | None = None
    trained: list[str] = field(default_factory=list)
    statistics: list[Statistic] = field(default_factory=list)
    sparse: dict[str, int] = field(default_factory=dict)  # the rows of each such table that a micro-batch looks up
    formulas: dict[str, Formula] = field(default_factory=dict)  # of each scalar, if totals were asked for
    # The terms that they number: an output's name or a constant, and the power to which it is raised.
    terms: list[tuple[str | float, int]] = field(default_factory=list)
    groups: list[tuple[str, ...]] = field(default_factory=list)  # each set of the optimizer's globs that a weight has
    prelude: Plan | None = None  # runs on the host before the devices start, from the feeds alone
    counts: list[str] = field(default_factory=list)  # the prelude's outputs that the host adds up over an update
    mixing: dict[str, str] = field(default_factory=dict)  # a warning for each result that depends on the micro-batch
    bounds: list[Bounds] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    mailboxes: dict[Channel, int] = field(default_factory=dict)  # how many messages each holds
    open: OpenAxes | None = None  # if it serves many sizes
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the feeds, with those axes
    packings: list[Packing] = field(default_factory=list)
    padding: str = ""  # whether it is skipped, and if not why, for a model that has some

    @functools.cached_property
    def draws(self) -> bool:
        """Whether the finished plan needs the key."""
        return any(value.name == KEY for program in self.programs for value in program.inputs)

    @property
    def passing(self) -> list[int]:
        """The device of each stage that micro-batches pass through. A host that only updates weights is no such."""
        last = max((node.stage for node in self.graph.nodes if node.place.phase.repeats), default=0)
        return self.graph.devices[: last + 1]

    def at_capacity(self) -> AbstractContextManager[None]:
        """Surrounds an estimate, for which each open size counts as its capacity."""
        return self.open.at_capacity() if self.open else nullcontext()

    def chips_of(self, target: Target) -> list[Chip]:
        target = replace(target, replicas=self.replicas, meshes=self.layout.meshes)
        return target.devices(max(self.layout.devices) + 1) + [target.host] * (self.host is not None)
