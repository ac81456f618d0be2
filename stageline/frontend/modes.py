"""The nodes that act otherwise in training than in inference: dropout, and batch norm with running statistics."""

from collections.abc import Collection, Iterable

import onnx

from stageline.ir.operators import ATTENTION
from stageline.ir.protos import fed_names, full_name, names_read, subgraphs


def keeps_statistics(node: onnx.NodeProto, stored: Collection[str]) -> bool:
    """Whether the node is a batch norm in training mode, whose running statistics are among the `stored` tensors."""
    training = any(node.output[1:]) or any(x.name == "training_mode" and x.i for x in node.attribute)
    return full_name(node) == "BatchNormalization" and training and all(name in stored for name in node.input[3:])


def use_running_statistics(nodes: Collection[onnx.NodeProto], stored: Collection[str], outputs: Iterable[str]) -> None:
    """A batch norm whose new statistics are read stays as it is."""
    read = {*outputs, *(name for node in nodes for name in names_read(node))}
    for node in nodes:
        if keeps_statistics(node, stored) and read.isdisjoint(node.output[1:]):
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0


def switch_off_dropout(graph: onnx.GraphProto, fed: Iterable[str]) -> None:
    """A mode that depends on what is `fed` stays the user's to set."""
    varying = fed_names(graph.node, fed)
    for node in graph.node:
        if full_name(node) == "Dropout" and len(node.input) == 3 and node.input[2] not in varying:
            del node.input[1:]
        for attribute in node.attribute:
            if full_name(node) == ATTENTION and attribute.name == "ratio":
                attribute.f = 0.0
        for body in subgraphs(node):
            switch_off_dropout(body, varying.union(value.name for value in body.input))
