"""A model as untrusted input: its file, its format, and what it claims about its own size."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from stageline.frontend.dialects import popart_files
from stageline.frontend.inlining import check_inlined_size
from stageline.ir import annotations, limits, protos
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, check_not_a_pointer


def open_model(given: onnx.ModelProto | PathLike, hollow: bool = False) -> tuple[onnx.ModelProto, Path | None]:
    """A model that is within the limits, and its file if it came from one. External data is not yet read."""
    path = as_path(given) if isinstance(given, str | os.PathLike) else None
    model = _read(path) if path else given
    if not isinstance(model, onnx.ModelProto) or not _has_results(model):
        raise Error("The model must be an onnx.ModelProto that has outputs, or the path of one.")
    _check_format(model)
    _check_text(*(x.name for x in (*model.graph.input, *model.graph.output, *model.graph.initializer)))
    for node in protos.all_nodes([*model.graph.node, *(node for x in model.functions for node in x.node)]):
        _check_text(node.name, node.op_type, node.domain, *node.input, *node.output)
    held = (x for x in protos.tensors(model) if not (hollow and is_marked_weight(x)))
    limits.check_memory("The model's tensors", sum(map(limits.declared_bytes, held)))
    check_inlined_size(model)
    return model, path


def is_marked_weight(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> bool:
    return isinstance(tensor, onnx.TensorProto) and annotations.read_role(tensor) == annotations.WEIGHT


def _read(path: Path) -> onnx.ModelProto:
    check_not_a_pointer(path)
    try:
        if (size := path.stat().st_size) > onnx.checker.MAXIMUM_PROTOBUF or path.is_char_device():
            raise Error(f"{path} is not an ONNX model: it is {'over 2 GB' if size else 'a device'}.")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise Error(f"{path} is not an ONNX model, or is cut short.") from None
    if not _has_results(model):
        raise Error(f"{path} is not an ONNX model with outputs.")
    return model


def _has_results(model: onnx.ModelProto) -> bool:
    return bool(model.graph.output) or popart_files.is_marked(model)


def _check_format(model: onnx.ModelProto) -> None:
    key, version = annotations.FORMAT
    for entry in model.metadata_props:
        if entry.key == key and entry.value != version:
            raise Error(f"The model is in Stageline's format {entry.value}, and this release reads {version}. Upgrade.")


def _check_text(*names: str | bytes) -> None:
    for name in (name for name in names if isinstance(name, bytes)):
        raise Error(f"The model is damaged: the name {name!r} is not UTF-8.")
