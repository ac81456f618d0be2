"""How a file from scikit-learn's converter trains, beside how its estimator was fitted."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from stageline.compiler.reading.classical import LINEAR
from stageline.ir import protos
from stageline.ir.errors import listed
from stageline.ir.operators import ML

PRODUCER = "skl2onnx"
UNRECORDED = (
    "scikit-learn's files do not record the estimator's loss, penalty (C, alpha), class weights or solver. "
    "Training follows only the loss and the optimizer that you give."
)


def layer_weights(nodes: Sequence[onnx.NodeProto], weights: Collection[str]) -> set[str]:
    """The matrices and biases of the estimator's layers: products that have a bias, and feed no linear model.

    A pipeline's other steps, such as scalers and PCA, are fitted without the labels.
    """
    features = [node.input[0] for node in nodes if node.op_type in LINEAR]
    earlier = {number for number, _ in protos.nodes_needed(nodes, features)}
    readers, found = protos.readers(nodes), set()
    for number, node in enumerate(nodes):
        if node.op_type == "MatMul" and node.input[1] in weights and number not in earlier:
            sums = [each for each in readers[node.output[0]] if each.op_type == "Add"]
            if biases := [name for each in sums for name in each.input if name in weights]:
                found.update([node.input[1], *biases])
    return found


def class_warnings(nodes: Sequence[onnx.NodeProto], arrays: Mapping[str, np.ndarray]) -> list[str]:
    """Labels count a classifier's columns, so feeding the classes themselves would train the wrong ones."""
    best = {node.output[0] for node in nodes if node.op_type == "ArgMax"}
    found: list[list[object]] = []
    for node in (node for node in nodes if node.domain == ML):
        found += [list(protos.attribute_value(x)) for x in node.attribute if x.name.startswith("classlabels_")]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in arrays and node.input[1] in best:
            found.append(arrays[node.input[0]].reshape(-1).tolist())
    unusual = (classes for classes in reversed(found) if classes != list(range(len(classes))))
    return [
        f"The model's classes are {listed(classes)}. As labels, give their positions in that list, from 0."
        for classes in list(unusual)[:1]
    ]
