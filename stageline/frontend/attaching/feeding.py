"""Computing some of a model's inputs from others. Only the source changes, so what is exported keeps its inputs."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx

from stageline.builder.builder import Builder
from stageline.frontend import decoders
from stageline.frontend.decoders import BRANCH, IDS, MASK, POSITIONS
from stageline.frontend.inputs import read_feeds
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.graph import Value
from stageline.ops.tensor import Tensor


def builder_for(source: Source) -> Builder:
    """One that gives out none of the model's names."""
    b, nodes = Builder(source.opset), list(protos.all_nodes(source.nodes))
    b.graph.names.update(dict.fromkeys([*source.names, *(x for node in nodes for x in (node.name, *node.output))], 0))
    return b


def with_nodes(source: Source, b: Builder, results: Mapping[str, Tensor], first: bool = False) -> Source:
    """The source with the builder's nodes and inputs. A result that is named as an input takes its place."""
    model = b.model(list(results.values()))
    nodes = [*model.graph.node, *(onnx.helper.make_node("Identity", [x.name], [name]) for name, x in results.items())]
    changed = source.copy()
    changed.nodes = [*nodes, *source.nodes] if first else [*source.nodes, *nodes]
    changed.feeds = {name: x for name, x in source.feeds.items() if name not in results} | read_feeds(model, ())
    changed.names = {*source.names, *changed.feeds, *(name for node in nodes for name in node.output)}
    return changed


def with_computed_feeds(source: Source, compute: Callable[[Builder], Mapping[str, Tensor]]) -> Source:
    b = builder_for(source)
    results = compute(b)
    return with_nodes(source, b, results, first=True) if results else source


def self_fed(source: Source, given: Collection[str]) -> Source:
    """A decoder that needs no feed for an empty cache, its positions or `use_cache_branch`, unless they are `given`."""
    absent = {name: feed for name, feed in source.feeds.items() if name not in given}
    leader = next((x for name in (IDS, *given) if name in given and (x := source.feeds.get(name)) and x.shape), None)
    if leader is None or not absent:
        return source

    def compute(b: Builder) -> dict[str, Tensor]:
        x = b.tensor(leader)
        made = {name: _empty(absent[name], x) for name in decoders.caches(source) if name in absent}
        if BRANCH in absent:
            made[BRANCH] = b.constant(np.zeros([1] * len(absent[BRANCH].shape), absent[BRANCH].dtype))
        if POSITIONS in absent and leader.name == IDS and made.keys() == {*made, *decoders.caches(source)}:
            real = b.tensor(source.feeds[MASK]) if MASK in given and MASK in source.feeds else x * 0 + 1
            made[POSITIONS] = b.op.Max(b.op.CumSum(real.astype(absent[POSITIONS].dtype), 1) - 1, 0)
        return made

    return with_computed_feeds(source, compute)


def _empty(cache: Value, leader: Tensor) -> Tensor:
    op, axis = leader.op, decoders.batch_axis(cache)
    sizes = np.array(decoders.empty_shape(cache, 0))
    shape = op.Concat(*([sizes[:axis]] if axis else []), op.Shape(leader, end=1), sizes[axis + 1 :], axis=0)
    return op.Expand(leader.builder.constant(0, cache.dtype), shape)
