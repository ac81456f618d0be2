"""Reads the constants of a frozen graph, whether alone or inside a SavedModel."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stageline.data.binary import damaged, read_bytes
from stageline.data.formats import messages
from stageline.data.formats.tensors import Stored, Tensors
from stageline.data.tensorflow import table
from stageline.data.tensorflow.dtypes import DTYPES, FLOATS, dtype_of, shape_of
from stageline.ir.errors import Error

# A constant may list a few values for any shape. No graph can spell out more than this, so none needs to imply it.
_LARGEST_CONSTANT = 1 << 31
_OPERAND = re.compile(r"(^|/)(Const|ones|zeros)(_\d+)?$|/Initializer/")
_MOST_ALIASES = 8  # Identity nodes between a variable and its use; a bound, because a corrupt graph may loop


def read_graph(path: Path) -> Tensors:
    nodes = _nodes(path)
    stored = {}
    for node in nodes:
        for attribute in node.attributes if node.op == b"Const" else ():
            if attribute.name == b"value":
                name, tensor = messages.text(node.name), attribute.value.tensor
                shape = shape_of(tensor)
                is_weight = tensor.dtype in FLOATS and bool(shape) and not _OPERAND.search(name)
                stored[name] = Stored(shape, partial(_read, path, node, tensor), is_weight=is_weight)
    tensors = Tensors(path, stored)
    for name, parts, axis in _partitioned(nodes, tensors):
        stored[name] = _joined(Tensors(path, {part: stored.pop(part) for part in parts}), name, axis)
    return tensors


def _nodes(path: Path) -> list[Any]:
    data = read_bytes(path)
    if data.startswith(b"\x89HDF"):
        raise damaged(path, 0, "Keras HDF5 files are not supported. Save a checkpoint or a SavedModel instead.")
    if data.endswith(table.MAGIC):
        raise damaged(path, 0, "this is a renamed .index file, or a checkpoint from before TensorFlow 0.12.")
    if re.match(rb"\s*(node \{|saved_model_schema_version)", data):
        raise damaged(path, 0, "text graphs are not supported. Write the graph with as_text=False.")
    if data.startswith(b"\x08"):  # a SavedModel opens with its version number, and a graph with a node
        graphs = [meta.graph for meta in messages.parse("SavedModel", data, path).meta_graphs]
    else:
        graphs = [messages.parse("GraphDef", data, path)]
    # TensorFlow 2 keeps most nodes inside functions.
    nodes = [node for graph in graphs[:1] for body in [*graph.library.functions, graph] for node in body.nodes]
    if not any(node.op for node in nodes):
        raise damaged(path, 0, "not a TensorFlow graph.")
    return nodes


def _read(path: Path, node: Any, tensor: Any) -> np.ndarray:
    try:
        return _values(tensor)
    except ValueError as error:
        offset = max(read_bytes(path).find(node.name + b"\x12\x05Const"), 0)
        raise damaged(path, offset, f"the constant {messages.text(node.name)!r} {error}.") from None


def _values(tensor: Any) -> np.ndarray:
    dtype, shape = dtype_of(tensor), shape_of(tensor)
    count = math.prod(shape)
    if tensor.content:
        if dtype.hasobject or len(tensor.content) != count * dtype.itemsize:
            raise ValueError(f"has {len(tensor.content)} bytes, which is not {dtype}{list(shape)}")
        return np.frombuffer(tensor.content, dtype).reshape(shape)
    listed = _listed(tensor, dtype)
    if listed.size > count:
        raise ValueError(f"lists {listed.size} values for the shape {list(shape)}")
    if count * dtype.itemsize > _LARGEST_CONSTANT:
        raise ValueError(f"claims the shape {list(shape)}, above the limit of {_LARGEST_CONSTANT} bytes")
    # A short list repeats its last value, and an empty one means zeros.
    values = np.full(count, b"" if dtype.hasobject else 0, dtype)
    if listed.size:
        values[: listed.size], values[listed.size :] = listed, listed[-1:]
    return values.reshape(shape)


def _listed(tensor: Any, dtype: np.dtype) -> np.ndarray:
    field = DTYPES[tensor.dtype][1]
    values = getattr(tensor, field)
    match field:
        case "strings":
            return np.array(list(values), object)
        case "float8s":
            return np.frombuffer(values, dtype)
        case "halves":  # bit patterns
            return np.array(values, np.int32).astype(np.uint16).view(dtype)
        case "int32s":
            return np.array(values, np.int32).astype(dtype)
        case "complex64s" | "complex128s":
            return np.array(values, np.finfo(dtype).dtype).view(dtype)
    return np.array(values, dtype)


def _partitioned(nodes: list[Any], tensors: Tensors) -> Iterator[tuple[str, list[str], int]]:
    """Each variable that was frozen as name/part_0, name/part_1 and so on, with the axis that joins its parts."""
    aliases = {node.name: node.inputs[0] for node in nodes if node.op == b"Identity" and node.inputs}

    def origin(name: bytes) -> str:
        for _ in range(_MOST_ALIASES):
            name = aliases.get(name, name)
        return messages.text(name)

    for node in nodes:
        if node.op == b"ConcatV2" and len(node.inputs) > 1:
            *parts, axis = inputs = [origin(name) for name in node.inputs]
            name = parts[0].removesuffix("/part_0")
            numbered = parts == [f"{name}/part_{number}" for number in range(len(parts))]
            if numbered and all(each in tensors for each in inputs) and not tensors.stored[axis].shape:
                value = tensors[axis]
                if value.dtype.kind == "i":
                    yield name, parts, int(value)


def _joined(parts: Tensors, name: str, axis: int) -> Stored:
    shapes = [part.shape for part in parts.stored.values()]
    if not all(0 <= axis < len(shape) for shape in shapes) or len({s[:axis] + s[axis + 1 :] for s in shapes}) > 1:
        raise Error(f"{parts.path}: the parts of {name!r} have shapes that cannot be joined on axis {axis}.")
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def read() -> np.ndarray:
        if math.prod(shape) > _LARGEST_CONSTANT:
            raise Error(f"{parts.path}: the parts of {name!r} claim {list(shape)}, more than a graph can hold.")
        values = list(parts.values())
        if len({value.dtype for value in values}) > 1:
            raise Error(f"{parts.path}: the parts of {name!r} differ in type.")
        return np.concatenate(values, axis)

    return Stored(shape, read)
