"""Files that the builder did not write, and control flow."""

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from oracles import BACKENDS, assert_all_close, assert_close, normal, parsed, stock_onnxruntime, training
from scipy.stats import zscore

import stageline as sl
from stageline.compat import onnx_backend


def test_masks_exponents_and_settings_are_not_parameters():
    model = parsed(
        18,
        """g (float[1, 1, 2] x) => (float[1, 1, 4] y)
        <float[2] w = {1, 2}, float[2] mask = {0, -1e9},
         float[1] two = {2}, float[2] ones = {1, 1}, float half = {0.5}> {
            scaled = Mul(x, w)
            squared = Pow(scaled, two)
            hidden = Add(squared, mask)
            chances = Softmax(hidden)
            twice = Div(ones, half)
            last = Constant <value = int64[1] {1}> ()
            factor = Gather(twice, last)
            scales = Concat <axis = 0> (ones, factor)
            y = Resize(chances, "", scales)
        }""",
    )
    with sl.Session(model) as session:
        assert list(session.weights()) == ["w"]
        assert_all_close(session.run({"x": normal(1, 1, 2)}), stock_onnxruntime(model, {"x": normal(1, 1, 2)}))


def test_dropout_from_before_opset_12_follows_the_session():
    b = sl.Builder(opset=11)
    y = b.op.Dropout(b.weight("w", np.ones(1000, np.float32)), ratio=0.25)
    model = b.model({"y": y, "loss": y.sum()})
    assert 0.7 < (training(model).run({})["y"] != 0).mean() < 0.8
    assert (sl.Session(model).run({})["y"] == 1).all()


def test_dropout_is_off_in_inference_and_exports_wherever_it_hides(tmp_path):
    b = sl.Builder()
    x = b.op.Dropout(b.input("x", "float32", [100]), 0.5, b.op.Identity(True))
    branch = {name: b.subgraph(lambda: b.op.Dropout(x, 0.5, True)) for name in ("then_branch", "else_branch")}
    feeds = {"x": np.ones(100, np.float32), "which": np.array(True)}
    with sl.Session(b.model({"y": b.op.If(b.input("which", "bool", []), **branch)})) as session:
        session.export(tmp_path / "model.onnx")
        assert (session.run(feeds)["y"] == 1).all()
    assert (stock_onnxruntime(tmp_path / "model.onnx", feeds)["y"] == 1).all()


def test_a_fed_dropout_mode_is_obeyed():
    b = sl.Builder()
    y = b.op.Dropout(np.ones(1000, np.float32), b.input("ratio", "float32", []), b.input("on", "bool", []))
    on, off = sl.Session(b.model({"y": y}), batches_per_step=2).run({"ratio": [0.75] * 2, "on": [True, False]})["y"]
    assert set(on) == {0, 4} and 0.7 < (on == 0).mean() < 0.8 and set(off) == {1}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_known_branch_and_a_fixed_loop_have_gradients(backend):
    b = sl.Builder()
    x, w = b.input("x", "float32", ["n", 3]), b.weight("w", normal(3, 3))
    single = b.op.Shape(x)[0] == 1
    x = b.op.If(single, then_branch=b.subgraph(lambda: x @ w), else_branch=b.subgraph(lambda: x * w[0]))
    types = [("int64", []), ("bool", []), ("float32", ["n", 3])]
    body = b.subgraph(lambda i, going, h: (i < 2, b.op.Tanh(h @ w), h.sum() * i.astype("float32")), types)
    last, sums = b.op.Loop(10, True, x, body=body)
    model = b.model({"loss": last.sum() + sums.sum()})
    for batch in (1, 2):
        weight, h = torch.tensor(normal(3, 3), requires_grad=True), torch.tensor(normal(batch, 3))
        h, loss = h @ weight if batch == 1 else h * weight[0], 0
        for i in range(3):
            h, loss = (h @ weight).tanh(), loss + h.sum() * i
        (loss + h.sum()).backward()
        out = training(model, outputs=["loss", sl.grad("w")], backend=backend).run({"x": normal(batch, 3)})
        assert_close(out["loss"], stock_onnxruntime(model, {"x": normal(batch, 3)})["loss"])
        assert_close(out[sl.grad("w")], weight.grad)


def test_a_loop_whose_trips_are_fed_runs_in_onnx_runtime():
    b = sl.Builder()
    x = b.input("x", "float32", [2])
    body = b.subgraph(lambda i, going, total: (going, total + x), [("int64", []), ("bool", []), ("float32", [2])])
    model = b.model({"y": b.op.Loop(b.input("trips", "int64", []), True, x, body=body)})
    onnx.checker.check_model(model, full_check=True)
    assert sl.Session(model).run({"x": [1, 2], "trips": 3})["y"].tolist() == [4, 8]


@pytest.mark.parametrize("op", ["GlobalLpPool", "MeanVarianceNormalization"])
def test_operators_that_opset_conversion_could_break(op):
    b = sl.Builder(opset=13)
    model = b.model({"y": getattr(b.op, op)(b.input("x", "float32", [2, 3, 4, 4]))})
    feeds = {"x": normal(2, 3, 4, 4)}
    assert_all_close(sl.Session(model).run(feeds), stock_onnxruntime(model, feeds))


def test_nodes_that_share_a_name_can_still_be_split():
    model = parsed(18, "g (float[9] x) => (float[9] y) { [same] h = Exp(x) [same] y = Tanh(h) }")
    assert len(sl.Session(model, devices=2).report().devices) == 2


def test_an_operator_newer_than_the_opset_is_named():
    with pytest.raises(sl.Error, match="opset does not have: 'Swish'"):
        sl.Session(parsed(23, "g (float[9] x) => (float[9] y) { y = Swish(x) }"))


def test_a_scan_has_gradients():
    b = sl.Builder()
    body = b.subgraph(lambda h, x: (b.op.Tanh(h * x + 1), h + x), [("float32", [2])] * 2)
    ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    last, steps = b.op.Scan(b.weight("h", normal(2)), b.weight("x", normal(2, 4)), body=body, num_scan_inputs=1, **ways)
    model = b.model({"steps": steps, "loss": last.sum() + (steps * normal(2, 4, seed=1)).sum()})
    h, x = (torch.tensor(array, requires_grad=True) for array in (normal(2), normal(2, 4)))
    state, made = h, []
    for column in x.flip(1).T:
        state, made = (state * column + 1).tanh(), [*made, state + column]
    (state.sum() + (torch.stack(made, -1) * torch.tensor(normal(2, 4, seed=1))).sum()).backward()
    expected = {"steps": stock_onnxruntime(model, {})["steps"], sl.grad("h"): h.grad, sl.grad("x"): x.grad}
    assert_all_close(training(model, outputs=list(expected)).run({}), expected)


def test_sequences_of_known_length_are_lists():
    b = sl.Builder()
    parts = b.op.SplitToSequence(b.weight("w", normal(2, 5)), 2, axis=1)
    parts = b.op.SequenceErase(b.op.SequenceInsert(parts, b.op.Exp(b.op.SequenceAt(parts, -1)), 0), 2)
    y = b.op.Reshape(b.op.ConcatFromSequence(parts, axis=1), [2, 4])
    model = b.model({"y": y, "count": b.op.SequenceLength(parts), "loss": y.sum()})
    out = training(model, outputs=["y", "count", "loss", sl.grad("w")]).run({})
    assert_close(out.pop(sl.grad("w")), np.c_[np.ones((2, 2)), np.zeros((2, 2)), 1 + np.exp(normal(2, 5)[:, -1])])
    assert_all_close(out, stock_onnxruntime(model, {}))


def test_a_feed_that_decides_a_shape_is_specialised_by_value():
    model = parsed(18, "g (float[6] x, int64[2] shape) => (float[a, b] y) { r = Relu(x) y = Reshape(r, shape) }")
    with sl.Session(model, batches_per_step=2) as session:
        for shape, seed in [([2, 3], 0), ([6, 1], 1), ([2, 3], 2)]:
            x = normal(2, 6, seed=seed)
            assert_close(session.run({"x": x, "shape": [shape] * 2})["y"], x.clip(0).reshape(2, *shape))
        assert session.report().compiles == 2
        first, second = session.run({"x": x, "shape": [[2, 3], [3, 2]]})["y"]
        assert (first.shape, second.shape) == ((2, 3), (3, 2))


@pytest.mark.slow
def test_onnxs_node_tests_for_some_operators_pass_through_the_adapter():
    chosen = ("test_reshape", "test_slice", "test_scan9", "test_loop11", "test_if", "test_nonzero", "test_reduce_mean")
    cases = [
        case
        for case in load_model_tests(kind="node")
        if case.name.startswith(chosen) and not case.name.startswith("test_if_")
    ]
    assert len(cases) > 25
    for case in cases:
        ((inputs, expected),) = case.data_sets
        Runner.assert_similar_outputs(expected, onnx_backend.run_model(case.model, inputs), case.rtol, case.atol)


@pytest.mark.parametrize(
    ("opset", "dtype", "nodes", "expected"),
    [
        (6, "float", "y = Sub <broadcast = 1, axis = 1> (x, w)", lambda x: x - [[1], [2]]),
        (9, "float16", "y = Clip <min = 0.0> (x)", lambda x: x.clip(0)),
        (
            9,
            "double",
            "y = Pad <pads = [0, 0, 1, 0, 0, -1], value = 2.0> (x)",
            lambda x: np.insert(x, 0, 2, 2)[..., :-1],
        ),
        (18, "float", "y = GroupNormalization <num_groups = 2> (x, w, w)", lambda x: (zscore(x, 2) + 1) * [[1], [2]]),
    ],
)
def test_forms_that_the_version_converter_refuses(opset, dtype, nodes, expected):
    model = parsed(opset, f"g ({dtype}[n, 2, 9] x) => ({dtype}[n, 2, 9] y) <float[2] w = {{1, 2}}> {{ {nodes} }}")
    x = normal(3, 2, 9).astype(np.float16).astype(float)
    assert_close(sl.Session(model).run({"x": x})["y"], expected(x), 1e-4)


def test_fixed_tables_are_not_parameters_and_their_lookalikes_are():
    frequencies = 1e4 ** -np.linspace(0, 1, 6)
    angles = np.arange(9)[:, None] * frequencies
    fixed = {
        "frequencies": frequencies,
        "cosines": np.cos(angles)[None],
        "positions": np.c_[np.sin(angles), np.cos(angles)],
    }
    learnt = {
        "zeros": np.zeros((9, 6)),
        "ones": np.ones(6),
        "random": normal(9, 6),
        "nearly": np.cos(angles) + normal(9, 6) / 50,
    }
    model = parsed(18, "g (float x) => (float y) { y = Relu(x) }")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in (fixed | learnt).items())
    assert sl.Session(model).weights().keys() == learnt.keys()


def test_random_operators_follow_the_seed_on_any_backend():
    b = sl.Builder()
    x = b.input("x", "float32", [200, 200])
    draws = {
        "uniform": b.op.RandomUniformLike(x, low=1.0, high=3.0),
        "normal": b.op.RandomNormal(shape=[200, 200], mean=1.0, scale=2.0),
        "coin": b.op.Bernoulli(x),
    }
    model, feeds = b.model(draws), {"x": np.full((200, 200), 0.2)}
    first, *others = (sl.Session(model, backend=backend).run(feeds) for backend in BACKENDS)
    for other in others:
        assert_all_close(first, other)
    for name, (mean, deviation) in {"uniform": (2, 3**-0.5), "normal": (1, 2), "coin": (0.2, 0.4)}.items():
        assert (first[name].mean(), first[name].std()) == pytest.approx((mean, deviation), abs=0.02 * deviation)
    assert not np.array_equal(first["normal"], sl.Session(model, seed=1).run(feeds)["normal"])
