"""Reading a Python call by an operator's ONNX schema: attribute spellings, literals' types, output counts."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from stageline.ir.dtypes import FLOAT32, INT64, as_dtype, onnx_type
from stageline.ir.errors import Error, unknown
from stageline.ir.graph import Value
from stageline.ir.protos import attribute_kinds, attribute_value

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# ONNX does not check these, and we interpret them ourselves.
_CHOICES = {
    ("Gelu", "approximate"): ("none", "tanh"),
    ("SoftmaxCrossEntropyLoss", "reduction"): ("mean", "sum", "none"),
    ("NegativeLogLikelihoodLoss", "reduction"): ("mean", "sum", "none"),
}


@functools.cache
def operator_names() -> frozenset[str]:
    return frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


@functools.cache
def find(op: str, opset: int) -> OpSchema:
    if op not in operator_names():
        raise unknown("operator", op, operator_names())
    if not onnx.defs.has(op, opset):
        first = next(version for version in range(opset, 1000) if onnx.defs.has(op, version))
        raise Error(f"is not in opset {opset}. Use Builder(opset={first}).")
    return onnx.defs.get_schema(op, opset)


def attribute(op: str, opset: int, name: str, value: Any) -> Any:
    """`value` in the one spelling that nodes hold."""
    kinds = attribute_kinds(find(op, opset).name, opset)
    if name not in kinds:
        raise unknown("attribute", name, kinds)
    if (op, name) in _CHOICES and value not in _CHOICES[op, name]:
        raise unknown(name, value, _CHOICES[op, name])
    if name in _TYPE_ATTRIBUTES and kinds[name] == "INT" and not isinstance(value, int):
        return onnx_type(as_dtype(value))
    try:
        match kinds[name]:
            case "INT":
                return _whole(value)
            case "INTS":
                return tuple(map(_whole, value))
            case "FLOAT":
                return float(value)
            case "FLOATS":
                return tuple(map(float, value))
            case "TENSOR":
                return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    except (TypeError, ValueError):
        raise Error(f"the attribute {name} must be of kind {kinds[name]}, not {value!r}.") from None
    return tuple(value) if isinstance(value, list) else value


@functools.cache
def needed_defaults(op: str, opset: int) -> dict[str, Any]:
    """ONNX infers some operators through their function bodies, and then needs every attribute spelt out."""
    schema = find(op, opset)
    declared = [] if schema.has_type_and_shape_inference_function else schema.attributes.values()
    return {each.name: attribute_value(each.default_value) for each in declared if each.default_value.name}


def _whole(number: Any) -> int:
    if int(number) != number:
        raise ValueError
    return int(number)


@functools.cache
def formal_types(op: str, opset: int) -> list[tuple[str, frozenset[str]]]:
    return [(formal.type_str, frozenset(formal.types)) for formal in find(op, opset).inputs]


def type_name(dtype: np.dtype) -> str:
    """As schemas spell it."""
    return f"tensor({onnx.TensorProto.DataType.Name(onnx_type(dtype)).lower()})"


def literal_type(op: str, opset: int, position: int, literal: np.ndarray, known: Sequence[Value | None]) -> np.dtype:
    """The type for a Python number or list: that of an input that must match it, else one the operator takes."""
    formals = formal_types(op, opset)
    if not formals:
        raise Error("takes no inputs.")
    variable, allowed = formals[min(position, len(formals) - 1)]
    for other, value in enumerate(known):
        if value and formals[min(other, len(formals) - 1)][0] == variable:
            return value.dtype
    for dtype in (literal.dtype, INT64, FLOAT32):
        if type_name(dtype) in allowed:
            return dtype
    return literal.dtype


def output_count(op: str, opset: int, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> int:
    """How many outputs a call has when it does not say: as few as the operator allows."""
    if op == "Split":
        sizes = inputs[1] if len(inputs) > 1 else None
        if count := sizes.size if sizes else attrs.get("num_outputs") or len(attrs.get("split", ())):
            return count
        raise Error("needs the sizes of the parts, or num_outputs.")
    if isinstance(body := attrs.get("then_branch", attrs.get("body")), onnx.GraphProto):
        return len(body.output) - (op == "Loop")
    if op == "BatchNormalization" and attrs.get("training_mode"):
        return 3
    return max(1, find(op, opset).min_output)
