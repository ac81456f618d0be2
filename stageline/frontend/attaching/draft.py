"""A user's model, opened to have more attached to it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.frontend.dialects import old_forms
from stageline.frontend.records import attachments, forms
from stageline.frontend.records.attachments import Attachments
from stageline.frontend.source import Model, Source, as_source
from stageline.ir import annotations, protos
from stageline.ir.graph import Place
from stageline.ir.meshes import write_sharding


class Draft:
    """The model in the compiler's opset, so that what is attached need not be written in the file's, however old.

    It remembers the user's own graph, which is the one that export writes.
    """

    def __init__(self, model: Model) -> None:
        source = self.source = as_source(model)
        self.attached = source.attached or _nothing_attached(source)
        self.arrays: dict[str, np.ndarray] = {**source.constants, **source.initial}
        self.headers = {header.name: forms.as_initializer(header) for header in source.headers}
        self.roles = {
            name: annotations.FROZEN if name in source.frozen else annotations.WEIGHT for name in source.weights
        }
        self.names = {*source.names, *(node.name for node in source.nodes)}
        self.names.update(name for node in protos.all_nodes(source.nodes) for name in node.output)

        self.model = onnx.ModelProto()
        self.model.CopyFrom(source.skeleton)
        standard = [entry for entry in self.model.opset_import if entry.domain in ("", "ai.onnx")]
        for entry in standard or [self.model.opset_import.add(domain="")]:
            entry.version = source.opset
        oldest = helper.find_min_ir_version_for([helper.make_opsetid("", source.opset)])
        self.model.ir_version = max(self.model.ir_version, oldest)
        called = {node.domain for node in protos.all_nodes(source.nodes)}
        if old_forms.DOMAIN in called - {entry.domain for entry in self.model.opset_import}:
            self.model.opset_import.add(domain=old_forms.DOMAIN, version=1)
        self.model.ClearField("functions")
        self.model.functions.extend(function for function in source.skeleton.functions if function.domain in called)

        graph = self.graph = self.model.graph
        graph.ClearField("input")
        graph.input.extend(value for value in source.skeleton.graph.input if value.name in source.feeds)
        declared = {value.name for value in graph.input}
        graph.input.extend(protos.value_info(name, x) for name, x in source.feeds.items() if name not in declared)
        graph.ClearField("node")
        graph.node.extend(source.nodes)
        notes = {node.output[0]: node.metadata_props for node in source.skeleton.graph.node}
        for node in graph.node:
            node.metadata_props.extend([] if node.metadata_props else notes.get(node.output[0], []))
            node.ClearField("device_configurations")
            annotations.write_place(node, source.places.get(node.output[0], Place()))

    def add_weight(self, name: str, array: np.ndarray) -> None:
        self.arrays[name], self.roles[name] = array, annotations.WEIGHT

    def finish(self) -> onnx.ModelProto:
        for header in self.stored():
            tensor = self.graph.initializer.add()
            tensor.CopyFrom(numpy_helper.from_array(self.arrays[header.name]))
            tensor.MergeFrom(header)
        return self.hollow()

    def stored(self) -> list[onnx.TensorProto]:
        """The header of each initializer."""
        read = {name for node in self.graph.node for name in protos.names_read(node)}
        kept = read.union(self.headers, self.roles)  # export needs each of the user's, read or not
        headers = [onnx.TensorProto(name=name) for name in self.arrays if name in kept]
        for header in headers:
            header.MergeFrom(self.headers.get(header.name, onnx.TensorProto()))
            annotations.write_role(header, self.roles.get(header.name, annotations.CONSTANT))
        return headers

    def hollow(self) -> onnx.ModelProto:
        """The model, with no more initializers than it has been given."""
        annotations.declare_devices(self.model)
        write_sharding(self.model, self.source.sharding)
        attachments.write(self.model, self.attached)
        return self.model


def _nothing_attached(source: Source) -> Attachments:
    original = onnx.ModelProto()
    original.CopyFrom(source.skeleton)
    original.graph.initializer.extend(source.headers)
    return Attachments(original, source.copies, source.aliases, source.notes, source.warnings, findings=source.findings)
