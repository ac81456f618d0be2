"""The bodies of an If or a Loop that stays as it is, written again in the operators that ONNX Runtime has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from stageline.builder.emitter import Emitter
from stageline.builder.writer import write_graph
from stageline.compiler.graph.rewriting import Rewriter, drop_dead_nodes
from stageline.ir import protos
from stageline.ir.dtypes import BOOL, INT64
from stageline.ir.graph import Graph, Role, Value
from stageline.ops.tables import DEFINITIONS, SIGNATURES
from stageline.ops.tensor import Tensor

# Takes an emitter, a body, its arguments and the tensors that it captures, and gives the body's results.
Read = Callable[["BodyWriter", onnx.GraphProto, Sequence[Tensor], Mapping[str, Tensor]], list[Any]]


class BodyWriter(Rewriter):
    """Our own operators become their definitions."""

    def emit(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any], **how: Any) -> tuple[Tensor, ...]:
        if op not in SIGNATURES:
            return super().emit(op, inputs, attrs, **how)
        results = DEFINITIONS[op](*inputs, **attrs)
        return (results,) if isinstance(results, Tensor) else tuple(results)


def with_standard_bodies(
    b: Emitter, read: Read, op: str, inputs: list[Any], attrs: dict[str, Any], captured: Mapping[str, Tensor]
) -> list[Tensor] | None:
    """The node's results. None if the shapes in a body are not fixed."""
    carried = [x.value for x in inputs[2:]]
    formals = [Value("", INT64, ()), Value("", BOOL, ()), *carried] if op == "Loop" else []
    bodies, shapes = {}, []
    for key, body in attrs.items():
        inner = BodyWriter(Graph(b.graph.opset, names=b.graph.names, domains=b.graph.domains))
        arguments = [_stand_in(inner, x, b.graph.fresh_name("body")) for x in formals]
        seen = {
            name: _stand_in(inner, x.value, x.name) if x.value.const is None else inner.constant(x.value.const, x.dtype)
            for name, x in captured.items()
        }
        with inner.at(b.current_place, "body"):
            results = read(inner, body, arguments, seen)
        if not all(isinstance(x, Tensor) and not x.value.opaque for x in results):
            return None
        with inner.at(b.current_place, "body"):
            results[: len(formals[1:])] = map(_carried_on, results, formals[1:])
        inner.graph.outputs = {b.graph.fresh_name("body"): x.value for x in results}
        drop_dead_nodes(inner.graph)
        bodies[key] = write_graph(inner.graph, [x.value for x in arguments], inner.graph.outputs)
        for node in bodies[key].node:
            node.name = node.output[0]
        shapes.append([x.shape for x in results])
    fixed = [x.shape for x in carried]
    if op == "Loop" and shapes[0][1 : 1 + len(fixed)] != fixed:
        return None
    free = {name for body in bodies.values() for name in protos.free_names(body)}
    values = {x.name: x.value for x in captured.values() if x.name in free}
    outputs = b.emit(op, inputs, bodies, count=len(shapes[0]) - (op == "Loop"), captured=values)
    return [
        *(x.op.Reshape(x, shape, allowzero=1) for x, shape in zip(outputs, fixed, strict=False)),
        *outputs[len(fixed) :],
    ]


def _carried_on(x: Tensor, formal: Value) -> Tensor:
    """PopART has one kind of integer, and its condition may have an axis."""
    x = x.astype(formal.dtype) if {x.dtype.kind, formal.dtype.kind} <= set("biu") else x
    return x.reshape([]) if formal.dtype == BOOL and not formal.shape and x.shape == (1,) else x


def _stand_in(b: Emitter, like: Value, name: str) -> Tensor:
    return b.tensor(Value(name, like.dtype, like.shape, Role.FEED))
