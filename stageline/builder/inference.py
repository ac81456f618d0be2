"""The types of a node's outputs: ONNX's own inference, remembered, with the checks that it leaves out."""

import math
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ir.graph import Node, Value
from stageline.ir.operators import agree, stretches
from stageline.ops.tables import SIGNATURES

_known: dict[Hashable, list[Value]] = {}
_MOST_KNOWN = 50_000
_SHAPED_AS_INPUT = ("GroupNormalization", "MeanVarianceNormalization")  # ONNX loses the sizes in their function bodies


def infer(node: Node, count: int, opset: int) -> list[Value]:
    """`count` nameless values with the types of the node's outputs."""
    if node.op in SIGNATURES:
        try:
            return [Value("", dtype, shape) for dtype, shape in SIGNATURES[node.op](*node.inputs, **node.attrs)]
        except (TypeError, AttributeError) as error:
            raise Error(f"lacks an input or an attribute, or has one too many: {error}") from None
    inputs = tuple(value and (value.dtype, value.shape, value.opaque, frozen(_data(value))) for value in node.inputs)
    key = (
        node.op,
        opset,
        node.domains,
        count,
        inputs,
        node.captured,
        tuple((k, frozen(v)) for k, v in node.attrs.items()),
    )
    outputs = _known.get(key)
    if outputs is None:
        if node.op in _CHECKS and not any(value.opaque for value in node.operands):
            with suppress(TypeError):  # ONNX says it better when the number of inputs is wrong
                _CHECKS[node.op](*node.operands, **node.attrs)
        outputs = (_ask_onnx if _is_standard(node) else _ask_onnxruntime)(node, count, opset)
        if node.op == "Loop":
            _keep_carried_shapes(node, outputs)
        if node.op == "Resize":
            _scale_in_float32(node, outputs[0])
        if node.op in _SHAPED_AS_INPUT:
            outputs = [replace(node.operands[0], producer=None, const=None)]
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        _known[key] = outputs
    return [Value("", value.dtype, value.shape, opaque=value.opaque) for value in outputs]


def _scale_in_float32(node: Node, result: Value) -> None:
    """As runtimes do. ONNX multiplies in float64, where 10 times the float32 nearest to 0.7 is below 7."""
    x, scales = node.operands[0], next(iter(node.inputs[2:]), None)
    cropping = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not scales or scales.const is None or not scales.size or cropping or x.opaque or result.opaque:
        return
    shape = list(result.shape)
    for axis, scale in zip(node.attrs.get("axes") or range(len(shape)), scales.const.flat, strict=False):
        if isinstance(x.shape[axis], int) and isinstance(shape[axis], int):
            shape[axis] += bool(np.float32(x.shape[axis]) * scale >= shape[axis] + 1)
    result.shape = tuple(shape)


def _data(value: Value) -> np.ndarray | None:
    """A constant's content, if it is small enough to be a shape, a list of axes or a scale."""
    most = 4096 if value.dtype.kind == "i" else 16
    return value.const if value.const is not None and value.const.ndim <= 1 and value.size <= most else None


def frozen(item: Any) -> Hashable:
    """An attribute or an array as a dictionary key."""
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, tuple(item.flat) if item.dtype.hasobject else item.tobytes()
    if isinstance(item, tuple | list):
        return tuple(map(frozen, item))
    return item.SerializeToString() if hasattr(item, "SerializeToString") else (type(item).__name__, item)


def _alone(node: Node, count: int, opset: int, fixed: Callable[[Value], np.ndarray | None]) -> onnx.ModelProto:
    """A model of this one node. Inputs for which `fixed` gives an array become initializers."""
    outputs = tuple(Value("", np.dtype(object), ()) for _ in range(count))
    names = {value: f"#{number}" for number, value in enumerate([*node.operands, *outputs])}
    names.update(zip(node.operands[len(node.operands) - len(node.captured) :], node.captured, strict=True))
    proto = protos.node_proto(replace(node, outputs=outputs), opset, names.__getitem__)
    graph = helper.make_graph([proto], "node", [], [onnx.ValueInfoProto(name=names[value]) for value in outputs])
    for value in dict.fromkeys(node.operands):
        if (data := fixed(value)) is None:
            graph.input.append(protos.value_info(names[value], value))
        else:
            graph.initializer.append(numpy_helper.from_array(data, names[value]))
    return protos.make_model(graph, opset, node.domains)


def _is_standard(node: Node) -> bool:
    inner = (x for body in node.bodies for x in protos.all_nodes(body.node))
    return "." not in node.op and all("." not in protos.full_name(x) for x in inner)


def _ask_onnxruntime(node: Node, count: int, opset: int) -> list[Value]:
    """ONNX does not know the runtime's own operators. A shape counts if the runtime infers it and also gives it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        model = _alone(node, count, opset, lambda x: x.const)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise Error(f"ONNX Runtime cannot run it on ({', '.join(x.type for x in node.operands)}): {error}") from None
    results = [None] * count
    if not node.is_dynamic and "." in node.op:  # a loop might not end
        fed = [protos.typed_value(x.name, x.type) for x in model.graph.input]
        with suppress(Exception):
            results = session.run(
                None, {x.name: np.full(x.shape, "" if x.dtype.hasobject else 0, x.dtype) for x in fed}
            )
    outputs = []
    for declared, result in zip(session.get_outputs(), results, strict=True):
        agreed = isinstance(result, np.ndarray) and list(result.shape) == declared.shape
        sizes = declared.shape if agreed else [None] * len(declared.shape) or None
        outputs.append(protos.typed_value("", _parsed_type(declared.type, sizes)))
    return outputs


def _parsed_type(text: str, shape: list[int | None] | None) -> onnx.TypeProto:
    """From the runtime's spelling, such as "seq(map(int64,tensor(float)))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), shape)
    if kind == "map":
        key, _, inner = inner.partition(",")
        return helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), _parsed_type(inner, None))
    return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(
        _parsed_type(inner, None)
    )


def _ask_onnx(node: Node, count: int, opset: int) -> list[Value]:
    try:
        model = _alone(node, count, opset, _data)
        (proto,) = model.graph.node
        if not any(protos.subgraphs(proto)):  # on its own, the checker cannot resolve captured names
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = model.ir_version, {"": opset}
            onnx.checker.check_node(proto, context)
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
        types = ", ".join(value.type for value in node.operands)
        raise Error(f"cannot be applied to ({types}). {_reason(error)}") from None
    return [protos.typed_value("", output.type) for output in inferred.graph.output]


def _keep_carried_shapes(loop: Node, outputs: list[Value]) -> None:
    """ONNX forgets a carried value's shape, even where the body hands it on unchanged."""
    body = loop.attrs["body"]
    for number, (initial, taken, given) in enumerate(
        zip(loop.inputs[2:], body.input[2:], body.output[1:], strict=False)
    ):
        ends = [protos.typed_value("", value.type) for value in (taken, given)]
        if initial and not initial.opaque and all(not end.opaque and end.shape == initial.shape for end in ends):
            outputs[number] = Value("", initial.dtype, initial.shape)


def _reason(error: Exception) -> str:
    """ONNX's message without its layers of prefixes."""
    text = re.sub(r"\[\w+Error\] |Inference error\(s\): |\(op_type:.*?\): ", "", str(error))
    return text.split("==> Context")[0].strip()


def _check_matmul(a: Value, b: Value, **_: Any) -> None:
    if a.shape and b.shape and not agree(a.shape[-1:], b.shape[-2:][:1]):
        raise Error(f"cannot multiply {a.type} by {b.type}. The inner sizes differ; is the weight transposed?")


def _check_gemm(a: Value, b: Value, c: Value | None = None, *, transA: int = 0, transB: int = 0, **_: Any) -> None:
    left, right = (replace(x, shape=x.shape[::-1]) if flip else x for x, flip in ((a, transA), (b, transB)))
    _check_matmul(left, right)
    if c and not stretches(c.shape, (*left.shape[:1], *right.shape[-1:])):
        raise Error(f"cannot add {c.type} to the product of {left.type} and {right.type}.")


def _check_reshape(x: Value, shape: Value, *, allowzero: int = 0, **_: Any) -> None:
    if shape.const is None or shape.const.ndim != 1 or not all(isinstance(size, int) for size in x.shape):
        return
    wanted = shape.const.tolist()
    sizes = [x.shape[i] if size == 0 and not allowzero and i < len(x.shape) else size for i, size in enumerate(wanted)]
    if -1 not in sizes and math.prod(sizes) != x.size:
        raise Error(f"cannot reshape {x.type} to {wanted}. The numbers of elements differ.")


def _check_norm(x: Value, *factors: Value, **_: Any) -> None:
    for factor in factors:
        if not stretches(factor.shape, x.shape):
            raise Error(f"cannot scale or shift {x.type} by {factor.type}.")


def _check_labels(scores: Value, labels: Value, weights: Value | None = None, **_: Any) -> None:
    if len(scores.shape) < 2 or not agree(labels.shape, scores.shape[:1] + scores.shape[2:]):
        raise Error(f"cannot score {scores.type} against labels {labels.type}. Classes go on axis 1 of the scores.")
    if weights and not agree(weights.shape, scores.shape[1:2]):
        raise Error(f"needs one weight for each class of {scores.type}, not {weights.type}.")


def _check_gather_elements(x: Value, indices: Value, *, axis: int = 0, **_: Any) -> None:
    pairs = [pair for i, pair in enumerate(zip(x.shape, indices.shape, strict=False)) if i != axis % len(x.shape)]
    larger = any(isinstance(a, int) and isinstance(b, int) and b > a for a, b in pairs)
    if larger or len(x.shape) != len(indices.shape):
        raise Error(f"cannot index {x.type} by {indices.type}. Indices need its rank and, off the axis, no more sizes.")


def _check_transpose(x: Value, *, perm: tuple[int, ...] | None = None) -> None:
    if perm is not None and sorted(perm) != list(range(len(x.shape))):
        raise Error(f"cannot put the axes of {x.type} in the order {list(perm)}. Name each axis once.")


def _check_slice(x: Value, *bounds: Value, **_: Any) -> None:
    if any(len(bound.shape) != 1 for bound in bounds):
        raise Error("takes its starts, ends, axes and steps as lists.")


_CHECKS: dict[str, Callable[..., None]] = {
    "MatMul": _check_matmul,
    "Gemm": _check_gemm,
    "Transpose": _check_transpose,
    "Slice": _check_slice,
    "Reshape": _check_reshape,
    "LayerNormalization": _check_norm,
    "RMSNormalization": _check_norm,
    "SoftmaxCrossEntropyLoss": _check_labels,
    "NegativeLogLikelihoodLoss": _check_labels,
    "GatherElements": _check_gather_elements,
}
