"""Writing the user's own graph back, with new weights and ready for inference."""

import uuid
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from stageline.export.grafting import with_head
from stageline.frontend import modes
from stageline.frontend.attaching.beside import add_beside, quantised_products
from stageline.frontend.attaching.draft import Draft
from stageline.frontend.dialects.classical import write_coefficients
from stageline.frontend.records import attachments, forms
from stageline.frontend.records.attachments import Attachments
from stageline.frontend.records.copies import Copy
from stageline.frontend.shapes import inferred_types
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.dtypes import widened
from stageline.ir.errors import Error, as_names, listed, printable, unknown
from stageline.ir.files import PathLike, as_path, atomic
from stageline.ir.graph import Graph

_MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
_LEAST_EXTERNAL_BYTES = 1024


def export_model(
    source: Source,
    weights: Mapping[str, np.ndarray],
    path: PathLike,
    outputs: Sequence[str] | None = None,
    external_data: bool = False,
) -> None:
    model, path = onnx.ModelProto(), as_path(path)
    names = None if outputs is None else as_names("outputs", outputs)
    copies = _copied(source.attached.copies, weights) if source.attached else {}
    attached, arrays = with_head(source, names or [], all_arrays(source, weights) | copies)
    if names is None and (left_out := head_weights(source)):
        message = f"The file is the original graph, without the head's weights {listed(left_out)}."
        warnings.warn(printable(f"{message} To keep the head, name its tensors in `outputs`."), stacklevel=2)
    headers = source.headers
    if attached:
        model.CopyFrom(attached.original)
        model.graph.ClearField("initializer")
        arrays, headers = _merged(attached, arrays), list(attached.original.graph.initializer)
        headers += _put_beside(model.graph, attached, arrays)
    else:
        model.CopyFrom(source.skeleton)
        attachments.forget(model)
    write_coefficients(model.graph, arrays)
    arrays = {header.name: arrays[header.name] for header in headers}
    if names is not None:
        _choose_outputs(model, names, arrays)
    modes.switch_off_dropout(model.graph, source.feeds)
    modes.use_running_statistics(model.graph.node, arrays, (output.name for output in model.graph.output))
    _declare_stored(model, arrays)
    read = _prune(model.graph, arrays, all_inputs=names is None)
    save_model(model, [header for header in headers if header.name in read], arrays, path, external_data)


def write_source(source: Source, weights: Mapping[str, np.ndarray], path: Path) -> None:
    """The model with these weights and all that is attached to it, to be read again."""
    draft = Draft(source)
    draft.arrays |= {name: weights[name].astype(x.dtype, copy=False) for name, x in source.weights.items()}
    save_model(draft.hollow(), list(map(forms.plain, draft.stored())), draft.arrays, path)


def with_own_head(source: Source) -> list[str] | None:
    """The outputs to write, if a head with weights of its own has some that need no labels."""
    if not source.attached or not head_weights(source):
        return None
    graph = source.attached.original.graph
    inputs, outputs = {x.name for x in graph.input}, [x.name for x in graph.output]
    added = [name for name in source.outputs if name not in outputs and inputs.issuperset(source.feeds_for([name]))]
    added = [name for name in added if source.declared_shapes.get(name) != ()]
    return [*outputs, *added] if added else None


def head_weights(source: Source) -> list[str]:
    """Those that were attached to the model, other than adapters."""
    if not (attached := source.attached):
        return []
    own = {header.name for header in attached.original.graph.initializer}
    adapters = {name for adapter in attached.adapters for name in (adapter.left, adapter.right)}
    return [name for name in source.weights if name not in own | adapters]


def all_arrays(source: Source, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The content of every initializer, given that of the weights."""
    return {**source.constants, **weights, **_copied(source.copies, weights)}


def _merged(attached: Attachments, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays with each adapter added into its weight."""
    merged = dict(arrays)
    for adapter in (adapter for adapter in attached.adapters if adapter.can_merge(arrays)):
        dtype = merged[adapter.weight].dtype
        weight, left, right = (merged[x].astype(widened(dtype)) for x in (adapter.weight, adapter.left, adapter.right))
        merged[adapter.weight] = (weight + adapter.scale * left @ right).astype(dtype)
    return merged | _copied(attached.copies, merged)


def _put_beside(
    graph: onnx.GraphProto, attached: Attachments, arrays: Mapping[str, np.ndarray]
) -> list[onnx.TensorProto]:
    """Adds the adapters of quantised matrices to the graph. Returns the headers of their factors."""
    adapters = [adapter for adapter in attached.adapters if not adapter.can_merge(arrays)]
    products = quantised_products(graph.node, arrays) if adapters else {}
    taken = Graph(0, names=dict.fromkeys([*protos.names_bound(graph), *arrays], 0))
    for adapter in adapters:
        if adapter.weight not in products:
            raise Error(f"The adapter of {adapter.weight!r} cannot be written, as its product is inside a function.")
        for product in products[adapter.weight]:
            add_beside(graph, adapter, product, taken.fresh_name)
    return [onnx.TensorProto(name=name) for adapter in adapters for name in (adapter.left, adapter.right)]


def _copied(copies: Mapping[str, Copy], weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: copy.content(weights[copy.weight]) for name, copy in copies.items()}


def save_model(
    model: onnx.ModelProto,
    headers: Sequence[onnx.TensorProto],
    arrays: Mapping[str, np.ndarray],
    path: Path,
    external_data: bool = False,
) -> None:
    """Gives the model a tensor for each header, in the form that its file had, and writes it."""
    in_nodes = forms.restore_constants(model.graph, headers)
    dropped = forms.drop_absent_biases(model.graph, headers, arrays)
    headers = [header for header in headers if header.name not in dropped]
    outdated = _data_files(path)
    if external_data or sum(arrays[header.name].nbytes for header in headers) > _MOST_INLINE_BYTES:
        data = path.with_name(f"{path.name}.data")
        if path.exists() or data.exists():  # a new name keeps the old model whole until the new one has replaced it
            data = data.with_suffix(f".{uuid.uuid4().hex[:8]}.data")
        with atomic(data) as scratch, scratch.open("wb") as file:
            for header in headers:
                _store(model.graph, in_nodes, header, arrays[header.name], file, data.name)
    else:
        for header in headers:
            _store(model.graph, in_nodes, header, arrays[header.name])
    with atomic(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    for file_path in outdated:
        with suppress(OSError):
            file_path.unlink()


def _data_files(path: Path) -> list[Path]:
    """The data files that an earlier export to `path` wrote, and that its model still refers to."""
    candidates = [x for x in path.parent.glob("*.data") if x.name.startswith(f"{path.name}.")]
    try:
        tensors = (
            list(protos.dense_tensors(onnx.load(path, "protobuf", load_external_data=False))) if candidates else []
        )
    except (OSError, DecodeError):
        return []
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [candidate for candidate in candidates if candidate.name in locations]


def _store(
    graph: onnx.GraphProto,
    in_nodes: Mapping[str, onnx.AttributeProto],
    header: onnx.TensorProto,
    array: np.ndarray,
    file: Any = None,
    location: str = "",
) -> None:
    attribute = in_nodes.get(header.name)
    if attribute is not None and attribute.type == onnx.AttributeProto.FLOATS:
        attribute.floats.extend(array.tolist())
        return
    tensor = numpy_helper.from_array(array)
    if file and len(content := tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
        file.write(bytes(-file.tell() % 64))
        for key, value in (("location", location), ("offset", file.tell()), ("length", len(content))):
            tensor.external_data.add(key=key, value=str(value))
        file.write(content)
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
    if attribute is None:
        tensor.MergeFrom(forms.plain(header))
        graph.initializer.append(tensor)
    else:
        attribute.t.MergeFrom(tensor)


def _choose_outputs(model: onnx.ModelProto, names: list[str], arrays: Mapping[str, np.ndarray]) -> None:
    graph = model.graph
    present = protos.names_bound(graph).union(arrays)
    for name in names:
        if name not in present:
            raise unknown("tensor", name, present)
    if not names:
        raise Error("An exported model needs at least one output.")
    known = inferred_types(model, arrays) | {output.name: output.type for output in graph.output}
    chosen = [onnx.ValueInfoProto(name=name, type=known.get(name)) for name in dict.fromkeys(names)]
    del graph.output[:]
    graph.output.extend(chosen)


def _declare_stored(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    """Before IR 4 every initializer had to be an input too, and a repair may have added one."""
    if not {value.name for value in model.graph.input}.issuperset(arrays):
        model.ir_version = max(model.ir_version, 4)


def _prune(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray], all_inputs: bool) -> set[str]:
    """Drops the nodes that no output needs. Returns the names that are still read."""
    outputs = {output.name for output in graph.output}
    nodes = [node for _, node in protos.nodes_needed(graph.node, outputs)]
    read = outputs | {name for node in nodes for name in protos.names_read(node)}
    inputs = [x for x in graph.input if x.name in read or (all_inputs and x.name not in arrays)]
    described = [x for x in graph.value_info if x.name in read - outputs]
    for field, kept in (("node", nodes), ("input", inputs), ("value_info", described)):
        graph.ClearField(field)
        getattr(graph, field).extend(kept)
    return read
