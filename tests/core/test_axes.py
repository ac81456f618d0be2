"""What each operator's description says of its axes is what ONNX Runtime does."""

import numpy as np
import pytest
from oracles import assert_close, normal, stock_onnxruntime

import stageline as sl
from stageline.ir.parts import PARTIAL
from stageline.ops.axes import described_axes
from stageline.ops.elementwise import ELEMENTWISE
from stageline.ops.tables import AXES

X, IMAGES = normal(3, 4, 5), normal(3, 4, 5, 5)
INDICES = np.random.default_rng(0).integers(3, size=(3, 2, 2))
WINDOW = {"kernel_shape": [2, 2]}


def recurrent(op, gates, states):
    weights = normal(1, 2 * gates, 5), normal(1, 2 * gates, 2), normal(1, 4 * gates)
    inputs = X, *weights, np.array([3, 1, 2, 3], np.int32), *[normal(1, 4, 2)] * states
    return op, inputs, {"hidden_size": 2, "outputs": 1 + states}, 1


# The operator, its inputs and attributes, and how many axes it has. An array is fed, and anything else is a constant.
CASES = [
    ("Where", (X > 0, normal(4, 1), X[:, :1]), {}, 3),
    ("CastLike", (X, np.zeros(2)), {}, 3),
    ("Dropout", (X,), {"outputs": 2}, 3),
    ("MatMul", (X, normal(2, 1, 5, 6)), {}, 5),
    ("MatMul", (X, normal(5)), {}, 3),
    ("MatMul", (normal(4), X), {}, 3),
    ("Gemm", (X[0], normal(6, 4), normal(6)), {"transA": 1, "transB": 1}, 2),
    ("Gemm", (X[0], normal(5, 6), normal(4, 1)), {}, 2),
    ("Einsum", (X, normal(5, 6)), {"equation": "bsd,df->bfs"}, 4),
    ("Einsum", (X, normal(1, 5, 2)), {"equation": "...ij,...jk"}, 4),
    ("Einsum", (IMAGES,), {"equation": "abii->bi"}, 2),
    ("Gather", (X, INDICES[0]), {"axis": 1}, 4),
    ("GatherND", (IMAGES, INDICES), {"batch_dims": 1}, 3),
    ("GatherND", (X, INDICES), {}, 3),
    ("TopK", (X, [2]), {"axis": 1}, 2),
    *((op, (X,), {"axis": 1}, 2) for op in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")),
    ("LayerNormalization", (X, normal(4, 5)), {"axis": 1, "outputs": 3}, 1),
    ("RMSNormalization", (X, normal(5)), {}, 2),
    ("ReduceSum", (X, [0, -1]), {"keepdims": 0}, 3),
    *((op, (X, [1]), {}, 3) for op in ("ReduceMax", "ReduceMin")),
    *((f"Reduce{op}", (X, [1]), {"keepdims": 0}, 2) for op in ("Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp")),
    ("ReduceLogSum", (abs(X), [0]), {}, 2),
    *((op, (X,), {"axis": 1, "keepdims": 0}, 2) for op in ("ArgMax", "ArgMin")),
    ("CumSum", (X, -2), {}, 2),
    ("Reshape", (X, [-1, 2, 10]), {}, 2),
    ("Flatten", (X,), {}, 2),
    ("Squeeze", (X[:, None], [1]), {}, 3),
    ("Unsqueeze", (X, [1]), {}, 3),
    ("Transpose", (X,), {}, 3),
    ("Transpose", (X,), {"perm": [1, 2, 0]}, 3),
    ("Slice", (X, [0, -1], [9, -9], [0, 1], [1, -1]), {}, 2),
    ("Concat", (X, X[:, :2]), {"axis": 1}, 2),
    ("Split", (X, [1, 3]), {"axis": 1}, 2),
    ("Conv", (IMAGES, normal(6, 4, 2, 2)), {}, 3),
    ("Conv", (IMAGES, normal(6, 4, 2, 2), normal(6)), {}, 2),
    ("Conv", (IMAGES, normal(6, 2, 2, 2)), {"group": 2}, 1),
    ("ConvTranspose", (IMAGES, normal(4, 6, 2, 2)), {}, 1),
    ("MaxPool", (IMAGES,), WINDOW | {"outputs": 2}, 2),
    *((op, (IMAGES,), WINDOW, 2) for op in ("AveragePool", "LpPool")),
    *((op, (IMAGES,), {}, 2) for op in ("GlobalMaxPool", "GlobalAveragePool")),
    recurrent("RNN", 1, 1),
    recurrent("GRU", 3, 1),
    recurrent("LSTM", 4, 2),
]


def applied(op, inputs, attrs):
    """The node, and its results."""
    b, feeds = sl.Builder(), {f"x{n}": x for n, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    tensors = {name: b.input(name, x.dtype, x.shape) for name, x in feeds.items()}
    results = getattr(b.op, op)(*(tensors.get(f"x{n}", x) for n, x in enumerate(inputs)), **attrs)
    results = results if isinstance(results, tuple) else [results]
    model = b.model({f"y{n}": y for n, y in enumerate(results)})
    return results[0].value.producer, list(stock_onnxruntime(model, feeds).values())


def parts_of(node, axis, inputs):
    """The inputs for the axis's first step, and for the rest."""
    first, rest = list(inputs), list(inputs)
    for position, x in enumerate(inputs):
        if (dim := axis.in_input(node, position)) is not None:
            first[position], rest[position] = np.split(x, [x.shape[dim] // axis.size], dim)
    if node.op == "Reshape":
        first[1] = rest[1] = [-1 if dim == axis.in_output(node) else n for dim, n in enumerate(node.output.shape)]
    return first, rest


@pytest.mark.parametrize(("op", "inputs", "attrs", "count"), CASES, ids=[case[0] for case in CASES])
def test_an_axis_can_be_computed_in_parts(op, inputs, attrs, count):
    node, whole = applied(op, inputs, attrs)
    axes = described_axes(node)
    assert len(axes) == count
    for axis in axes:
        parts = [applied(op, part, attrs)[1] for part in parts_of(node, axis, inputs)]
        for dim, expected, *results in zip(axis.outputs, whole, *parts, strict=False):
            reduce = np.add if dim == PARTIAL else np.minimum if op == "ReduceMin" else np.maximum
            joined = np.concatenate(results, dim) if isinstance(dim, int) else reduce(*results)
            assert_close(joined.astype(float), expected.astype(float), name=str(axis))


def test_every_description_of_a_standard_operator_has_a_case():
    described = {op for op in AXES if "." not in op} - ELEMENTWISE
    # Two are given their sizes as numbers, and the third is newer than the builder's opset.
    assert described - {case[0] for case in CASES} == {"Expand", "ConstantOfShape", "CumProd"}


def test_axes_that_are_fed_have_no_description():
    assert described_axes(applied("CumSum", (X, np.array(1)), {})[0]) is None
