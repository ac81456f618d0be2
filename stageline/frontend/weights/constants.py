"""Weights that a file keeps in Constant nodes, as Paddle2ONNX does with all of them."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.frontend.records import forms
from stageline.frontend.weights.ledger import Ledger, Verdict
from stageline.frontend.weights.uses import LAYER_KINDS, Kind
from stageline.frontend.weights.values import is_formula, is_round
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype, is_float


def read_constants(ledger: Ledger) -> None:
    """Adds to the arrays the Constant nodes that may be weights. The nodes stay, until `lift_constants`."""
    provenance, arrays = ledger.provenance, ledger.arrays
    found = {} if provenance.origins else dict(_float_constants(ledger))
    if not found:
        return
    # Whoever stores weights as initializers, or is PyTorch, has a reason to write a tensor as a node.
    deliberate = provenance.from_pytorch or any(arrays[name].size > 1 for name in ledger.foreign())
    if provenance.from_pytorch and any(arrays[name].ndim for name in ledger.foreign()):
        return
    arrays.update(found)
    ledger.in_nodes.update(found)
    uses = ledger.uses()
    kinds = {name: {use.kind for use in uses.of(name)} for name in found}
    has_layers = any(Kind.MATRIX in each for each in kinds.values()) and bool(uses.layers)
    for name, array in found.items():
        if provenance.from_paddle:
            plausible = provenance.is_variable(name) or bool(kinds[name] - {Kind.OTHER})
        elif deliberate:
            plausible = has_layers and not kinds[name].isdisjoint(LAYER_KINDS)
            if plausible:
                ledger.verdicts[name] = Verdict.UNLIKELY if is_round(array) or is_formula(array) else Verdict.LIKELY
        else:
            plausible = has_layers and bool(kinds[name] - {Kind.OTHER})
        if not plausible:
            del arrays[name]
            ledger.in_nodes.remove(name)


def _float_constants(ledger: Ledger) -> Iterator[tuple[str, np.ndarray]]:
    """Only those whose name means one tensor in the whole model, and that are no graph's output."""
    graphs = _graphs(ledger.graph)
    bound = Counter(name for graph in graphs for name in protos.names_bound(graph))
    barred = {*ledger.arrays, *(value.name for graph in graphs for value in graph.output)}
    for node in protos.all_nodes(ledger.graph.node):
        if protos.full_name(node) == "Constant" and len(node.attribute) == len(node.output) == 1:
            name, given = node.output[0], node.attribute[0]
            if bound[name] > 1 or name in barred:
                continue
            if given.name == "value_floats":
                yield name, np.array(given.floats, np.float32)
            elif given.name == "value" and given.t.data_type and is_float(as_dtype(given.t.data_type)):
                yield name, numpy_helper.to_array(given.t)


def lift_constants(ledger: Ledger, weights: Collection[str]) -> dict[str, onnx.TensorProto]:
    """The `weights` leave their nodes, and other constants leave the arrays. Returns the headers of the former."""
    lifted = ledger.in_nodes.intersection(weights)
    for name in ledger.in_nodes - lifted:
        del ledger.arrays[name]
    headers = {
        name: forms.constant_header(helper.make_node("Constant", [], [name]), "")
        for name, origin in ledger.added.items()
        if origin in ledger.in_nodes and name not in ledger.in_nodes
    }
    graphs = _graphs(ledger.graph) if lifted else []
    bound = Counter(name for graph in graphs for name in protos.names_bound(graph))
    for graph in graphs:
        follower = ""
        for position, node in reversed(list(enumerate(graph.node))):
            name = next(filter(None, node.output), "")
            if name in lifted:
                headers[name] = forms.constant_header(node, follower)
                del graph.node[position]
            else:
                follower = name if bound[name] == 1 else ""
    ledger.added |= {name: name for name in headers if name in lifted}
    ledger.in_nodes.clear()
    return headers


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(body for node in protos.all_nodes(graph.node) for body in protos.subgraphs(node))]
