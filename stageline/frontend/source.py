"""A model as the user gave it, read once: its weights set apart, its nodes sorted and in one opset."""

import copy
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from stageline.frontend.dialects import estimators, popart_files
from stageline.frontend.dialects.classical import Definer
from stageline.frontend.dialects.old_forms import hide_old_forms, restore_outputs, set_aside_outputs
from stageline.frontend.dialects.table import dialect_of
from stageline.frontend.inlining import inlined
from stageline.frontend.inputs import read_feeds
from stageline.frontend.opening import is_marked_weight, open_model
from stageline.frontend.placement import read_place
from stageline.frontend.records import attachments
from stageline.frontend.records.findings import Findings
from stageline.frontend.weights.inventory import Inventory
from stageline.frontend.weights.naming import aliases
from stageline.frontend.weights.provenance import Provenance
from stageline.ir import annotations, protos
from stageline.ir.dtypes import as_dtype, is_float, onnx_type
from stageline.ir.errors import MISFITS, Error, as_names, listed
from stageline.ir.external import load_external_data, stored_array, stored_files
from stageline.ir.files import PathLike
from stageline.ir.graph import Place, Value
from stageline.ir.meshes import read_sharding
from stageline.ir.operators import DOMAIN
from stageline.ops.tables import CUSTOM_OPERATORS

OLDEST_WORKING_OPSET = 23
_CONVERSION_ERRORS = (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError)
_TRAINING = "stageline/training"
_OWN_KEYS = (annotations.FORMAT[0], attachments.KEY)  # of the files in which we have marked the weights
_TO_TRAIN = "It stays fixed. To train it, make it an initializer with at least one axis."


class Source:
    """With `hollow`, the weights that are marked as such are not read: there is only planning to do."""

    def __init__(self, model: onnx.ModelProto | PathLike, hollow: bool = False) -> None:
        try:
            self._read(*open_model(model, hollow), hollow)
        except MemoryError as error:
            raise Error("There is not enough free memory to read the model.") from error
        except MISFITS as error:
            raise Error(f"The model is malformed: {str(error) or type(error).__name__}") from error

    def copy(self) -> "Source":
        """For one more reader. A session takes the weights out of the source that it is given."""
        other = copy.copy(self)
        other.initial, other.attached = dict(self.initial), copy.deepcopy(self.attached)
        return other

    def _read(self, model: onnx.ModelProto, file: Path | None, hollow: bool) -> None:
        self.files = stored_files(model, file) if file else []
        # The user's own graph, less the initializers, which export writes back.
        self.skeleton = _without(model, "graph")
        self.skeleton.graph.CopyFrom(_without(model.graph, "initializer", "sparse_initializer"))
        marked = popart_files.is_marked(model)
        popart_files.add_outputs(self.skeleton.graph)
        try:
            popart_files.unpack(self.skeleton.graph, marked)
            popart_files.inline_calls(self.skeleton.graph)
            for tensor in protos.dense_tensors(self.skeleton):
                load_external_data(tensor, file)
            arrays = {tensor.name: _content(tensor, file, hollow, marked) for tensor in model.graph.initializer}
            arrays |= {tensor.values.name: _dense(tensor, file) for tensor in model.graph.sparse_initializer}
        except (OSError, ValueError, TypeError, IndexError, onnx.checker.ValidationError) as error:
            raise Error(f"Cannot read the model's initializers: {error}") from None
        nodes = self._sort_out(model, arrays)

        graph = self.skeleton.graph
        self.feeds = read_feeds(self.skeleton, arrays)
        self.outputs = [output.name for output in graph.output]
        declared = (protos.typed_value(x.name, x.type) for x in graph.output)
        self.declared_shapes = {x.name: x.shape for x in declared if not x.opaque}  # of the outputs
        self.declared_types = {
            **{
                x.name: protos.typed_value(x.name, x.type).dtype
                for x in (*graph.value_info, *graph.input, *graph.output)
            },
            **{name: array.dtype for name, array in arrays.items()},
        }

        # Read first, and kept by output name, because the version converter drops annotations.
        self._read_annotations()
        self.opset, nodes = self._normalise(nodes, arrays)
        self.nodes = [node for name, copy in self.copies.items() for node in copy.nodes(name)] + nodes
        self._define_classical(model.producer_name == estimators.PRODUCER and not self.attached)
        self.domains = tuple((x.domain, x.version) for x in model.opset_import if x.domain not in ("", "ai.onnx"))
        self.names = {
            *self.feeds,
            *self.weights,
            *self.constants,
            *(x for node in self.nodes for x in node.output if x),
        }

    def _read_annotations(self) -> None:
        model = self.skeleton
        followed, *others = annotations.configurations(model) or [annotations.CONFIGURATION]
        if others:
            self.notes.append(f"Of the model's device configurations, {followed!r} is used, and not {listed(others)}.")
        self.places = {x: read_place(node, followed) for node in model.graph.node for x in node.output if x}
        self.sharding = read_sharding(model)
        ours = any(each.name == annotations.CONFIGURATION for each in model.configuration)
        if self.sharding.mesh and not ours and len(set(self.places.values()) - {Place()}) == 1:  # it is no pipeline
            self.places = dict.fromkeys(self.places, Place())

    def _define_classical(self, from_scikit_learn: bool) -> None:
        """Writes the operators of ai.onnx.ml as standard ones."""
        given = self.nodes
        self.warnings += [] if self.attached else estimators.class_warnings(given, self.constants)
        made = (name for node in protos.all_nodes(given) for name in (node.name, *node.output))
        definer = Definer(self.opset, {*self.feeds, *self.weights, *self.constants, *made}, self.declared_types)
        self.nodes = [each for node in given for each in definer.defined(node)]
        self.constants |= definer.constants
        self.initial |= definer.weights
        self.weights |= {name: Value(name, array.dtype, array.shape) for name, array in definer.weights.items()}
        if from_scikit_learn:
            self._follow_estimator(given)

    def _sort_out(self, model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> list[onnx.NodeProto]:
        """Repairs the skeleton, and tells its weights from its constants. Returns its nodes in running order."""
        graph, provenance = self.skeleton.graph, Provenance(model)
        headers = {tensor.name: _header(tensor) for tensor in model.graph.initializer}
        roles = {name: role for name, header in headers.items() if (role := annotations.read_role(header))}
        from_popart = popart_files.is_popart(model)
        authored = from_popart or any(x.key in _OWN_KEYS for x in model.metadata_props)
        found = Inventory(graph, arrays, roles, provenance, authored)
        nodes, chosen, headers = found.nodes, found.weights, headers | found.headers
        self.dialect, self.copies = dialect_of(from_popart, provenance.from_pytorch), found.copies
        self.padding = {x.output[0]: row for x in nodes if (row := provenance.padding_index(x)) is not None}
        self.headers = [headers.get(name, onnx.TensorProto(name=name)) for name in arrays if name not in found.derived]
        self.statistics, self.frozen = found.statistics, found.frozen
        self.initial = {name: x for name, x in arrays.items() if name in chosen and is_float(x.dtype)}  # until taken
        self.weights = {name: Value(name, array.dtype, array.shape) for name, array in self.initial.items()}
        self.constants = {name: arrays[name] for name in arrays if name not in self.weights and name not in self.copies}
        for header in self.headers:
            if header.name in self.statistics and header.name in roles:  # it is no weight once exported for inference
                annotations.write_role(header, annotations.CONSTANT)

        self.attached = attachments.read(model)
        told = self.attached or found
        self.notes, self.warnings, self.findings = told.notes, told.warnings, told.findings
        self.aliases = self.attached.aliases if self.attached else aliases(graph, self.weights, self.copies, provenance)
        return nodes

    def _follow_estimator(self, nodes: list[onnx.NodeProto]) -> None:
        """Only what scikit-learn fits to the labels trains."""
        self.notes.append(estimators.UNRECORDED)
        layers = estimators.layers(nodes, self.weights)
        if not layers:
            if free := [name for name in self.weights if name not in self.frozen]:
                self.warnings.append(estimators.NO_LAYER.format(listed(free)))
            return
        unfitted = estimators.unfitted_biases(layers, self.initial)
        fitted = {name for layer in layers for name in layer}
        if rest := [name for name in self.weights if name not in fitted]:
            self.notes.append(f"{listed(rest, 3)} are in no layer, so they train only if `trainable` names them.")
        if unfitted:
            self.notes.append(estimators.UNFITTED.format(listed(unfitted, 3)))
        self.frozen = {*rest, *unfitted}
        self.findings = Findings(fixed=[*rest, *unfitted], added=self.findings.added)

    def matching(self, pattern: str) -> list[str]:
        """The parameter of that name, or else those that the glob matches by their own names or by an alias.

        A glob passes over constants that are stored like parameters, unless it matches nothing else.
        """
        names = [name for name in self.weights if name not in self.statistics]
        if pattern in names:
            return [pattern]
        found = [name for name in names if any(fnmatchcase(x, pattern) for x in (name, *self.aliases.get(name, ())))]
        fixed = set(self.findings.fixed)
        return [name for name in found if name not in fixed] or found

    def chosen(self, patterns: str | Iterable[str] | None, argument: str) -> list[str]:
        """The parameters that the names or globs match, each at least one. For None, all but the frozen."""
        found = set(self.matching("*")) - self.frozen if patterns is None else set()
        for pattern in () if patterns is None else as_names(argument, patterns):
            if not (matches := self.matching(pattern)):
                if any(node.op_type == "Constant" and pattern in node.output for node in self.nodes):
                    raise Error(f"In {argument}, {pattern!r} is a Constant node that is no layer's weight. {_TO_TRAIN}")
                shown = listed(next(iter(self.aliases.get(name, ())), name) for name in self.weights)
                raise Error(f"In {argument}, {pattern!r} matches none of the weights: {shown or 'there are none'}.")
            found.update(matches)
        return [name for name in self.weights if name in found]

    def feeds_for(self, names: Collection[str]) -> dict[str, Value]:
        """The feeds that the named tensors are computed from."""
        read = set(names).union(*(protos.names_read(node) for _, node in protos.nodes_needed(self.nodes, names)))
        return {name: feed for name, feed in self.feeds.items() if name in read}

    def _normalise(
        self, nodes: list[onnx.NodeProto], arrays: dict[str, np.ndarray]
    ) -> tuple[int, list[onnx.NodeProto]]:
        model = _without(self.skeleton)
        versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        if not versions and all("." in protos.full_name(node) for node in nodes):
            return OLDEST_WORKING_OPSET, [_without(node) for node in nodes]
        if not versions:
            raise Error("The model does not say which ONNX opset it uses.")
        if versions[0] > onnx.defs.onnx_opset_version():
            raise Error(f"The model uses opset {versions[0]}, which is newer than the installed onnx package.")
        functions = dict.fromkeys((x.domain, x.name) for x in model.functions if x.domain != DOMAIN)
        foreign = [(domain, name) for domain, name in functions if f"{domain}.{name}" not in CUSTOM_OPERATORS]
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
                model = inlined(model, foreign)
            if versions[0] < OLDEST_WORKING_OPSET:
                model = _converted(model, versions[0], typed=self.dialect.strictly_typed)
        except _CONVERSION_ERRORS as error:
            standard = dict.fromkeys(op for op in map(protos.full_name, protos.all_nodes(nodes)) if "." not in op)
            if lacking := [op for op in standard if not onnx.defs.has(op, versions[0])]:
                raise Error(f"The model uses operators that its ONNX opset does not have: {listed(lacking)}.") from None
            raise Error(f"Cannot bring the model from opset {versions[0]} to {OLDEST_WORKING_OPSET}: {error}") from None
        if versions[0] < 12:  # before Dropout had a mode, it followed the runtime's
            self.constants[_TRAINING] = np.array(True)
            for node in protos.all_nodes(model.graph.node):
                if protos.full_name(node) == "Dropout":
                    node.input[:] = [*[*node.input, ""][:2], _TRAINING]
        self.constants.update((x.name, numpy_helper.to_array(x)) for x in model.graph.initializer)
        return max(versions[0], OLDEST_WORKING_OPSET), list(model.graph.node)


Model = onnx.ModelProto | PathLike | Source


def as_source(model: Model, hollow: bool = False) -> Source:
    """A command reads its model once, and hands the source on."""
    return model if isinstance(model, Source) else Source(model, hollow)


def _converted(model: onnx.ModelProto, opset: int, typed: bool) -> onnx.ModelProto:
    """Hiding a node also hides the types after it, which some conversions need, so that is only the second try.

    Unless the model is `typed`, ONNX knows few of its types in any case.
    """
    taken, converted = set_aside_outputs(model.graph, opset), None
    # An old scan's batch axis would be dropped without an error.
    if typed and (opset > 8 or all(node.op_type != "Scan" for node in protos.all_nodes(model.graph.node))):
        with suppress(*_CONVERSION_ERRORS):
            converted = version_converter.convert_version(model, OLDEST_WORKING_OPSET)
    if converted is None:
        hide_old_forms(model, opset)
        converted = version_converter.convert_version(model, OLDEST_WORKING_OPSET)
    restore_outputs(converted.graph, taken)
    return converted


def _content(tensor: onnx.TensorProto, file: Path | None, hollow: bool, marked: bool) -> np.ndarray:
    if hollow and is_marked_weight(tensor):
        return np.broadcast_to(np.zeros((), as_dtype(tensor.data_type)), tuple(tensor.dims))
    packed = popart_files.unpacked(tensor, marked)
    return stored_array(tensor, file) if packed is None else packed


def _dense(tensor: onnx.SparseTensorProto, file: Path | None) -> np.ndarray:
    values, indices = (stored_array(part, file) for part in (tensor.values, tensor.indices))
    dense = np.zeros(tensor.dims, values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name not in left_out}


def _without(message: Any, *left_out: str) -> Any:
    return type(message)(**_fields(message, *left_out))


def _header(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """What an initializer says about itself, apart from its content."""
    return onnx.TensorProto(
        name=tensor.name, doc_string=tensor.doc_string or None, metadata_props=tensor.metadata_props
    )
