"""How a file from scikit-learn's converter trains, beside how its estimator was fitted."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from stageline.frontend.dialects.classical import LINEAR, weight_name
from stageline.ir import protos
from stageline.ir.errors import listed
from stageline.ir.operators import ML

PRODUCER = "skl2onnx"
UNRECORDED = (
    "scikit-learn's files do not record the estimator's loss, penalty (C, alpha), class weights or solver. "
    "Training follows only the loss and the optimizer that you give."
)
UNFITTED = "{} are all zeros, as with fit_intercept=False, so they train only if `trainable` names them."
NO_LAYER = (
    "The estimator has no linear layer. These train as free parameters, without the constraints that scikit-learn "
    "keeps between them: {}. Name any that must stay in freeze."
)


def layers(nodes: Sequence[onnx.NodeProto], weights: Collection[str]) -> list[list[str]]:
    """Each layer's matrix, and then its biases: linear models, and products that have a bias and feed no such model.

    A pipeline's other steps, such as scalers and PCA, are fitted without the labels.
    """
    models = [node for node in nodes if node.op_type in LINEAR]
    found = [[weight_name(node, "coefficients"), weight_name(node, "intercepts")] for node in models]
    earlier = {number for number, _ in protos.nodes_needed(nodes, [node.input[0] for node in models])}
    readers = protos.readers(nodes)
    for number, node in enumerate(nodes):
        if node.op_type == "MatMul" and number not in earlier:
            sums = [each for each in readers[node.output[0]] if each.op_type == "Add"]
            if biases := [name for each in sums for name in each.input if name in weights]:
                found.append([node.input[1], *biases])
    return [[name for name in layer if name in weights] for layer in found if layer[0] in weights]


def unfitted_biases(layers: Sequence[Sequence[str]], arrays: Mapping[str, np.ndarray]) -> list[str]:
    """The converter writes zeros for an intercept that the estimator does not have. A fitted one is never that."""
    return [name for matrix, *biases in layers for name in biases if arrays[matrix].any() and not arrays[name].any()]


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
