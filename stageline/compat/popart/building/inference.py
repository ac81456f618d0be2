"""The types of a PopART model's tensors, node by node, as far as they can be known."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.backends import find_backend
from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import Rewriter
from stageline.compiler.importing.importer import import_model
from stageline.compiler.plan import Plan
from stageline.frontend.dialects import graphcore, popart_files
from stageline.frontend.dialects.context import Context
from stageline.frontend.dialects.old_forms import DOMAIN, OLD_FORMS
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.frontend.source import OLDEST_WORKING_OPSET, Source
from stageline.ir import protos
from stageline.ir.dtypes import BOOL, INT64, as_dtype, widened
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Place, Role, Value
from stageline.runtime.options import purpose

_MOST_SHOWN = 256  # elements of a constant that may decide a shape
_SIZED = ("Reshape", "Expand", "Tile", "ConstantOfShape", "Pad", "TopK")  # by integers that ONNX wants as int64
_MISTAKES = Error, TypeError, KeyError, IndexError, AttributeError, onnx.shape_inference.InferenceError


class Types(ChainMap[str, Value]):
    """Small constants have their content."""

    def hold(self, name: str, array: np.ndarray) -> None:
        self[name] = Value(name, array.dtype, array.shape, const=array if array.size <= _MOST_SHOWN else None)

    def declare(self, values: Iterable[onnx.ValueInfoProto]) -> None:
        for value in (protos.typed_value(x.name, x.type) for x in values if x.name not in self):
            self.update({} if value.opaque else {value.name: value})

    def infer(self, node: onnx.NodeProto, opset: int) -> None:
        """A mistake leaves the outputs unknown here, and is reported when a session reads the model."""
        op, inputs = protos.full_name(node), [self.get(name) for name in node.input]
        if op == "Constant" and (given := next((x.t for x in node.attribute if x.name == "value"), None)):
            packed = popart_files.unpacked(given, marked=True)
            return self.hold(node.output[0], numpy_helper.to_array(given) if packed is None else packed)
        results: Sequence[Value | None] = ()
        if node.op_type == "BatchNormalization" and all(inputs):
            results = [replace(x, const=None) for x in (inputs[0], *inputs[3:], *inputs[3:]) if x]
        elif any(protos.subgraphs(node)):
            results = self._through_body(node, inputs, opset)
        elif all(value or not name for name, value in zip(node.input, inputs, strict=True)):
            by_rule = "." in op or op in ("Upsample", "Scatter")
            with suppress(*_MISTAKES):
                results = _by_rule(node, inputs) if by_rule else _by_onnx(node, inputs, opset)
            if not by_rule and _is_doubtful(node, inputs, results, opset):
                with suppress(*_MISTAKES):
                    results = _by_compiler(node, inputs, results, opset)
        self.update({name: x for name, x in zip(node.output, results, strict=False) if name and x and not x.opaque})
        return None

    def _through_body(self, node: onnx.NodeProto, inputs: list[Any], opset: int) -> Sequence[Value | None]:
        attrs = {x.name: protos.attribute_value(x) for x in protos.real_attributes(node)}
        body, carried, trips = next(protos.subgraphs(node)), len(node.output), None
        if node.op_type == "If":
            inputs = []
        elif node.op_type == "Loop":
            carried, trips = len(inputs) - 2, inputs[0] and inputs[0].number
            inputs = [Value("", INT64, ()), Value("", BOOL, ()), *inputs[2:]]
        elif node.op_type == "Scan":
            carried = len(inputs) - attrs["num_scan_inputs"]
            if opset < 9 or not all(inputs):
                return ()
            for at, axis in enumerate(attrs.get("scan_input_axes") or [0] * attrs["num_scan_inputs"], start=carried):
                sizes = list(inputs[at].shape)
                trips, inputs[at] = sizes.pop(axis), Value("", inputs[at].dtype, ())
                inputs[at].shape = tuple(sizes)
        inner = self.new_child()
        inner.maps[0].update(types_declared(body))
        for formal, given in zip(body.input, inputs, strict=False):
            if given:
                inner[formal.name] = given if node.op_type == "Call" else replace(given, const=None)
        for each in body.node:
            inner.infer(each, opset)
        results = [
            (x := inner.get(output.name)) and replace(x, const=None) for output in body.output[node.op_type == "Loop" :]
        ]
        for at, axis in enumerate(attrs.get("scan_output_axes") or [0] * (len(results) - carried), start=carried):
            if stacked := results[at]:
                axis %= len(stacked.shape) + 1
                stacked.shape = *stacked.shape[:axis], trips, *stacked.shape[axis:]
        return results


def types_declared(body: onnx.GraphProto) -> Types:
    types = Types()
    types.declare(body.input)
    return types


def _by_onnx(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Value]:
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    if node.op_type == "Shape" and all(isinstance(size, int) for size in inputs[0].shape):
        return [Value("", INT64, (len(inputs[0].shape),), const=np.array(inputs[0].shape, INT64))]
    plain = onnx.NodeProto(
        op_type=node.op_type, input=node.input, output=node.output, attribute=protos.real_attributes(node)
    )
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([plain], "node", [protos.value_info(*pair) for pair in given.items()], outputs)
    for position, (name, value) in enumerate(given.items()):
        if value.const is not None and (position or node.op_type in ("ConstantOfShape", "Range")):
            wide = value.dtype.kind in "iu" and node.op_type in _SIZED
            graph.initializer.append(numpy_helper.from_array(value.const.astype(INT64 if wide else value.dtype), name))
            graph.input[position].type.tensor_type.elem_type = graph.initializer[-1].data_type
    found = {x.name: x.type for x in onnx.shape_inference.infer_shapes(protos.make_model(graph, opset)).graph.output}
    results = [protos.typed_value(name, found.get(name, onnx.TypeProto())) for name in node.output]
    if node.op_type == "Dropout":  # of whose mask old opsets say nothing
        results[1:] = [replace(inputs[0], const=None) if x.opaque else x for x in results[1:]]
    return results


def is_fixed(x: Value | None) -> bool:
    return x is not None and not x.opaque and all(isinstance(size, int) for size in x.shape)


def _is_doubtful(node: onnx.NodeProto, inputs: list[Any], results: Sequence[Any], opset: int) -> bool:
    """ONNX folds nothing, and in old opsets it knows neither negative axes nor broadcasting, as PopART does."""
    given = list(filter(None, inputs))
    if not all(map(is_fixed, given)):
        return False
    backwards = any(min([x.i, *x.ints]) < 0 for x in node.attribute if x.name in ("axis", "axes"))
    return (
        not (results and all(map(is_fixed, results)))
        or all(x.const is not None for x in given)
        or (opset < 11 and backwards)
        or (opset < 8 and len({x.shape for x in given}) > 1)
    )


def _by_compiler(node: onnx.NodeProto, inputs: list[Any], guesses: Sequence[Any], opset: int) -> list[Any]:
    """From a model of this node alone. What ONNX has guessed stands where the compiler does not know."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    feeds = {name: x for name, x in given.items() if x.const is None}
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([], "node", [protos.value_info(*pair) for pair in feeds.items()], outputs)
    for name in (name for name in given if name not in feeds):
        graph.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(given[name].const)))
    graph.node.add(op_type=node.op_type, input=node.input, output=node.output, attribute=protos.real_attributes(node))
    popart_files.unpack(graph, marked=True)
    model = protos.make_model(graph, opset)
    model.opset_import.add(domain=popart_files.GRAPHCORE, version=1)
    source = Source(model)
    request = purpose(source, dict.fromkeys(source.outputs, 1), find_backend("native"), None, None, None, ())
    plan = Plan(Graph(source.opset))
    import_model(plan, replace(request, shapes={name: x.shape for name, x in feeds.items()}))
    results = []
    for name, guess in itertools.zip_longest(node.output, guesses):
        if (x := plan.graph.outputs.get(name)) is None or x.opaque:
            results.append(guess)
            continue
        like = guess if guess and not guess.opaque else next(iter(given.values()), x)
        dtype = like.dtype if widened(like.dtype) == x.dtype else x.dtype
        shown = x.const is not None and x.size <= _MOST_SHOWN
        results.append(Value("", dtype, x.shape, const=np.asarray(x.const, dtype) if shown else None))
    return results


def _by_rule(node: onnx.NodeProto, inputs: list[Any]) -> list[Value]:
    """The compiler's own reading of the node, in which half floats are float32."""
    op, b = protos.full_name(node), Rewriter(Graph(OLDEST_WORKING_OPSET))
    attrs = {x.name: protos.attribute_value(x) for x in protos.real_attributes(node)}
    if op == f"{GRAPHCORE}.Init":
        return [Value("", as_dtype(attrs["data_type"]), tuple(attrs.get("shape", ())))]
    with b.at(Place(), op):
        tensors = [x and _stand_in(b, f"x{n}", x) for n, x in enumerate(inputs)]
        if op in graphcore.IN_CONTEXT:
            results = graphcore.IN_CONTEXT[op](Context(b, 1, lambda x, ratio: x), *tensors, **attrs)
        else:
            results = (graphcore.OPERATORS.get(op) or OLD_FORMS[f"{DOMAIN}.{op}"])(*tensors, **attrs)
    first = inputs[op == f"{GRAPHCORE}.AttentionMask"].dtype
    if op == f"{GRAPHCORE}.NormalizeImage" and first == np.uint8:
        first = np.dtype(np.float16)
    results = results if isinstance(results, tuple | list) else [results]
    return [Value("", first if x.dtype == widened(first) else x.dtype, x.shape) for x in results]


def _stand_in(b: Emitter, name: str, x: Value) -> Any:
    dtype = widened(x.dtype)
    return b.declare(name, dtype, x.shape, Role.FEED) if x.const is None else b.constant(x.const, dtype)


def standard_opset(model: onnx.ModelProto) -> int | None:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)


def types_of(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> Types:
    types, opset = Types(), standard_opset(model) or 10
    for name, array in arrays.items():
        types.hold(name, array)
    types.declare(model.graph.input)
    for node in model.graph.node:
        types.infer(node, opset)
    types.declare([*model.graph.value_info, *model.graph.output])
    return types
