"""Low-rank adapters (LoRA) on a model's matrices."""

import math
import numbers
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx
from onnx import helper

from stageline.frontend.attaching.beside import Product, add_beside, names_of, quantised_products
from stageline.frontend.attaching.draft import Draft
from stageline.frontend.placement import read_place
from stageline.frontend.records.attachments import Adapter
from stageline.frontend.source import Model
from stageline.ir import annotations, protos
from stageline.ir.errors import Error, as_names, listed, whole_number
from stageline.ir.graph import Graph

_USUAL_RANKS = 256  # up to which even a small matrix takes an adapter


def with_lora(
    model: Model,
    weights: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float | None = None,
    seed: int = 0,
) -> onnx.ModelProto:
    """The model with `alpha / rank * left @ right` added to each matrix that `weights` names or matches.

    It computes what it did before. A session trains only what was attached, and exports the sums.
    Adapters on a quantised matrix are exported beside it.
    """
    rank, random = whole_number("rank", rank), np.random.default_rng(whole_number("seed", seed, least=0))
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise Error(f"alpha must be a positive number, not {alpha!r}.")
    draft = Draft(model)
    own = {tensor.name for tensor in draft.attached.original.graph.initializer}
    matrices = {name for name, weight in draft.source.weights.items() if len(weight.shape) == 2 and name in own}
    quantised = quantised_products(draft.graph.node, draft.arrays)
    names, chosen = names_of(quantised, draft.graph.node), dict[str, None]()
    for glob in as_names("LoRA's weights", weights):
        found = [codes for codes in names if any(fnmatchcase(name, glob) or name == glob for name in names[codes])]
        floats = draft.source.matching(glob) if quantised else draft.source.chosen(glob, "LoRA's weights")
        if not (found := found + [name for name in draft.source.weights if name in floats and name in matrices]):
            known = f" The quantised ones are {listed(each[:3][-1] for each in names.values())}."
            raise Error(f"In LoRA's weights, {glob!r} matches no matrix.{known * bool(quantised)}")
        chosen |= dict.fromkeys(found)
    if not chosen:
        raise Error("LoRA needs at least one matrix to adapt.")
    if again := [adapter.weight for adapter in draft.attached.adapters if adapter.weight in chosen]:
        raise Error(f"These matrices already have adapters: {listed(again)}.")
    original = own.union(copy.weight for copy in draft.attached.copies.values())
    draft.roles.update(dict.fromkeys(original.intersection(draft.roles), annotations.FROZEN))
    if rank > (most := max(_USUAL_RANKS, *(size for name in chosen for size in draft.arrays[name].shape))):
        raise Error(f"rank may be at most {most} for these matrices, not {rank}. It should be far below their sizes.")
    for name in chosen:
        scope = name
        while f"{scope}/lora_left" in draft.names:  # an export has kept an earlier adapter beside the matrix
            scope += "/again"
        adapter = Adapter(name, f"{scope}/lora_left", f"{scope}/lora_right", float(alpha or rank) / rank)
        if name in quantised:
            _adapt_quantised(draft, adapter, quantised[name], rank, random)
        else:
            _add_factors(draft, adapter, rank, random)
            _Rewiring(draft, adapter).run()
        draft.attached.adapters.append(adapter)
    return draft.finish()


def _add_factors(draft: Draft, adapter: Adapter, rank: int, random: np.random.Generator) -> None:
    """The factor that meets the layer's input starts at random, and the other at zero."""
    weight = draft.arrays[adapter.weight]
    left, right = np.zeros((len(weight), rank)), np.zeros((rank, weight.shape[1]))
    flipped = any(adapter.weight in node.input[1:2] and _attributes(node).get("transB") for node in draft.graph.node)
    first = right.T if flipped else left
    first[...] = random.uniform(-1, 1, first.shape) / math.sqrt(len(first))
    draft.add_weight(adapter.left, left.astype(weight.dtype))
    draft.add_weight(adapter.right, right.astype(weight.dtype))


def _adapt_quantised(
    draft: Draft, adapter: Adapter, products: Sequence[Product], rank: int, random: np.random.Generator
) -> None:
    if len({(x.shape, x.last.op_type) for x in products}) > 1:
        raise Error(f"The quantised matrix {adapter.weight!r} is used in several ways, so one adapter cannot serve it.")
    (inputs, outputs), dtype = products[0].shape, products[0].dtype
    draft.add_weight(adapter.left, (random.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)).astype(dtype))
    draft.add_weight(adapter.right, np.zeros((rank, outputs), dtype))
    names = Graph(draft.source.opset, names=dict.fromkeys(draft.names, 0))
    for product in products:
        place = read_place(product.last)
        for node in add_beside(draft.graph, adapter, product, names.fresh_name):
            node.ClearField("device_configurations")  # they name its output
            annotations.write_place(node, place)


def _attributes(node: onnx.NodeProto) -> dict[str, float]:
    return {x.name: x.i or x.f for x in node.attribute}


class _Rewiring:
    """Makes every reader of one weight see its adapter too."""

    def __init__(self, draft: Draft, adapter: Adapter) -> None:
        self.draft, self.adapter = draft, adapter
        self.names = Graph(draft.source.opset, names=dict.fromkeys(draft.names, 0))

    def run(self) -> None:
        graph, weight = self.draft.graph, self.adapter.weight
        for position, node in reversed(list(enumerate(graph.node))):
            if weight in protos.names_read(node):
                self.added: list[onnx.NodeProto] = []
                self.place = read_place(node)
                factor = protos.full_name(node) in ("MatMul", "Gemm") and node.input[1] == weight
                if factor and list(node.input).count(weight) == 1:
                    self.add_beside(node)
                    position += 1
                else:
                    self.add_to_weight(node)
                for offset, new in enumerate(self.added):
                    graph.node.insert(position + offset, new)

    def add_beside(self, product: onnx.NodeProto) -> None:
        """Two thin products, so that no gradient as large as the weight is ever made."""
        attrs, first, second = _attributes(product), self.adapter.left, self.adapter.right
        if attrs.get("transB"):
            first, second = self.emit("Transpose", second), self.emit("Transpose", first)
        x = self.emit("Transpose", product.input[0]) if attrs.get("transA") else product.input[0]
        change = self.emit("MatMul", self.scaled(self.emit("MatMul", x, first), attrs.get("alpha", 1)), second)
        result, product.output[0] = product.output[0], self.fresh_name()
        product.ClearField("device_configurations")  # they name its output
        annotations.write_place(product, self.place)
        self.emit("Add", product.output[0], change, output=result)

    def add_to_weight(self, reader: onnx.NodeProto) -> None:
        adapter = self.adapter
        adapted = self.emit("Add", adapter.weight, self.emit("MatMul", self.scaled(adapter.left), adapter.right))
        for node in protos.all_nodes([reader]):
            node.input[:] = [adapted if name == adapter.weight else name for name in node.input]

    def scaled(self, x: str, factor: float = 1) -> str:
        name, dtype = self.fresh_name(), self.draft.arrays[self.adapter.weight].dtype
        self.draft.arrays[name] = np.array(self.adapter.scale * factor, dtype)
        return self.emit("Mul", x, name)

    def emit(self, op: str, *inputs: str, output: str | None = None) -> str:
        self.added.append(helper.make_node(op, inputs, [output or self.fresh_name()]))
        annotations.write_place(self.added[-1], self.place)
        return self.added[-1].output[0]

    def fresh_name(self) -> str:
        return self.names.fresh_name(f"{self.adapter.weight}/lora")
