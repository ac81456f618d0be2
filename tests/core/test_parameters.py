"""Which stored tensors train, in files of the forms that converters write. PyTorch gives the right updates."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from oracles import assert_all_close, assert_close, normal, parsed, stock_onnxruntime, training
from torch import nn
from torch.nn import functional as F

import stageline as sl
from stageline.cli import main

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error::UserWarning")]
X, Y, W, V = normal(3, 4), normal(3, 4, seed=1), normal(4, 4) / 2, normal(4, 4, seed=1) / 2
FEEDS = {"x": X, "labels": Y}
ONES, ZEROS = np.ones(4), np.zeros(4)


def file(body, tensors, producer="", in_nodes=False, opset=17):
    model = parsed(opset, f"g (float[N, 4] x) => (float[N, 4] y) {{ {body} }}")
    model.producer_name = producer
    stored = [numpy_helper.from_array(np.float32(array), name) for name, array in tensors.items()]
    if not in_nodes:
        model.graph.initializer.extend(stored)
    for tensor in stored if in_nodes else ():
        position = next(i for i, node in enumerate(model.graph.node) if tensor.name in node.input)
        model.graph.node.insert(position, helper.make_node("Constant", [], [tensor.name], value=tensor))
    return model


def tuning(model, **options):
    return training(sl.with_loss(model, "mse"), backend="onnxruntime", **options)


def after_a_step(formula, *arrays):
    """The formula's result, once PyTorch has updated the arrays."""
    weights = [torch.tensor(array, dtype=torch.float32, requires_grad=True) for array in arrays]
    F.mse_loss(formula(torch.tensor(X), *weights), torch.tensor(Y)).backward()
    return formula(torch.tensor(X), *(weight - weight.grad for weight in weights))


def tuned(session, path):
    """The exported file's result, after one step."""
    with session:
        session.run(FEEDS)
        session.export(path)
    return stock_onnxruntime(path, {"x": X})["y"]


def form(model):
    """All of a model but the numbers that it stores."""
    nodes = [(node.name, node.op_type, list(node.input), list(node.output)) for node in model.graph.node]
    return nodes, [tensor.name for tensor in model.graph.initializer], model.opset_import, model.metadata_props


@pytest.mark.parametrize("producer", ["", "pytorch", "PaddlePaddle"])
@pytest.mark.parametrize(
    ("body", "numbers", "formula"),
    [
        ("s = Mul(h, h) e = Add(s, a) y = Sqrt(e)", [1e-5], lambda h: (h * h + 1e-5).sqrt()),
        ("n = ReduceL2<axes = [1]>(h) m = Max(n, a) y = Div(h, m)", [1e-12], F.normalize),
        ("n = Abs(h) e = Add(n, a) r = Div(b, e) y = Mul(h, r)", [0.01, 1], lambda h: h / (h.abs() + 0.01)),
        ("d = Div(h, a) e = Erf(d) p = Add(e, b) q = Mul(h, p) y = Mul(q, c)", [2**0.5, 1, 0.5], F.gelu),
        ("m = Mul(h, a) s = Sigmoid(m) y = Mul(h, s)", [1.702], lambda h: h * (1.702 * h).sigmoid()),
    ],
    ids=["epsilon", "floor", "reciprocal", "gelu", "quick gelu"],
)
def test_a_formulas_numbers_stay_fixed_with_no_warning(body, numbers, formula, producer, tmp_path):
    constants = {name: [number] for name, number in zip("abc", numbers, strict=False)}
    session = tuning(file(f"h = MatMul(x, w) {body}", {"w": W, **constants}, producer))
    assert_close(tuned(session, tmp_path / "m.onnx"), after_a_step(lambda x, w: formula(x @ w), W), 1e-4)


ANCHORS = [10.0, 13, 16, 30]
DETECTOR = file(
    "h = MatMul(x, w) s = Sigmoid(h) d = Mul(s, two) q = Mul(d, anchors) y = Tanh(q)",
    {"w": W, "two": [0.02], "anchors": ANCHORS},
)


def detect(x, w, anchors=torch.tensor(ANCHORS)):  # noqa: B008
    return ((x @ w).sigmoid() * 0.02 * anchors).tanh()


def test_a_tensor_in_doubt_is_named_until_trainable_or_freeze_settles_it(tmp_path):
    path = tmp_path / "m.onnx"
    with pytest.warns(UserWarning, match="does not say.*stay fixed: 'two', 'anchors'"):
        assert_close(tuned(tuning(DETECTOR), path), after_a_step(detect, W))
    assert_close(tuned(tuning(DETECTOR, freeze=["two", "anchors"]), path), after_a_step(detect, W))
    assert_close(tuned(tuning(DETECTOR, trainable=["w", "anchors"]), path), after_a_step(detect, W, ANCHORS))


def test_inspect_sets_apart_what_stays_fixed(tmp_path, capsys):
    onnx.save(DETECTOR, tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    parameters, rest = capsys.readouterr().out.split("Fixed, unless")
    assert "Parameters: 16\n" in parameters
    assert "anchors: f32[4]" in rest
    assert "stay fixed: 'two', 'anchors'" in rest


def test_input_statistics_stay_and_a_position_table_and_a_layer_scale_train(tmp_path):
    mean, deviation = torch.tensor([0.485, 0.456, 0.406, 0.4]), torch.tensor([0.229, 0.224, 0.225, 0.2])
    body = "c = Sub(x, mean) n = Div(c, deviation) h = MatMul(n, w) t = Tanh(h) p = Add(t, table) s = Mul(p, scale)"
    learnt = {"w": W, "table": normal(1, 4), "scale": ONES / 10, "v": V}
    with pytest.warns(UserWarning, match="stay fixed: 'mean', 'deviation'"):
        session = tuning(file(f"{body} y = MatMul(s, v)", {"mean": mean, "deviation": deviation, **learnt}))
    expected = after_a_step(lambda x, w, p, s, v: (((x - mean) / deviation @ w).tanh() + p) * s @ v, *learnt.values())
    assert_close(tuned(session, tmp_path / "m.onnx"), expected)


def test_what_a_simplifier_made_of_a_constant_node_trains_only_by_its_name():
    name = "/head/Constant_3_output_0"
    model = file(f'h = Gemm(x, w, b) y = Mul(h, "{name}")', {"w": W, "b": V[0], name: V[1]}, "pytorch")
    for trainable, expected in [(None, ("w", "b")), ("*", ("w", "b")), (name, (name,))]:
        with tuning(model, trainable=trainable) as session:
            session.run(FEEDS)
            assert session.report().trainable == expected


PADDLE = file(
    """h = MatMul(x, "linear_0.w_0") a = Add(h, "linear_0.b_0") s = Mul(a, "p2o.helper.constant.0") t = Tanh(s)
    y = MatMul(t, "linear_1.w_0")""",
    {"linear_0.w_0": W, "linear_0.b_0": ZEROS, "p2o.helper.constant.0": [0.3], "linear_1.w_0": V},
    "PaddlePaddle",
    in_nodes=True,
    opset=11,
)


def paddle(x, w, b, v):
    return ((x @ w + b) * 0.3).tanh() @ v


@pytest.mark.parametrize("producer", ["PaddlePaddle", ""])
def test_weights_in_constant_nodes_train_and_are_written_back_there(producer, tmp_path):
    model = file(
        "h = MatMul(x, w) a = Add(h, b) t = Tanh(a) y = MatMul(t, v)", {"w": W, "b": ZEROS, "v": V}, producer, True
    )
    expected = after_a_step(lambda x, w, b, v: (x @ w + b).tanh() @ v, W, ZEROS, V)
    assert_close(tuned(tuning(model), tmp_path / "m.onnx"), expected)
    assert form(onnx.load(tmp_path / "m.onnx")) == form(model)


def test_constant_nodes_outlast_adapters_and_a_new_head(tmp_path):
    with tuning(sl.with_lora(PADDLE, "linear_1.w_0", rank=2)) as session:
        found = tuned(session, tmp_path / "m.onnx")
        left, right = (session.weights()[f"linear_1.w_0/lora_{side}"] for side in ("left", "right"))
    assert right.any()
    assert_close(found, np.tanh(X @ W * 0.3) @ (V + left @ right))
    assert form(onnx.load(tmp_path / "m.onnx")) == form(PADDLE)

    def head(b, tensors):
        scores = tensors["y"] @ b.weight("head", V)
        return {"loss": sl.losses.mse(scores, b.input("labels", "float32", ["N", 4])), "scores": scores}

    with training(sl.with_loss(PADDLE, head), backend="onnxruntime") as session:
        session.run(FEEDS)
        session.export(tmp_path / "headed.onnx", outputs=["scores"])
    expected = after_a_step(lambda x, w, b, v, head: paddle(x, w, b, v) @ head, W, ZEROS, V, V)
    assert_close(stock_onnxruntime(tmp_path / "headed.onnx", {"x": X})["scores"], expected)


def test_constant_nodes_outlast_a_split_and_a_plans_annotations(tmp_path):
    tensors = {"x": X}
    for stage in sl.split(PADDLE, tmp_path / "stages", devices=2)["stages"]:
        tensors |= stock_onnxruntime(tmp_path / "stages" / stage["file"], {x: tensors[x] for x in stage["inputs"]})
    assert_close(tensors["y"], np.tanh(X @ W * 0.3) @ V)
    sl.plan(PADDLE, devices=2, annotated=tmp_path / "placed.onnx")
    assert_close(tuned(tuning(tmp_path / "placed.onnx"), tmp_path / "m.onnx"), after_a_step(paddle, W, ZEROS, V))


def test_a_constant_node_that_is_no_weight_says_how_to_train_it():
    with pytest.raises(sl.Error, match="is a Constant node that is no layer's weight"):
        tuning(PADDLE, trainable="p2o.helper.constant.0")


def test_a_bias_of_one_number_in_a_branch_trains(tmp_path):
    model = parsed(
        17,
        """g (float[N, 4] x) => (float[N, 4] y) <bool taken = {1}> { y = If(taken) <
        then_branch = a () => (float[N, 4] r) <float[4, 1] w = {1, 2, 0, -1}, float[1] b = {0}> {
            h = Gemm(x, w, b) r = Add(h, x) },
        else_branch = b () => (float[N, 4] s) { s = Neg(x) }> }""",
    )
    expected = after_a_step(lambda x, w, b: x @ w + b + x, [[1], [2], [0], [-1]], [0])
    assert_close(tuned(tuning(model), tmp_path / "m.onnx"), expected)


NORMS = file(
    "a = LayerNormalization(x, gain, bias) h = Gemm(a, w, bias) y = LayerNormalization(h, gain, bias)",
    {"gain": ONES, "bias": ZEROS, "w": W},
    "pytorch",
)


def test_equal_gains_and_biases_that_were_merged_train_apart(tmp_path):
    def formula(x, w, *vectors):
        return F.layer_norm(F.layer_norm(x, [4], *vectors[:2]) @ w + vectors[2], [4], *vectors[3:])

    with pytest.warns(UserWarning, match="Several layers read 'gain', 'bias'"):
        session = tuning(NORMS)
    assert_close(tuned(session, tmp_path / "m.onnx"), after_a_step(formula, W, ONES, ZEROS, ZEROS, ONES, ZEROS))


def test_a_layer_that_is_called_twice_keeps_one_bias(tmp_path):
    model = file("h = Gemm(x, w, b) t = Tanh(h) y = Gemm(t, w, b)", {"w": W, "b": ZEROS}, "pytorch")
    expected = after_a_step(lambda x, w, b: (x @ w + b).tanh() @ w + b, W, ZEROS)
    assert_close(tuned(tuning(model), tmp_path / "m.onnx"), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning:copyreg")
def test_zero_biases_that_the_dynamo_exporter_dropped_train(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Linear(2, 2), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False)).eval()
    for position in (1, 3, 5):
        nn.init.zeros_(module[position].bias)
    path, x = tmp_path / "m.onnx", torch.tensor(X)
    torch.onnx.export(module, (x,), path, input_names=["x"], output_names=["y"], verbose=False)
    F.mse_loss(module(x), torch.tensor(Y)).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    assert_close(tuned(tuning(path), tmp_path / "tuned.onnx"), module(x))


def test_a_bias_that_may_have_been_dropped_is_offered_and_leaves_no_trace_unless_it_trains(tmp_path):
    model, path = file("h = MatMul(x, w) y = Tanh(h)", {"w": W}, "tf2onnx"), tmp_path / "m.onnx"
    with pytest.warns(UserWarning, match="stay zeros: 'h/bias'"):
        assert_close(tuned(tuning(model), path), after_a_step(lambda x, w: (x @ w).tanh(), W))
    assert form(onnx.load(path)) == form(model)
    expected = after_a_step(lambda x, w, b: (x @ w + b).tanh(), W, ZEROS)
    assert_close(tuned(tuning(model, trainable="*"), path), expected)


def test_a_bias_that_is_added_after_a_slice_is_the_layers_own(tmp_path):
    body = "zero = Constant<value_ints = [0]>() end = Constant<value_ints = [9]>() h = MatMul(x, w)"
    session = tuning(file(f"{body} s = Slice(h, zero, end) y = Add(s, b)", {"w": W, "b": V[0]}, "tf2onnx"))
    assert_close(tuned(session, tmp_path / "m.onnx"), after_a_step(lambda x, w, b: x @ w + b, W, V[0]))


@pytest.mark.parametrize(
    ("body", "tensors", "warning"),
    [
        ('h = Mul(g, "scale/mul_1:0")', {"scale/mul_1:0": V[1]}, "computed 'scale/mul_1:0' from other tensors"),
        ('h = Mul(g, "scale/Exp:0")', {"scale/Exp:0": V[1, 0]}, "computed 'scale/Exp:0' from other tensors"),
        ('h = Mul(g, "bn/batchnorm/mul:0")', {"bn/batchnorm/mul:0": V[1]}, "folded batch norm into 'h'"),
        ("q = Mul(g, g) m = ReduceMean<axes = [1]>(q) r = Sqrt(m) h = Div(g, r)", {}, "end in 'h' have no gain"),
    ],
    ids=["product", "scalar", "batch norm", "gain"],
)
def test_what_a_converter_folded_or_removed_is_named(body, tensors, warning):
    with pytest.warns(UserWarning) as said:
        tuning(file(f"g = Gemm(x, w, b) {body} y = Gemm(h, w, b)", {"w": W, "b": V[0], **tensors}, "tf2onnx")).close()
    assert any(warning in str(each.message) for each in said)


def authored(tensors):
    """A model of which exactly these are the weights, as an earlier reading of a file may have had it."""
    b = sl.Builder()
    x = b.input("x", "float32", ["N", 4])
    return b.model({"y": x * sum(b.weight(name, np.float32(w)).sum() for name, w in tensors.items())})


def saved(model, folder, **options):
    """Trains for a step, and returns the weights of the checkpoint."""
    with sl.Session(sl.with_loss(model, "mse"), loss="loss", optimizer=sl.optim.Adam(0.1), **options) as session:
        session.run(FEEDS)
        session.save(folder)
        return session.weights()


def test_a_checkpoint_from_before_a_tensor_was_separated_gives_its_value_to_each_part(tmp_path):
    old = saved(authored({"gain": ONES, "bias": ZEROS, "w": W}), tmp_path, backend="onnxruntime")
    with sl.Session(NORMS, backend="onnxruntime") as session:
        session.restore(tmp_path)
        assert len(session.weights()) == 6
        assert_close(session.run({"x": X})["y"], stock_onnxruntime(with_values(NORMS, old), {"x": X})["y"], 1e-4)


def with_values(model, arrays):
    result = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in result.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    return result


def test_weights_that_a_checkpoint_predates_return_to_the_files_values(tmp_path):
    old = saved(authored({"linear_1.w_0": V}), tmp_path, backend="onnxruntime")
    with sl.Session(sl.with_loss(PADDLE, "mse"), loss="loss", optimizer=sl.optim.Adam(0.1)) as session:
        session.run(FEEDS)
        with pytest.warns(UserWarning, match="no values for 'linear_0.w_0', 'linear_0.b_0'"):
            session.restore(tmp_path)
        assert_all_close(session.weights(), {"linear_0.w_0": W, "linear_0.b_0": ZEROS, **old}, 0)


def test_restore_names_the_weights_that_the_model_lacks_and_refuses_another_model(tmp_path):
    old = saved(authored({"w": W, "head": V}), tmp_path, backend="onnxruntime")
    with sl.Session(authored({"w": W})) as session:
        with pytest.warns(UserWarning, match="also holds 'head'"):
            session.restore(tmp_path)
        assert_all_close(session.weights(), {"w": old["w"]}, 0)
    with sl.Session(PADDLE) as session, pytest.raises(sl.Error, match="of another model"):
        session.restore(tmp_path)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (None, "holds LoRA adapters for 'w'"),
        ({"rank": 2}, "alpha 6, not 2"),
        ({"rank": 3, "alpha": 9}, "rank 2, not 3"),
    ],
)
def test_restore_refuses_other_adapters_than_were_trained(options, error, tmp_path):
    model = file("y = MatMul(x, w)", {"w": W})
    old = saved(sl.with_lora(model, "w", rank=2, alpha=6), tmp_path, backend="onnxruntime")
    with sl.Session(sl.with_lora(model, "w", **options) if options else model) as session:
        with pytest.raises(sl.Error, match=error):
            session.restore(tmp_path)
        assert_close(session.run({"x": X})["y"], X @ W)
    with sl.Session(sl.with_lora(model, "w", rank=2, alpha=6, seed=1)) as session:
        session.restore(tmp_path)
        assert_close(session.run({"x": X})["y"], X @ (W + 3 * old["w/lora_left"] @ old["w/lora_right"]))
