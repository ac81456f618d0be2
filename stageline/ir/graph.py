"""The in-memory graph: values, nodes in running order, and the walks that passes share."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from stageline.ir.dtypes import short_name
from stageline.ir.parts import Panels, Parts
from stageline.ir.sizes import room

# In the builder a size may be a name or None. After import it is an int, or a `Size` if it is open until run time.
Shape = tuple[Any, ...]
Domains = tuple[tuple[str, int], ...]  # the version of each operator set but the standard one


class Role(enum.Enum):
    """Where a value comes from."""

    RESULT = "result"  # a node computes it
    CONSTANT = "constant"
    FEED = "feed"  # the host supplies it for each micro-batch
    SETTING = "setting"  # the host supplies it for each update
    WEIGHT = "weight"  # it stays on a device between runs
    STATE = "state"  # likewise, and starts as zeros


class Phase(enum.IntEnum):
    """The parts of an update, in order. The three passes run for each micro-batch, the others once."""

    BEGIN = 0
    FORWARD = 1
    BACKWARD = 2
    WEIGHTS = 3  # the part of the backward pass that no other stage waits for, if the schedule sets it apart
    REDUCE = 4
    NORM = 5
    UPDATE = 6

    @property
    def repeats(self) -> bool:
        return Phase.FORWARD <= self <= Phase.WEIGHTS


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str
    dtype: np.dtype
    shape: Shape
    role: Role = Role.RESULT
    producer: Node | None = None
    const: np.ndarray | None = None
    # The TypeProto of a sequence, an optional or a tensor of unknown rank. After import it is held as one
    # Python object, which only ONNX Runtime opens. So is a tensor with a size that the data decides.
    opaque: bytes | None = None
    parts: Parts | None = None  # of a variable on a mesh, whose shape is then one shard's
    panels: Panels | None = None  # of a weight that is stored packed, which only products read
    owner: str | None = None  # the weight whose gradient or optimizer state this variable holds
    accumulates_on: int | None = None  # the device, if it is the accumulator of that gradient

    @property
    def is_accumulator(self) -> bool:
        return self.accumulates_on is not None

    @property
    def is_packed(self) -> bool:
        return bool(self.panels and self.panels.width)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The most that it takes, at any size that its plan serves."""
        return room(self.size) * self.dtype.itemsize

    @property
    def holds_sizes(self) -> bool:
        """Whether it is a constant whose numbers follow from open sizes. `const` is then an array of objects."""
        return self.const is not None and self.const.dtype.hasobject and not self.dtype.hasobject

    @property
    def number(self) -> Any:
        """The number in a constant of one element, or else None."""
        return self.const.item() if self.const is not None and self.size == 1 and not self.holds_sizes else None

    @property
    def is_variable(self) -> bool:
        return self.role in (Role.WEIGHT, Role.STATE)

    @property
    def type(self) -> str:
        if self.opaque and self.dtype.hasobject:
            return "dynamic"
        sizes = "*" if self.opaque else ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{short_name(self.dtype)}[{sizes}]"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True, slots=True)
class Place:
    stage: int | None = None
    device: int | None = None
    phase: Phase = Phase.FORWARD
    replica: int | None = None  # if only one runs it


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str  # "Relu", or "domain.Name" outside the standard domain
    inputs: tuple[Value | None, ...]  # None is an optional input that was left out
    outputs: tuple[Value, ...]
    attrs: dict[str, Any]
    name: str  # of the user's node that this one is, or came from
    place: Place
    captured: tuple[str, ...] = ()  # what subgraphs call the last len(captured) inputs
    domains: Domains = ()

    @property
    def is_dynamic(self) -> bool:
        """Whether the node reads or makes an opaque value. No rule applies to such a node."""
        return any(value and value.opaque for value in (*self.inputs, *self.outputs))

    @property
    def bodies(self) -> list[onnx.GraphProto]:
        return [body for body in self.attrs.values() if isinstance(body, onnx.GraphProto)]

    def redirect(self, replaced: Mapping[Value, Value]) -> None:
        """Makes it read the replacements of its inputs."""
        self.inputs = tuple(value and replaced.get(value, value) for value in self.inputs)

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def stage(self) -> int:
        assert self.place.stage is not None, "the graph has not been placed"
        return self.place.stage

    def __repr__(self) -> str:
        return describe(self.name, self.op, self.place)


def describe(name: str, op: str, place: Place) -> str:
    """A node as error messages name it."""
    return f"{name} ({op})" if place.stage is None else f"{name} ({op}, stage {place.stage})"


@dataclass(eq=False)
class Graph:
    opset: int
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Value] = field(default_factory=dict)  # feeds, settings and variables
    outputs: dict[str, Value] = field(default_factory=dict)
    devices: list[int] = field(default_factory=list)  # of each stage, once placed
    names: dict[str, int] = field(default_factory=dict)  # every name in use, and how often it was asked for
    domains: Domains = ()
    held_here: bool = False  # whether its tensors are to be in this machine's memory
    folded: int = 0  # bytes of the constants that were computed while compiling

    def fresh_name(self, wanted: str) -> str:
        name = wanted
        while name in self.names:
            self.names[wanted] += 1
            name = f"{wanted}_{self.names[wanted]}"
        self.names[name] = 0
        return name

    def inputs_with(self, role: Role) -> list[Value]:
        return [value for value in self.inputs.values() if value.role is role]


def readers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """The nodes that read each value, once for each time they do."""
    found: dict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.operands:
            found[value].append(node)
    return found


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> set[Value]:
    """`values` and all that they are computed from, not looking past those that `stop` picks."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if value.producer and not stop(value):
                pending += value.producer.operands
    return found


def viewed_through(value: Value, ops: Collection[str]) -> Value:
    """What `value` is made from by these operators alone, through their first inputs."""
    while value.producer and value.producer.op in ops:
        value = value.producer.operands[0]
    return value


def descendants(nodes: Iterable[Node], values: Iterable[Value]) -> set[Value]:
    """`values` and all that `nodes` compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
