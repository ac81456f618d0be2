"""A model as the user gave it, read once: its weights set apart, its nodes sorted and in one opset."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper, version_converter

from stageline.compiler.old_forms import hide_old_forms
from stageline.compiler.parameters import parameter_names, transposed_copies
from stageline.ir import annotations, protos
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.ir.graph import Value
from stageline.ir.operators import DOMAIN

OLDEST_WORKING_OPSET = 23
_CONVERSION_ERRORS = (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError)
_TRAINING = "stageline/training"


class Source:
    def __init__(self, model: onnx.ModelProto | PathLike) -> None:
        folder = ""
        if isinstance(model, str | os.PathLike):
            folder, model = str(Path(model).parent), _read(model)
        if not isinstance(model, onnx.ModelProto) or not model.graph.output:
            raise Error("The model must be an onnx.ModelProto that has outputs, or the path of one.")
        _check_format(model)

        # The user's own graph, less the initializers, which export writes back.
        self.skeleton = _without(model, "graph")
        self.skeleton.graph.CopyFrom(_without(model.graph, "initializer"))
        self.headers = [_header(tensor) for tensor in model.graph.initializer]
        try:
            external_data_helper.load_external_data_for_model(self.skeleton, folder)
            arrays = {tensor.name: numpy_helper.to_array(tensor, folder) for tensor in model.graph.initializer}
        except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
            raise Error(f"Cannot read the model's initializers: {error}") from None

        given = {*arrays, *(value.name for value in model.graph.input)}
        nodes = protos.in_running_order(self.skeleton.graph.node, given)
        self.copies = transposed_copies(model.graph, arrays)
        names = [name for name in parameter_names(model.graph, nodes, arrays) if name not in self.copies]
        self.weights = {name: Value(name, arrays[name].dtype, arrays[name].shape) for name in names}
        self.initial = {name: arrays[name] for name in names}  # until a session takes them
        self.constants = {name: arrays[name] for name in arrays if name not in self.weights and name not in self.copies}
        graph = model.graph
        self.feeds = {x.name: protos.typed_value(x.name, x.type) for x in graph.input if x.name not in arrays}
        self.outputs = [output.name for output in graph.output]
        self.declared_types = {
            **{
                x.name: protos.typed_value(x.name, x.type).dtype
                for x in (*graph.value_info, *graph.input, *graph.output)
            },
            **{name: array.dtype for name, array in arrays.items()},
        }

        # Read first, and kept by output name, because the version converter drops annotations.
        self.places = {name: annotations.read_place(node) for node in graph.node for name in node.output if name}
        self.opset, nodes = self._normalise(nodes, arrays)
        self.nodes = [helper.make_node("Transpose", [table], [name]) for name, table in self.copies.items()] + nodes
        self.names = {
            *self.feeds,
            *self.weights,
            *self.constants,
            *(x for node in self.nodes for x in node.output if x),
        }

    def _normalise(
        self, nodes: list[onnx.NodeProto], arrays: dict[str, np.ndarray]
    ) -> tuple[int, list[onnx.NodeProto]]:
        model = _without(self.skeleton)
        versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        if not versions:
            raise Error("The model does not say which ONNX opset it uses.")
        if versions[0] > onnx.defs.onnx_opset_version():
            raise Error(f"The model uses opset {versions[0]}, which is newer than the installed onnx package.")
        foreign = [(function.domain, function.name) for function in model.functions if function.domain != DOMAIN]
        if not foreign and versions[0] >= OLDEST_WORKING_OPSET:
            return versions[0], [_without(node) for node in nodes]

        model.graph.CopyFrom(onnx.GraphProto(node=nodes, **_fields(model.graph, "node")))
        declared = {x.name for x in model.graph.input}
        for name, array in arrays.items():  # ONNX's tools copy the whole model, so show them only small arrays
            if name in self.constants and array.size <= 1024:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            elif name not in declared:
                model.graph.input.append(helper.make_tensor_value_info(name, onnx_type(array.dtype), array.shape))
        for node in model.graph.node:
            node.CopyFrom(onnx.NodeProto(attribute=protos.real_attributes(node), **_fields(node, "attribute")))
        model.ir_version = max(model.ir_version, 4)
        try:
            if foreign:
                model = inliner.inline_selected_functions(model, foreign)
            if versions[0] < OLDEST_WORKING_OPSET:
                model = _converted(model, versions[0])
        except _CONVERSION_ERRORS as error:
            raise Error(f"Cannot bring the model from opset {versions[0]} to {OLDEST_WORKING_OPSET}: {error}") from None
        if versions[0] < 12:  # before Dropout had a mode, it followed the runtime's
            self.constants[_TRAINING] = np.array(True)
            for node in model.graph.node:
                if protos.full_name(node) == "Dropout":
                    node.input[:] = [*[*node.input, ""][:2], _TRAINING]
        self.constants.update((x.name, numpy_helper.to_array(x)) for x in model.graph.initializer)
        return max(versions[0], OLDEST_WORKING_OPSET), list(model.graph.node)


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Hiding a node also hides the types after it, which some conversions need, so that is only the second try."""
    try:
        return version_converter.convert_version(model, OLDEST_WORKING_OPSET)
    except _CONVERSION_ERRORS:
        hide_old_forms(model, opset)
        return version_converter.convert_version(model, OLDEST_WORKING_OPSET)


def _read(path: PathLike) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is cut short.") from None
    if not model.graph.output:
        raise Error(f"{path} is not an ONNX model with outputs.")
    return model


def _check_format(model: onnx.ModelProto) -> None:
    key, version = annotations.FORMAT
    for entry in model.metadata_props:
        if entry.key == key and entry.value != version:
            raise Error(f"The model is in Stageline's format {entry.value}, and this release reads {version}. Upgrade.")


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name not in left_out}


def _without(message: Any, *left_out: str) -> Any:
    return type(message)(**_fields(message, *left_out))


def _header(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """What an initializer says about itself, apart from its content."""
    return onnx.TensorProto(
        name=tensor.name, doc_string=tensor.doc_string or None, metadata_props=tensor.metadata_props
    )
