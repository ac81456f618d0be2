import numpy as np
import onnx
import pytest
from oracles import assert_all_close, assert_close, mlp, normal, stock_onnxruntime

import stageline as sl

X, N = normal(4, 5, 6), np.arange(-6, 6).reshape(3, 4)


@pytest.mark.parametrize(
    ("array", "function"),
    [
        (X, lambda x: (2 - x) * x / 3 + -(abs(x) ** 2) + 2**x),
        (X, lambda x: normal(3, 5) @ x @ normal(6, 2) + normal(2)),
        (X, lambda x: (x > 0) & ~(x >= 1) | (x < -1) ^ (x <= -2)),
        (X, lambda x: x % 0.7 + x // 0.7),
        (N, lambda n: n % 5 + n // -4 + (n & 3) + (n == 1).astype("int64") - (n != 2).astype("int64")),
        (X, lambda x: x[1, ::-2, None, 2:-1]),
        (X, lambda x: x[..., -1]),
        (X * 1e9, lambda x: x % -7.0),
        (np.array([-(2**31), 2**31 - 1], np.int32), lambda n: n // 3),
        (X, lambda x: x.reshape(np.array([20, 6])).sum(np.int64(1))),
        (X, lambda x: x[:, [[0, 2], [4, 4]]]),
        (X, lambda x: x.T.reshape(-1, 10).swapaxes(0, -1)),
        (X, lambda x: x.sum(1) + x.mean((0, 2), keepdims=True)[0, 0] - x.max() * x.min(-2)),
    ],
)
@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.sampled
def test_tensors_behave_as_numpy_arrays(array, function, opset):
    b = sl.Builder(opset=opset)
    y, expected = function(b.input("x", array.dtype, array.shape)), function(array)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    model = b.model({"y": y})
    assert_close(stock_onnxruntime(model, {"x": array})["y"], expected)
    assert_close(sl.Session(model).run({"x": array})["y"], expected)


def test_operators_with_attributes_optional_inputs_and_several_outputs():
    b = sl.Builder()
    x = b.input("x", "float32", [1, 2, 6, 6])
    convolved = b.op.Conv(x, b.weight("w", normal(3, 2, 3, 3)), pads=[1, 1, 1, 1], strides=(2, 2))
    resized = b.op.Resize(convolved, None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    values, indices = b.op.TopK(resized, [2], axis=1)
    pooled, where = b.op.MaxPool(values, kernel_shape=[2, 2], outputs=2)
    normalised = b.op.GroupNormalization(pooled, [1.0, 2.0], [0.0, 1.0], num_groups=1)
    outputs = {
        "indices": b.op.Cast(indices, to="int32"),
        "where": where,
        "y": b.op.Einsum(normalised, equation="abcd->db"),
    }
    assert [tensor.shape for tensor in outputs.values()] == [(1, 2, 6, 6), (1, 2, 5, 5), (5, 2)]
    model, feeds = b.model(outputs), {"x": normal(1, 2, 6, 6)}
    with sl.Session(model) as session:
        assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))
        assert session.report().fallbacks.keys() >= {"Einsum", "TopK"}


def test_loops_and_sequences():
    b = sl.Builder()
    x = b.input("x", "float32", [2])
    body = b.subgraph(lambda i, going, total: (going, total * x, i), [("int64", []), ("bool", []), ("float32", [2])])
    power, _ = b.op.Loop(3, True, x, body=body)
    parts = b.op.SequenceConstruct(x, b.op.Reshape(power, [2]))
    model = b.model({"y": b.op.Reshape(b.op.ConcatFromSequence(parts, axis=0), [4])})
    assert stock_onnxruntime(model, {"x": np.array([2, 3], np.float32)})["y"].tolist() == [2, 3, 16, 81]


def test_attention_runs_in_stock_onnx_runtime_at_any_size():
    b = sl.Builder()
    x, segments = b.input("x", "float32", ["batch", "length", 8]), b.input("segments", "int64", ["batch", "length"])
    y = b.attention(x, x, x, heads=2, segments=segments, causal=True, dropout=0.5)
    model = b.model({"y": b.attention(y, x, x, heads=4, bias=x[:, None, None, :, 0], scale=2)})
    with sl.Session(model) as session:
        for batch, length in [(1, 1), (2, 5), (3, 3)]:
            feeds = {"x": normal(batch, length, 8), "segments": np.arange(batch * length).reshape(batch, -1) // 2}
            assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))


def test_every_standard_operator_is_there():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert set(dir(sl.Builder().op)) == standard
    assert not hasattr(sl.Builder().op, "Rellu")


def test_scopes_name_things():
    b = sl.Builder()
    with b.scope("outer"), b.scope("inner"):
        w = b.weight("w", np.ones(2, np.float32))
        names = [w.name, b.op.Relu(w).name, b.op.Relu(w).name, b.op.Relu(w, name="last").name]
    assert names == [f"outer/inner/{name}" for name in ("w", "Relu", "Relu_1", "last")]
    assert b.op.Relu(w).name == "Relu"


def test_placement_is_written_in_onnx_fields():
    model = mlp([(0, 0), (1, 1), (2, 0)])
    onnx.checker.check_model(model, full_check=True)
    places = {node.output[0]: node.device_configurations[0] for node in model.graph.node}
    found = [
        (places[name].pipeline_stage, *places[name].sharding_spec[0].device) for name in ("first", "second", "loss")
    ]
    assert found == [(0, 0), (1, 1), (2, 0)]
    assert (model.ir_version, model.configuration[0].num_devices) == (11, 2)


def test_weights_are_the_parameters_and_constants_are_not():
    b, initial = sl.Builder(), np.zeros(2, np.float32)
    y = (b.weight("a", initial) + b.weight("b", initial)) * b.weight("scalar", 2.0) + b.constant([1.0, 2.0])
    initial += 5
    with sl.Session(b.model({"y": y, "again": y, "fixed": b.constant(3)})) as session:
        assert list(session.weights()) == ["a", "b", "scalar"]
        assert [array.tolist() for array in session.run({}).values()] == [[1, 2], [1, 2], 3]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda b, x: x @ normal(5, 8), r"layer/MatMul \(MatMul, stage 1\): cannot multiply f32\[8,6\] by f32\[5,8\]"),
        (lambda b, x: x + normal(5), r"f32\[8,6\], f32\[5\]"),
        (lambda b, x: x + x.astype("int64"), r"f32\[8,6\], i64\[8,6\]"),
        (lambda b, x: x.astype("int64") * 0.5, "0.5 cannot be held by int64"),
        (lambda b, x: x.reshape(7, 7), "numbers of elements differ"),
        (lambda b, x: x[[True] * 8], "by a mask"),
        (lambda b, x: x.transpose(0), "each axis once"),
        (lambda b, x: x.swapaxes(0, 5), "Cannot swap"),
        (lambda b, x: b.op.Slice(x, 0, 1), "as lists"),
        (lambda b, x: b.op.Gelu(x, approximate="tan"), "Did you mean 'tanh'"),
        (lambda b, x: b.attention(x, None, None, heads=1), "lacks an input"),
        (lambda b, x: x[8], "index 8 is outside"),
        (lambda b, x: b.op.Softmax(x, axes=1), "Did you mean 'axis'"),
        (lambda b, x: b.op.Softmax(x, axis=2), "axis"),
        (lambda b, x: b.op.Softmax(x, axis="last"), "must be of kind INT"),
        (lambda b, x: b.op.Concat(x, x), "axis"),
        (lambda b, x: b.op.Concat([x, x], axis=0), "one by one"),
        (lambda b, x: b.op.Rellu(x), "Did you mean 'Relu'"),
        (lambda b, x: b.op.Swish(x), r"Builder\(opset=24\)"),
        (lambda b, x: b.op.LayerNormalization(x, normal(8)), "cannot scale"),
        (lambda b, x: b.op.SoftmaxCrossEntropyLoss(x, [0, 1]), "cannot score"),
        (lambda b, x: b.attention(x[None], x[None], x[None], heads=4), "that 4 divides"),
        (lambda b, x: x + sl.Builder().constant(1.0), "another builder"),
        (lambda b, x: [b.weight("w", normal(2)), b.weight("w", normal(2))], "'layer/w' is taken"),
        (lambda b, x: b.weight("w", [1, 2]), "only floats"),
        (lambda b, x: b.input("z", "float31", [1]), "not an ONNX element type"),
        (lambda b, x: b.input("z", "float32", [-1]), "at least 0"),
        (lambda b, x: b.place(stage=-1).__enter__(), "stage must be"),
        (lambda b, x: b.model({"x": -x}), "no other tensor has"),
        (lambda b, x: bool(x > 0), "neither true nor false"),
    ],
)
def test_mistakes_are_caught_at_the_call(attempt, message):
    b = sl.Builder()
    x = b.input("x", "float32", [8, 6])
    with b.scope("layer"), b.place(stage=1), pytest.raises(sl.Error, match=message):
        attempt(b, x)
