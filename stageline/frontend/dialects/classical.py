"""The operators of `ai.onnx.ml` that have a gradient, as standard ones. scikit-learn's converter writes them.

A linear model keeps its parameters in attributes. They become weights here, and `write_coefficients` puts them back.
A rule gives None for a form that it does not cover. That node runs on ONNX Runtime, and has no gradient.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stageline.builder.emitter import Emitter
from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32, FLOAT64, INT64, OBJECT, onnx_type
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Place, Role
from stageline.ir.operators import ML
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

LINEAR = ("LinearClassifier", "LinearRegressor")
_TRANSFORMS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}

rule = _DEFINITIONS = Rules()


class Definer(Emitter):
    """Replaces nodes by their definitions. It knows no shapes, so a definition must hold for any rank."""

    def __init__(self, opset: int, names: Iterable[str], dtypes: Mapping[str, np.dtype]) -> None:
        super().__init__(Graph(opset, names=dict.fromkeys(names, 0)))
        self._dtypes = dtypes
        self.weights: dict[str, np.ndarray] = {}
        self.constants: dict[str, np.ndarray] = {}

    def defined(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The nodes that stand in for this one, which may be itself."""
        if node.domain != ML or node.op_type not in _DEFINITIONS:
            return [node]
        attrs = {x.name: protos.attribute_value(x) for x in protos.real_attributes(node)}
        self.graph.nodes, self._node = [], node
        with self.at(Place(), node.name or _last_output(node)):
            results = _DEFINITIONS[node.op_type](*map(self._unranked, node.input), **attrs)
        if results is None:
            return [node]
        for name, result in zip(node.output, [results] if isinstance(results, Tensor) else results, strict=False):
            result.value.name = name or result.name
        operands = (value for each in self.graph.nodes for value in each.operands)
        self.constants |= {value.name: value.const for value in operands if value.const is not None}
        made = [protos.node_proto(each, self.graph.opset, lambda value: value.name) for each in self.graph.nodes]
        for each in made:
            each.name = node.name if _last_output(node) in each.output else each.output[0]
        return made

    def parameter(self, attribute: str, content: np.ndarray) -> Tensor:
        weight = self.declare(weight_name(self._node, attribute), FLOAT32, content.shape, Role.WEIGHT)
        self.weights[weight.name] = content
        return weight

    def _unranked(self, name: str) -> Tensor:
        """A tensor whose type is not declared passes for float32, so rules cast whatever their input seems to be."""
        dtype = FLOAT32 if self._dtypes.get(name, OBJECT) == OBJECT else self._dtypes[name]
        unranked = helper.make_tensor_type_proto(onnx_type(dtype), None)
        return self.tensor(protos.typed_value(name, unranked))


def write_coefficients(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> None:
    """Gives each linear model's attributes the content of the weights that were made from them."""
    for node in (node for node in graph.node if node.domain == ML and node.op_type in LINEAR):
        for attribute in (x for x in node.attribute if weight_name(node, x.name) in arrays):
            numbers = arrays[weight_name(node, attribute.name)].reshape(-1)
            mirrored = 2 * numbers.size == len(attribute.floats)
            attribute.floats[:] = (np.concatenate([-numbers, numbers]) if mirrored else numbers).tolist()


def _last_output(node: onnx.NodeProto) -> str:
    return next(filter(None, reversed(node.output)))


def weight_name(node: onnx.NodeProto, attribute: str) -> str:
    return f"{_last_output(node)}/{attribute}"


def _single(x: Tensor) -> Tensor:
    return x.op.Cast(x, to=FLOAT32)


def _as_rows(x: Tensor) -> Tensor:
    """A vector becomes one row. Anything else stays as it is."""
    return x.op.Expand(x, [1, 1])


@rule("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Tensor:
    x = x if x.dtype == FLOAT64 else _single(x)
    return _single((x - np.array(offset, x.dtype)) * np.array(scale, x.dtype))


@rule("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor | None:
    """A row whose norm is 0 stays as it is. "MAX" is the largest number, not the largest magnitude."""
    if norm not in ("MAX", "L1", "L2"):
        return None
    x = _single(x)
    terms = x * x if norm == "L2" else abs(x) if norm == "L1" else x
    size = (terms.max if norm == "MAX" else terms.sum)(-1, keepdims=True)
    size = x.op.Where(size == 0, 1, size)
    return x / (x.op.Sqrt(size) if norm == "L2" else size)


@rule("Imputer")
def imputer(
    x: Tensor, *, imputed_value_floats: Sequence[float] = (), replaced_value_float: float = 0.0, **_: Any
) -> Tensor | None:
    if not imputed_value_floats:
        return None
    missing = x.op.IsNaN(_single(x)) if np.isnan(replaced_value_float) else _single(x) == replaced_value_float
    return x.op.Where(missing, x.op.CastLike(np.array(imputed_value_floats, FLOAT32), x), x)


@rule("ArrayFeatureExtractor")
def columns(x: Tensor, indices: Tensor) -> Tensor:
    return _as_rows(x.op.Gather(x, x.op.Cast(indices, to=INT64).reshape(-1), axis=-1))


def _affine(x: Tensor, coefficients: np.ndarray, intercepts: np.ndarray) -> Tensor:
    b: Any = x.builder
    bias = b.parameter("intercepts", intercepts) if intercepts.size else None
    return x.op.Gemm(_as_rows(_single(x)), b.parameter("coefficients", coefficients), bias, transB=1)


def _matrix(coefficients: Sequence[float], rows: int) -> np.ndarray:
    if rows < 1 or not coefficients or len(coefficients) % rows:
        raise Error(f"A linear model has {len(coefficients)} coefficients, which do not make {rows} equal rows.")
    return np.array(coefficients, FLOAT32).reshape(rows, -1)


@rule("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor | None:
    if post_transform not in (_TRANSFORMS if targets > 1 else ["NONE"]) or len(intercepts) not in (0, targets):
        return None
    scores = _affine(x, _matrix(coefficients, targets), np.array(intercepts, FLOAT32))
    return x.builder.call(_TRANSFORMS[post_transform], scores)


@rule("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    multi_class: int = 0,
) -> tuple[Tensor, Tensor] | None:
    classes = np.array(classlabels_strings, OBJECT) if classlabels_strings else np.array(classlabels_ints, INT64)
    if post_transform not in _TRANSFORMS or not 2 <= len(classes) == len(intercepts):
        return None
    matrix, bias = _matrix(coefficients, len(classes)), np.array(intercepts, FLOAT32)
    # A model of two classes has one score, which is stored with both signs. Trained apart, the two would drift.
    if len(classes) == 2 and matrix.any() and np.array_equal(matrix[0], -matrix[1]) and bias[0] == -bias[1]:
        score = _affine(x, matrix[1:], bias[1:])
        scores = x.op.Concat(-score, score, axis=1)
    else:
        scores = _affine(x, matrix, bias)
    label = x.op.Gather(classes, x.op.ArgMax(scores, axis=1, keepdims=0))
    return label, x.builder.call(_TRANSFORMS[post_transform], scores)
