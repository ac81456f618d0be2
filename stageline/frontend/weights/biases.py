"""Biases that an exporter dropped because they were all zeros, as a new layer's are."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper

from stageline.frontend.placement import read_place
from stageline.frontend.records import forms
from stageline.frontend.weights.ledger import Ledger, Verdict
from stageline.frontend.weights.uses import BIASED, Kind, Uses
from stageline.frontend.weights.values import is_round
from stageline.ir import annotations
from stageline.ir.errors import listed

_MEANS = ("ReduceMean", "GlobalAveragePool", "Neg")


def restore_recorded_biases(ledger: Ledger) -> None:
    """The dynamo exporter's record of a call still names the bias that the node has lost."""
    provenance, nodes, restored = ledger.provenance, list(ledger.graph.node), []
    additions = Counter(provenance.call(node) for node in nodes if node.op_type == "Add")
    for node in nodes:
        name, zeros = provenance.bias(node), _zero_bias(node, ledger)
        if name is None or zeros is None or additions[provenance.call(node)] or node.input[1] in ledger.marked:
            continue
        if name not in ledger.names:
            _store(ledger, name, zeros)
        if name in ledger.arrays and ledger.arrays[name].shape == zeros.shape and not ledger.arrays[name].any():
            _add_bias(ledger, node, name)
            restored.append(name)
    if restored:
        ledger.notes.append(
            f"The exporter had dropped these biases of zeros; they are back: {listed(dict.fromkeys(restored), 3)}."
        )


def offer_biases(ledger: Ledger) -> None:
    """tf2onnx, onnxsim and onnxslim leave no trace of one. So a layer without one gets zeros that can be trained."""
    provenance = ledger.provenance
    if not (provenance.from_tensorflow or provenance.simplified):
        return
    uses, own = ledger.uses(), {name for node in ledger.graph.node for name in node.output}
    layers = [node for node in uses.layers if node.output[0] in own and node.op_type in ("MatMul", *BIASED)]
    lacking = [node for node in layers if not _is_shifted(node, uses)]
    if not (provenance.from_tensorflow or provenance.lost_record):
        # The simplifiers remove only an Add. A model that was trained, and has no bias at all, was designed so.
        designed = len(lacking) == len(layers) and _has_learnt_gains(ledger, uses)
        lacking = [node for node in lacking if node.op_type == "MatMul" and not designed]
    wanted = [(node, node.input[1], zeros) for node in lacking if (zeros := _zero_bias(node, ledger)) is not None]
    for name in ledger.foreign() if provenance.from_tensorflow else ():
        for use in uses.of(name):
            if use.kind is Kind.GAIN and use.node.op_type == "Mul" and use.node.input[use.position] == name:
                last = _end_of_norm(use.node, uses)
                if last is not None and last.output[0] in own:
                    wanted.append((last, name, np.zeros_like(ledger.arrays[name])))
    names: dict[str, str] = {}  # a layer that is called twice has one bias
    for node, weight, zeros in wanted:
        if not provenance.is_literal(weight):
            if weight not in names or ledger.arrays[names[weight]].shape != zeros.shape:
                names[weight] = ledger.name_for(node, "bias")
                _store(ledger, names[weight], zeros)
                ledger.verdicts[names[weight]] = Verdict.OFFERED
            _add_bias(ledger, node, names[weight])


def _has_learnt_gains(ledger: Ledger, uses: Uses) -> bool:
    vectors = (name for name in ledger.foreign() if ledger.arrays[name].ndim == 1 and not is_round(ledger.arrays[name]))
    return any(use.kind is Kind.GAIN for name in vectors for use in uses.of(name))


def _is_shifted(node: onnx.NodeProto, uses: Uses) -> bool:
    """Whether a stored tensor is added to the node's result."""
    return any(node.input[2:]) or any(
        reader.op_type == "BatchNormalization"
        or (reader.op_type in ("Add", "Sub") and not uses.data.issuperset(reader.input))
        for reader, _ in uses.consumers(node)
    )


def _end_of_norm(scaling: onnx.NodeProto, uses: Uses) -> onnx.NodeProto | None:
    """The node that a norm's bias would be added after, unless it has one. Keras scales the inverse deviation first."""
    ends = [scaling]
    if any((maker := uses.maker(name)) and maker.op_type == "Reciprocal" for name in scaling.input):
        ends = [reader for reader, _ in uses.consumers(scaling) if reader.op_type == "Mul"]
    if any(_is_shifted(node, uses) for node in ends):
        return None
    of_data = (x for x in ends if not any((maker := uses.maker(name)) and maker.op_type in _MEANS for name in x.input))
    return next(of_data, None)


def _zero_bias(node: onnx.NodeProto, ledger: Ledger) -> np.ndarray | None:
    """For a layer that has a stored matrix and no bias."""
    matrix = ledger.arrays.get(node.input[1]) if len(node.input) > 1 and not any(node.input[2:]) else None
    if matrix is None or matrix.ndim < 2 or matrix.dtype.kind in "iub" or node.op_type not in ("MatMul", *BIASED):
        return None
    attrs = {attribute.name: attribute.i for attribute in node.attribute}
    width = {
        "MatMul": matrix.shape[-1],
        "Gemm": matrix.shape[0 if attrs.get("transB") else 1],
        "Conv": matrix.shape[0],
        "ConvTranspose": matrix.shape[1] * min(max(attrs.get("group", 1), 1), matrix.shape[0]),
    }[node.op_type]
    return np.zeros(width, matrix.dtype)


def _store(ledger: Ledger, name: str, zeros: np.ndarray) -> None:
    ledger.arrays[name], ledger.added[name] = zeros, name
    ledger.absent.add(name)
    ledger.names.add(name)


def _add_bias(ledger: Ledger, node: onnx.NodeProto, name: str) -> None:
    if node.op_type in BIASED:
        node.input[2:] = [name]
        return
    result, nodes = node.output[0], ledger.graph.node
    forms.rename_output(node, ledger.fresh_name(f"{result}/unbiased"))
    addition = helper.make_node("Add", [node.output[0], name], [result])
    annotations.write_place(addition, read_place(node))
    nodes.insert(next(i for i, each in enumerate(nodes) if each.output[:1] == node.output[:1]) + 1, addition)
