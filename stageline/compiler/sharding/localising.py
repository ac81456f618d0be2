"""The graph of one shard, which all shards along an axis run alike. A setting tells each which one it is.

Padding may hold anything, except in weights, where it is zero. So it is cleared wherever it could reach a result.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.compiler.plan import coordinate_name
from stageline.compiler.sharding.propagation import Propagation
from stageline.compiler.sharding.signatures import Signature
from stageline.ir.dtypes import INT64, UINT32
from stageline.ir.graph import Node, Phase, Place, Role, Value, viewed_through
from stageline.ir.operators import (
    ASSIGN,
    ATTENTION,
    ATTENTION_GRAD,
    CROSS_ENTROPY,
    DROP,
    EXCHANGE,
    MOVE,
    PUT,
    RANDOM_BITS,
    TAKE,
)
from stageline.ir.parts import BROADCAST, PARTIAL, Sharing, Split, local_shape
from stageline.ops.helpers import counting
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor, as_shape

local = LOCAL = Rules()  # for operators that a shard cannot just apply to its own parts


class Shard:
    def __init__(self, decided: Propagation) -> None:
        self.decided, self.graph, self.b = decided, decided.graph, Emitter(decided.graph)
        self.values: dict[Value, Value] = {}
        self.copies: dict[tuple[Value, Sharing], list[Node]] = defaultdict(list)
        self.shards = 1  # where the present node runs

    def localise(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in nodes:
            signature, self.shards = self.decided.chosen[node], self.decided.shards_at(node)
            with self.b.at(node.place, node.name):
                inputs = [
                    self.as_wanted(x, s) if x else None for x, s in zip(node.inputs, signature.inputs, strict=True)
                ]
                if signature == Signature.whole(node) and node.op != MOVE:
                    node.inputs = tuple(None if x is None else x.value for x in inputs)
                    self.graph.nodes.append(node)
                    continue
                results = LOCAL.get(node.op, Shard.apply)(self, node, signature, *inputs)
            for old, new, sharing in zip(node.outputs, results, signature.outputs, strict=True):
                assert new.value.shape == local_shape(old.shape, sharing), f"{node} gave {old}, and its shard {new}"
                self.values[old], new.value.name = new.value, old.name
        for name, x in self.graph.outputs.items():
            assert x.producer
            self.shards = self.decided.shards_at(x.producer)
            with self.b.at(x.producer.place, x.producer.name):
                self.graph.outputs[name] = self.as_wanted(x, BROADCAST).value

    def own(self, x: Value) -> Tensor:
        if x.is_variable and x not in self.values:
            assert x.parts
            parts = x.parts.then(self.shards, self.decided.of(x))
            self.values[x] = replace(x, shape=parts.shape, parts=parts)
        return self.b.tensor(self.values.get(x, x))

    def as_wanted(self, x: Value, target: Sharing) -> Tensor:
        source, here = self.decided.of(x), self.b.current_place
        if source == target:
            return self.own(x)
        for wanted in (target, BROADCAST):
            for copy in self.copies[x, wanted]:
                if _still_good(copy.place, here, cheap=source == BROADCAST or x.is_variable):
                    return self.convert(self.b.tensor(copy.output), wanted, target)
        result = self.convert(self.own(x), source, target)
        self.copies[x, target] += filter(None, [result.value.producer])
        return result

    def convert(self, x: Tensor, source: Sharing, target: Sharing) -> Tensor:
        if source == target:
            return x
        if (source, target) == (BROADCAST, PARTIAL):
            return x.op.Where(self.coordinate() == 0, x, 0)
        return self.b.call(EXCHANGE, x, axis=self.decided.axis, shards=self.shards, source=source, target=target)

    def coordinate(self) -> Tensor:
        name = coordinate_name(self.decided.axis)
        known = self.graph.inputs.get(name)
        return self.b.tensor(known) if known else self.b.declare(name, INT64, (), Role.SETTING)

    def cleared(self, x: Any, sharing: Sharing, filler: Any = 0) -> Any:
        """x with `filler` in its padding."""
        if x is None or not isinstance(sharing, Split) or sharing.chunk * self.shards == sharing.size:
            return x
        if viewed_through(x.value, ("Reshape", "Transpose")).role is Role.WEIGHT and filler == 0:
            return x
        positions = np.arange(sharing.chunk, dtype=np.int32).reshape(-1, *[1] * (x.ndim - 1 - sharing.dim))
        real = (sharing.size - self.coordinate() * sharing.chunk).astype(np.int32)
        return x.op.Where(real > positions, x, self.b.constant(filler, x.dtype))

    def numbers(self, shape: Sequence[int], split: Split) -> Tensor:
        """The number of each of the shard's elements in the whole tensor."""
        *sizes, width = local_shape(tuple(shape), split)
        first = (self.coordinate() * (split.chunk * math.prod(shape[split.dim + 1 :]))).astype(UINT32)
        rows = self.b.constant(0, INT64)
        for axis, size in enumerate(sizes):
            rows = rows[..., None] + counting(first, size) * math.prod(shape[axis + 1 :])
        return first + rows.astype(UINT32)[..., None] + counting(first, width, UINT32)

    def apply(self, node: Node, signature: Signature, *inputs: Any, **changes: Any) -> Sequence[Tensor]:
        """The node itself, on these inputs. A sum over a split dimension must not include padding."""
        if PARTIAL in signature.outputs:
            inputs = tuple(map(self.cleared, inputs, signature.inputs))
        return self.b.emit(node.op, inputs, node.attrs | changes, count=len(node.outputs))


def _still_good(made: Place, here: Place, cheap: bool) -> bool:
    """A copy lasts for a stage's passes, or for its update. One that is cheap, or of a variable, is not stashed."""
    if made.stage != here.stage or made.replica not in (None, here.replica):
        return False
    both_update = Phase.REDUCE <= made.phase <= here.phase
    return (
        made.phase is here.phase
        or both_update
        or (not cheap and made.phase.repeats and here.phase.repeats and made.phase < here.phase)
    )


@local("Reshape", "Expand")
def with_shape(shard: Shard, node: Node, signature: Signature, x: Tensor, _: Tensor) -> Sequence[Tensor]:
    return shard.b.emit(node.op, [x, as_shape(local_shape(node.output.shape, signature.outputs[0]))], node.attrs)


@local("ReduceMax", "ReduceMin")
def extreme(shard: Shard, node: Node, signature: Signature, x: Tensor, axes: Tensor) -> Sequence[Tensor]:
    """Over a split dimension, it is the extreme of the shards' own."""
    split = signature.inputs[0]
    if signature.outputs[0] != BROADCAST or not isinstance(split, Split):
        return shard.apply(node, signature, x, axes)
    limits = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    (own,) = shard.apply(node, signature, shard.cleared(x, split, limits[node.op == "ReduceMin"]), axes)
    return shard.apply(node, signature, shard.convert(own, Split(split.dim, shard.shards, 1), BROADCAST), axes)


@local(ASSIGN)
def assign(shard: Shard, node: Node, signature: Signature, target: Tensor, x: Tensor) -> Sequence[Tensor]:
    return shard.apply(node, signature, target, shard.cleared(x, signature.inputs[1]))


@local(CROSS_ENTROPY)
def cross_entropy(shard: Shard, node: Node, signature: Signature, logits: Tensor, labels: Tensor) -> Sequence[Tensor]:
    return shard.apply(node, signature, logits, shard.cleared(labels, signature.inputs[1]))


@local(TAKE, PUT)
def indexing(shard: Shard, node: Node, signature: Signature, x: Tensor, indices: Tensor) -> Sequence[Tensor]:
    """A shard of the table's rows gives or takes zeros for the indices of others. One that is out of range stays so."""
    op, rows = x.op, signature.inputs[0] if node.op == TAKE else signature.outputs[0]
    if not isinstance(rows, Split) or rows.dim != 1:
        return shard.apply(node, signature, x, shard.cleared(indices, signature.inputs[1]))
    wrapped = op.Where(indices < 0, indices + rows.size, indices) if node.attrs.get("wrap", 1) else indices
    own = wrapped - shard.coordinate() * rows.chunk
    mine, valid = (own >= 0) & (own < rows.chunk), (wrapped >= 0) & (wrapped < rows.size)
    own = op.Where(valid, op.Where(mine, own, 0), indices)
    if node.op == PUT:
        return [shard.b.call(PUT, op.Where(mine[..., None], x, 0), own, size=rows.chunk)]
    return [op.Where(mine[..., None], shard.b.call(TAKE, x, own, **node.attrs), 0)]


@local(DROP, RANDOM_BITS)
def random(shard: Shard, node: Node, signature: Signature, *inputs: Tensor) -> Sequence[Tensor]:
    shape, split = node.output.shape, signature.outputs[0]
    assert isinstance(split, Split)
    numbers = [] if len(inputs) > 1 + (node.op == DROP) else [shard.numbers(shape, split)]
    changes = {} if node.op == DROP else {"shape": local_shape(shape, split)}
    return shard.apply(node, signature, *inputs, *numbers, **changes)


@local(ATTENTION, ATTENTION_GRAD)
def attention(shard: Shard, node: Node, signature: Signature, *inputs: Any) -> Sequence[Tensor]:
    batch, heads, split = node.output.shape[0], node.attrs["heads"], signature.outputs[0]
    assert isinstance(split, Split)
    own = Split(1, heads, split.chunk * heads // split.size) if split.dim else split
    if len(inputs) == 6 + (node.op == ATTENTION_GRAD):  # it has a key, and no numbers yet
        inputs = *inputs, shard.numbers((batch, heads), own)
    return shard.apply(node, signature, *inputs, heads=own.chunk if split.dim else heads)


@local(MOVE)
def move(shard: Shard, node: Node, signature: Signature, x: Tensor) -> Sequence[Tensor]:
    source = node.attrs["source"].then(shard.shards, signature.inputs[0])
    target = node.attrs["target"].then(node.attrs["to"][shard.decided.axis], signature.outputs[0])
    results = shard.apply(node, signature, x, source=source, target=target)
    results[0].value.opaque = node.output.opaque
    return results
