"""Decoders as they are published: their attention operators, their caches, and Optimum's two branches in one file."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from oracles import assert_all_close, assert_close, normal, parsed, stock_onnxruntime

import stageline as sl
from stageline.cli import main

pytestmark = pytest.mark.timeout(120)

ANGLES = normal(12, 8, seed=9)
NEW = {"q": normal(2, 3, 64), "k": normal(2, 3, 32, seed=1), "v": normal(2, 3, 32, seed=2)}
FIRST = NEW | {"last": np.int32([2, 2]), "total": np.int32(3)}
PAST = {"past_k": normal(2, 2, 4, 16, seed=3), "past_v": normal(2, 2, 4, 16, seed=4)}
ONE = {name: x[:, :1] for name, x in NEW.items()} | PAST | {"last": np.int32([4, 2]), "total": np.int32(5)}
CHUNK = {name: x[:1] for name, x in (NEW | PAST).items()} | {"last": np.int32([6]), "total": np.int32(7)}
TABLES, TURNED = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}, {"do_rotary": 1}
GROUPED = ["q", "k", "v", "past_k", "past_v", "last", "total", "cos", "sin", "positions", "bias", "sinks"]
GROUPED += ["k_scale", "v_scale", "q_gain", "k_gain"]

GROUPED_FORMS = {
    "first prompt": (FIRST, {}),
    "packed": ({"q": normal(2, 3, 128), "last": FIRST["last"], "total": FIRST["total"]} | TABLES, TURNED),
    "a token after rows of two lengths": (ONE | TABLES, TURNED | {"scale": 0.1}),
    "a later prompt": (CHUNK | TABLES, TURNED | {"rotary_interleaved": 1}),
    "a cache with room": (ONE | {"last": np.int32([2, 1]), "total": np.int32(3)}, {}),
    "given positions": (ONE | TABLES | {"positions": np.int64([[7], [3]])}, TURNED),
    "window": (CHUNK, {"local_window_size": 3}),
    "window in the first prompt": (FIRST, {"local_window_size": 2}),
    "capped": (CHUNK | {"bias": normal(1, 4, 3, 7)}, {"softcap": 1.5}),
    "bias": (FIRST | {"bias": normal(2, 1, 3, 3)}, {}),
    "smooth": (FIRST, {"smooth_softmax": 1}),
    "sinks": (ONE | {"sinks": normal(4)}, {}),
    "both ways": (FIRST, {"causal": 0}),
}
BY_HEAD = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 5, 8, seed=1), "v": normal(2, 2, 5, 6, seed=2)}
CACHED = {"past_k": normal(2, 2, 2, 8, seed=3), "past_v": normal(2, 2, 2, 6, seed=4)}
STANDARD = ["q", "k", "v", "mask", "past_k", "past_v", "lengths"]

# The inputs, the attributes, and the output that the loss is of.
STANDARD_FORMS = {
    "lengths": (BY_HEAD | {"lengths": np.int64([5, 2])}, {"is_causal": 1}, 0),
    "lengths, capped": (BY_HEAD | {"lengths": np.int64([4, 3])}, {"softcap": 2.0}, 0),
    "short mask": (BY_HEAD | {"mask": normal(3, 4), "lengths": np.int64([4, 3])}, {}, 0),
    "window": (BY_HEAD, {"left_window_size": 1, "right_window_size": 2}, 0),
    "window on a past": (BY_HEAD | CACHED, {"left_window_size": 2, "is_causal": 1}, 0),
    "present keys": (BY_HEAD | CACHED, {}, 1),
    **{
        f"scores {n}": (
            BY_HEAD | CACHED | {"mask": normal(3, 7)},
            {"softcap": 2.0 * bool(n), "qk_matmul_output_mode": n},
            3,
        )
        for n in range(4)
    },
}


def one_node(op, order, arrays, attrs, count, scored=0):
    names = [name if name in arrays else "" for name in order[: 1 + max(map(order.index, arrays))]]
    domain, _, op = op.rpartition(".")
    nodes = [
        helper.make_node(op, names, [f"y{n}" for n in range(count)], domain=domain, **attrs),
        helper.make_node("Sin", [f"y{scored}"], ["wavy"]),
        helper.make_node("ReduceSum", ["wavy"], ["loss"], keepdims=0),
    ]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in (*nodes[0].output, "loss")]
    graph = helper.make_graph(
        nodes, op, [], outputs, [numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]
    )
    imports = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def check(make, arrays, oracle):
    """The values, and each gradient against the oracle's finite differences."""
    model = make(arrays)
    assert_all_close(sl.Session(model).run({}), oracle(model), 1e-4)
    floats = [name for name, x in arrays.items() if x.dtype.kind == "f" and name not in ("cos", "sin")]
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), trainable=floats) as session:
        assert_all_close(session.run({}), oracle(model), 1e-4)
        gradients = {name: arrays[name] - session.weights()[name] for name in floats}
    for name, gradient in gradients.items():
        step = 0.02 * (gradient / np.linalg.norm(gradient) if gradient.any() else normal(*gradient.shape))
        up, down = (oracle(make(arrays | {name: arrays[name] + sign * step}))["loss"] for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=0.01), name


def by_onnxruntime(model):
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    return dict(zip((output.name for output in model.graph.output), results, strict=True))


def by_reference(model):
    return dict(
        zip((output.name for output in model.graph.output), ReferenceEvaluator(model).run(None, {}), strict=True)
    )


@pytest.mark.parametrize("form", GROUPED_FORMS)
@pytest.mark.sampled
def test_group_query_attention(form):
    arrays, attrs = GROUPED_FORMS[form]
    attrs = attrs | {"num_heads": 4, "kv_num_heads": 2}
    check(lambda x: one_node("com.microsoft.GroupQueryAttention", GROUPED, x, attrs, 3), arrays, by_onnxruntime)


def test_group_query_attention_with_norms_is_that_of_normalised_heads():
    gains, attrs = (
        {"q_gain": normal(16, seed=5), "k_gain": normal(16, seed=6)},
        {"num_heads": 4, "kv_num_heads": 2} | TURNED,
    )
    heads = {name: NEW[name].reshape(2, 3, -1, 16) for name in "qk"}
    normalised = {
        name: x / np.sqrt((x**2).mean(3, keepdims=True) + 1e-6) * gains[f"{name}_gain"] for name, x in heads.items()
    }
    plain = FIRST | TABLES | {name: x.reshape(2, 3, -1) for name, x in normalised.items()}
    ours, theirs = (
        one_node("com.microsoft.GroupQueryAttention", GROUPED, x, attrs, 3) for x in (FIRST | TABLES | gains, plain)
    )
    assert_all_close(sl.Session(ours).run({}), by_onnxruntime(theirs), 1e-4)


@pytest.mark.parametrize(
    ("x", "positions", "attrs"),
    [
        (normal(2, 3, 32), np.int64([[0, 1, 2], [5, 4, 9]]), {}),
        (normal(2, 2, 3, 16), np.int64([4]), {"interleaved": 1}),
        (normal(1, 3, 64), np.int64([[3, 1, 2]]), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
@pytest.mark.sampled
def test_rotary_embedding(x, positions, attrs):
    arrays = {"x": x, "positions": positions} | TABLES
    check(lambda each: one_node("com.microsoft.RotaryEmbedding", list(arrays), each, attrs, 1), arrays, by_onnxruntime)


@pytest.mark.parametrize("form", STANDARD_FORMS)
@pytest.mark.sampled
def test_standard_attention(form):
    arrays, attrs, scored = STANDARD_FORMS[form]
    count = max(scored + 1, 3 if "past_k" in arrays else 1)
    check(lambda x: one_node("Attention", STANDARD, x, attrs, count, scored), arrays, by_reference)


def merged():
    """As Optimum writes it: the branches share their weights, and name their results as the model does."""

    def branch(keys):
        layers = (
            "t = Gather(table, input_ids) p = Gather(table, position_ids) x = Add(t, p) a = MatMul(x, w0) h = Tanh(a)"
        )
        layers += f" new = Unsqueeze(h, one) present_0 = {keys} m = ReduceMax <axes = [2], keepdims = 0> (present_0)"
        layers += " s = Add(h, m) b = MatMul(s, w1) r = Relu(b) c = MatMul(r, w2) u = Tanh(c) logits = MatMul(u, w3)"
        return f"g () => (float[N,L,8] logits, float[N,1,T,8] present_0) {{ {layers} }}"

    model = parsed(
        17,
        f"""g (int64[N,L] input_ids, int64[N,L] position_ids, float[N,1,P,8] past_0, bool[1] use_cache_branch)
        => (float[N,L,8] logits, float[N,1,T,8] present_0) <int64[1] one = {{1}}> {{
        logits, present_0 = If(use_cache_branch) <
        then_branch = {branch("Concat <axis = 2> (past_0, new)")}, else_branch = {branch("Identity(new)")}> }}""",
    )
    names = ("table", "w0", "w1", "w2", "w3")
    model.graph.initializer.extend(numpy_helper.from_array(normal(8, 8, seed=n), x) for n, x in enumerate(names))
    return model


IDS = np.arange(30).reshape(6, 5) * 3 % 8
BY_HAND = {"input_ids": IDS, "position_ids": np.tile(np.arange(5), (6, 1)), "past_0": np.zeros((6, 1, 0, 8), "f")}


@pytest.mark.parametrize("devices", [2, 3])
def test_a_merged_decoder_is_split(devices, tmp_path):
    manifest = sl.split(model := merged(), tmp_path / "stages", devices=devices)
    stages = [onnx.load(tmp_path / "stages" / stage["file"]) for stage in manifest["stages"]]
    assert len(stages) == devices
    assert all(len(stage.graph.initializer) < len(model.graph.initializer) for stage in stages)
    for cached in (False, True):
        tensors = BY_HAND | {"past_0": normal(6, 1, 2, 8), "use_cache_branch": np.array([cached])}
        expected = stock_onnxruntime(model, tensors)
        for stage in stages:
            tensors |= stock_onnxruntime(stage, {x.name: tensors[x.name] for x in stage.graph.input})
        assert_all_close({name: tensors[name] for name in expected}, expected)


@pytest.mark.parametrize("given", [{}, {"use_cache_branch": [False]}, {"use_cache_branch": [False] * 6}], ids=str)
@pytest.mark.sampled
def test_a_decoder_feeds_itself(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(merged(), "m.onnx")
    np.savez("d.npz", input_ids=IDS, labels=IDS[:, ::-1], **given)
    how = ["--scores", "logits", "--optimizer", "sgd", "--lr", "0.1", "--steps", "1", "--max-grad-norm", "0"]
    assert main(["train", "m.onnx", "d.npz", "-o", "t.onnx", *how, "--momentum", "0", "--devices", "2"]) == 0
    feeds = BY_HAND | {"use_cache_branch": np.array([False])}
    with sl.Session(
        sl.with_loss("m.onnx", "cross_entropy", output="logits"), loss="loss", optimizer=sl.optim.SGD(0.1)
    ) as session:
        session.run(feeds | {"labels": IDS[:, ::-1]})
        expected = session.predict(feeds, outputs="logits", batch_size=4)["logits"]
    assert_close(stock_onnxruntime(onnx.load("t.onnx"), feeds)["logits"], expected, 1e-4)
    assert main(["run", "t.onnx", "d.npz", "-o", "r.npz"]) == 0
    assert_close(np.load("r.npz")["logits"], expected, 1e-4)
