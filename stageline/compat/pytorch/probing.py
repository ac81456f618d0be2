"""Running an imported model once, without randomness, for its tensors and their gradients."""

import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.compiler.plan import grad
from stageline.compiler.training.optimizers import SGD
from stageline.ir import protos
from stageline.runtime.distributed.world import on_its_own
from stageline.train.session import Session

# Both sides take these for every random number. Dropout thus keeps all elements, and its ratio shows in their scale.
UNIFORM, NORMAL = 0.1618, 0.618

_LOSS, _ZERO = "stageline/check/loss", "stageline/check/zero"


@dataclass
class Results:
    tensors: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]
    losses: list[str]  # the outputs that the gradients come from


def cotangent(name: str, shape: Sequence[int]) -> np.ndarray:
    """Weights for an output's elements, of length 1. A plain sum would hide mistakes: that of a softmax is constant."""
    weights = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return np.asarray(weights / (np.linalg.norm(weights) or 1))


def probe(
    model: onnx.ModelProto,
    feeds: Mapping[str, np.ndarray],
    tensors: Sequence[str],
    losses: Mapping[str, Sequence[int]],
    gradients: Sequence[str],
) -> Results:
    """Runs as in training. `losses` has the shapes of the outputs that the gradients come from."""
    model, feeds = protos.copied(model), {**feeds, _ZERO: np.zeros((), np.float32)}
    _pin(model.graph)
    cotangents = {name: cotangent(name, shape) for name, shape in losses.items()}
    _add_loss(model.graph, cotangents)
    # ONNX Runtime needs nothing compiled, but it lacks many operators for doubles.
    doubles = any(x.data_type == onnx.TensorProto.DOUBLE for x in model.graph.initializer)
    options: dict[str, Any] = {"backend": None if doubles else "onnxruntime", "devices": 1, "trainable": []}
    outputs = [*tensors, *map(grad, [*gradients, _ZERO])]
    with (
        warnings.catch_warnings(action="ignore"),
        on_its_own(),
        Session(model, loss=_LOSS, optimizer=SGD(0), outputs=outputs, **options) as session,
    ):
        found = session.run(feeds)
    return Results({x: found[x] for x in tensors}, {x: found[grad(x)] for x in gradients}, list(losses))


def _add_loss(graph: onnx.GraphProto, cotangents: Mapping[str, np.ndarray]) -> None:
    """Its first term is fed, so that there is always something to differentiate."""
    graph.input.append(helper.make_tensor_value_info(_ZERO, onnx.TensorProto.FLOAT, []))
    terms = [_ZERO]
    for name, weights in cotangents.items():
        constant, single, product, total = (f"{_LOSS}/{name}/{number}" for number in range(4))
        graph.node.extend(
            [
                _constant(constant, weights),
                helper.make_node("Cast", [name], [single], to=onnx.TensorProto.FLOAT),
                helper.make_node("Mul", [single, constant], [product]),
                helper.make_node("ReduceSum", [product], [total], keepdims=0),
            ]
        )
        terms.append(total)
    graph.node.append(helper.make_node("Sum", terms, [_LOSS]))


def _constant(name: str, content: np.ndarray | float) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(content, np.float32)))


def _pin(graph: onnx.GraphProto) -> None:
    """No node draws a uniform or a normal number."""
    nodes = [pinned for node in map(protos.copied, graph.node) for pinned in _pinned(node)]
    del graph.node[:]
    graph.node.extend(nodes)
    for body in (body for node in graph.node for body in protos.subgraphs(node)):
        _pin(body)


def _pinned(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    op, y = node.op_type, node.output[0]
    attrs = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def call(op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else f"{y}/pinned{len(nodes)}/{at}" for at, x in enumerate(inputs)]
        nodes.extend(_constant(name, x) for name, x in zip(names, inputs, strict=True) if not isinstance(x, str))
        nodes.append(helper.make_node(op, names, [f"{y}/pinned{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    if op == "Dropout" and len(node.input) > 1:
        chance = call("Sub", 1.0, call("Cast", node.input[1], to=onnx.TensorProto.FLOAT))
        factor = call("Where", call("Less", UNIFORM, chance), call("Reciprocal", chance), 0.0)
        factor = call("Where", node.input[2], factor, 1.0) if len(node.input) > 2 else factor
        result = call("Mul", node.input[0], call("CastLike", factor, node.input[0]))
        node.input[:], node.output[0] = node.input[:1], f"{y}/undropped"  # it stays for its mask
    elif op == "Bernoulli":
        drawn = call("Less", call("CastLike", UNIFORM, node.input[0]), node.input[0])
        node.output[0] = f"{y}/drawn"
        result = call("CastLike", drawn, node.output[0])
    elif op.startswith(("RandomUniform", "RandomNormal")):
        low, high = attrs.get("low", 0.0), attrs.get("high", 1.0)
        number = (
            low + (high - low) * UNIFORM
            if "Uniform" in op
            else attrs.get("mean", 0.0) + attrs.get("scale", 1.0) * NORMAL
        )
        node.output[0] = f"{y}/drawn"
        result = call("Expand", call("CastLike", number, node.output[0]), call("Shape", node.output[0]))
    else:
        yield node
        return
    yield from (node, *nodes, helper.make_node("Identity", [result], [y]))
