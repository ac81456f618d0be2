"""What has no fixed shape or place in an arena: sequences, strings, and tensors whose shape the data decides."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from oracles import BACKENDS, assert_all_close, assert_close, normal, parsed, stock_onnxruntime, training

import stageline as sl

PICKING = """g (float[4, 6] x) => (float[n, 3] y, float total)
<float[6] w = {1, -1, 2, -2, 3, 1}, float[6] v = {1, 2, 3, 4, 5, 6}> {
    zero = Constant<value_float = 0.0>()
    h = Mul(x, w)
    high = Greater(h, zero)
    where = NonZero(high)
    points = Transpose(where)
    picked = GatherND(h, points)
    squashed = Softmax(picked)
    shape = Constant<value_ints = [-1, 1]>()
    column = Reshape(squashed, shape)
    y = Concat<axis = 1>(column, column, column)
    sum = ReduceSum<keepdims = 0>(y)
    scaled = Mul(sum, v)
    total = ReduceSum<keepdims = 0>(scaled)
}"""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("devices", [1, 4])
def test_shapes_that_weights_decide_run_on_any_layout(devices, backend):
    model, x = parsed(18, PICKING), normal(3, 4, 6)
    with sl.Session(model, devices=devices, batches_per_step=3, backend=backend) as session:
        out = session.run({"x": x})
        assert session.report().compiles == 1
    for micro, each in enumerate(x):
        assert_all_close({name: out[name][micro] for name in out}, stock_onnxruntime(model, {"x": each}))


def test_such_a_shape_is_named_if_it_blocks_training_and_does_not_block_what_follows():
    model, x = parsed(18, PICKING), normal(4, 6)
    with pytest.raises(
        sl.Error, match=r"no gradient:\n  NonZero, where the data decides the shape .*: 'where'\nReplace"
    ):
        sl.Session(model, loss="total", optimizer=sl.optim.SGD())
    with sl.Session(model, loss="total", optimizer=sl.optim.SGD(1.0), trainable="v", devices=2) as session:
        y = session.run({"x": x})["y"]
        assert_close(session.weights()["v"], np.arange(1, 7) - y.sum())


def test_stages_with_such_shapes_chain_in_onnx_runtime(tmp_path):
    model, tensors = parsed(18, PICKING), {"x": normal(4, 6)}
    expected = stock_onnxruntime(model, tensors)
    for stage in sl.split(model, tmp_path / "stages", devices=4)["stages"]:
        tensors |= stock_onnxruntime(tmp_path / "stages" / stage["file"], {x: tensors[x] for x in stage["inputs"]})
    assert_all_close({name: tensors[name] for name in expected}, expected)


def test_a_fed_mask_that_decides_a_shape_trains():
    text = """g (float[3, 2] x, bool[3] keep) => (float loss) <float[2] w = {1, 2}> {
        h = Mul(x, w) kept = Compress<axis = 0>(h, keep) loss = ReduceSum<keepdims = 0>(kept) }"""
    with training(parsed(18, text), outputs=sl.grad("w")) as session:
        for keep in ([True, False, True], [False, True, False]):
            assert_close(session.run({"x": normal(3, 2), "keep": keep})[sl.grad("w")], normal(3, 2)[keep].sum(0))


def test_sequences_are_fed_and_fetched():
    text = "g (seq(float[n]) items, float[2] x) => (seq(float[n]) more) { y = Relu(x) more = SequenceInsert(items, y) }"
    with sl.Session(parsed(18, text)) as session:
        for items in ([normal(3), normal(1)], [normal(5)]):
            more = session.run({"items": items, "x": [-1, 2]})["more"]
            assert [x.tolist() for x in more] == [*(x.tolist() for x in items), [0, 2]]
        with pytest.raises(sl.Error, match="failed"):
            session.run({"items": "nonsense", "x": [-1, 2]})


def test_strings_and_classical_models():
    nodes = [
        helper.make_node(
            "LabelEncoder", ["word"], ["id"], domain="ai.onnx.ml", keys_strings=["a", "b"], values_int64s=[1, 0]
        ),
        helper.make_node("Gather", ["table", "id"], ["scores"]),
        helper.make_node("ZipMap", ["scores"], ["named"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"]),
    ]
    word = helper.make_tensor_value_info("word", onnx.TensorProto.STRING, ["batch"])
    table = onnx.numpy_helper.from_array(np.float32([[1, 2], [3, 4]]), "table")
    graph = helper.make_graph(nodes, "g", [word], [onnx.ValueInfoProto(name="named")], [table])
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 15), helper.make_opsetid("ai.onnx.ml", 2)], ir_version=8
    )
    with sl.Session(model, devices=2) as session:
        expected = [{"no": 3, "yes": 4}, {"no": 1, "yes": 2}, {"no": 3, "yes": 4}]
        assert session.run({"word": ["a", "b", "a"]})["named"] == expected
        assert session.predict({"word": ["a", "b", "a"]}, batch_size=2)["named"] == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_branch_that_the_data_chooses_has_gradients_and_the_other_adds_no_nan(backend):
    b = sl.Builder()
    h = b.input("x", "float32", [3]) * b.weight("w", np.float32([1, 2, 3]))
    roots, squares = b.subgraph(lambda: b.op.Sqrt(h)), b.subgraph(lambda: h * h)
    model = b.model({"loss": b.op.If(h.min() > 0, then_branch=roots, else_branch=squares).sum()})
    x, w = torch.tensor([[1.0, 2, 3], [1, -2, 3]]), torch.tensor([1.0, 2, 3], requires_grad=True)
    (((x[0] * w).sqrt().sum() + (x[1] * w).square().sum()) / 2).backward()
    with training(model, accumulation=2, backend=backend) as session:
        session.run({"x": x})
        assert_close(session.weights()["w"], w - w.grad)


def test_a_loop_whose_trips_are_fed_has_gradients_and_weights_of_its_own():
    text = """g (float[2] x, int64 trips) => (float loss) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[2] h) => (bool on, float[2] next)
        <float[2] w = {2, 3}> {
            on = Identity(go) next = Mul(h, w) }>
        loss = ReduceSum<keepdims = 0>(y) }"""
    with training(parsed(18, text), outputs=sl.grad("w")) as session:
        assert_close(session.run({"x": [1, 1], "trips": 3})[sl.grad("w")], [12, 27])


def test_half_floats_inside_a_branch():
    text = """g (float16[2] x, bool c) => (float16[2] y) { y = If(c) <
        then_branch = a () => (float16[2] t) { k = Constant<value_float = 2.0>() h = Cast<to = 10>(k) t = Mul(x, h) },
        else_branch = b () => (float16[2] e) { e = Neg(x) }> }"""
    y = sl.Session(parsed(18, text)).run({"x": [1, 2], "c": True})["y"]
    assert y.dtype == np.float16 and y.tolist() == [2, 4]


def test_a_signal_without_its_last_axis_as_onnx_runtime_allows():
    model = parsed(18, 'g (float[1, 8] x) => (float[] y) { n = Constant<value_int = 4>() y = STFT(x, n, "", n) }')
    expected = np.fft.rfft(normal(1, 8).reshape(1, 2, 4))
    assert_close(sl.Session(model).run({"x": normal(1, 8)})["y"], np.stack([expected.real, expected.imag], -1))
