"""What keeps a transformer off ONNX Runtime, and weights that are stored packed."""

import numpy as np
import pytest
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime

import stageline as sl
from stageline.ir.operators import ATTENTION

pytestmark = pytest.mark.timeout(60)


def count(x, axis):
    return x.op.Shape(x)[axis]


def heads(x, number):
    return x.reshape(0, 0, number, 8 // number).swapaxes(1, 2)


def rotary(x, **attrs):
    places = x.op.Expand(x.op.Range(x.builder.constant(0), count(x, 1), 1)[None], x.op.Shape(x)[:2])
    return x.op.RotaryEmbedding(x, normal(99, 2), normal(99, 2, seed=1), places, num_heads=2, **attrs)


def cached(x):
    q, k = heads(x, 4), heads(x, 4)[:, :2]
    return x.op.Attention(q, k, k, None, k * 2, k * 3, is_causal=1, outputs=3)[0]


FORMS = {
    "Concat of views": lambda x: x.op.Concat(x[:, ::-1], x[:, :0], x.op.Expand(x[:1, :1], x.op.Shape(x)), axis=1),
    "Concat of columns": lambda x: x.op.Concat(x[..., :1], x[..., 1::2], axis=-1).astype("int8"),
    "CumSum": lambda x: x.op.CumSum(x, 1),
    "CumSum, exclusive and backwards": lambda x: x.op.CumSum((x > 0).astype("int64"), -2, exclusive=1, reverse=1),
    "Pad": lambda x: x.op.Pad(x.astype("int64"), [0, 1, -2, 1, 0, 3], 7),
    "Range": lambda x: x.op.Range(count(x, 1) * 2, x.builder.constant(-1), -3),
    "Trilu": lambda x: x.op.Trilu(x, 1) + x.op.Trilu(x, -1, upper=0),
    "Tile": lambda x: x.op.Tile(x, [2, 1, 3]),
    "GatherND": lambda x: x.op.GatherND(x, np.array([[0, -1], [-1, 0]])),
    "RotaryEmbedding": rotary,
    "RotaryEmbedding, interleaved": lambda x: rotary(x, interleaved=1),
    "Attention": lambda x: x.op.Attention(x, x[..., :4], x[..., 4:], q_num_heads=4, kv_num_heads=2, is_causal=1),
    "Attention, masked": lambda x: x.op.Attention(*[heads(x, 2)] * 3, (x @ x.swapaxes(1, 2))[:, None] > 0, scale=0.3),
    "Attention, with a cache": cached,
    "Attention, capped": lambda x: x.op.Attention(*[heads(x, 2)] * 3, softcap=2.0),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_it_is_native_at_any_size_and_gives_what_onnx_runtime_does(form):
    b = sl.Builder()
    model = b.model({"y": FORMS[form](b.input("x", "float32", ["batch", "length", 8]))})
    with sl.Session(model) as session:
        for shape in [(2, 5, 8), (3, 7, 8), (1, 1, 8), (40, 60, 8)]:
            feeds = {"x": normal(*shape, scale=3)}
            assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))
            assert not session.report().fallbacks
        fused = any(node.op == ATTENTION for node in session.report()._plan.graph.nodes)
        assert session.report().compiles == 2 and fused == (form.startswith("Attention") and "capped" not in form)


def test_gather_nd_does_not_take_an_index_beyond_one_axis_for_a_place_on_the_next():
    b = sl.Builder()
    model = b.model({"y": b.op.GatherND(b.weight("w", normal(3, 4)), b.input("at", "int64", [1, 2]))})
    with pytest.raises(sl.Error, match="out of range"):
        sl.Session(model).run({"at": [[0, 5]]})


@pytest.mark.parametrize("devices", [1, 2])
def test_weights_that_only_products_read_are_stored_packed_and_read_back_plain(tmp_path, devices):
    b = sl.Builder()
    shapes = {"plain": (300, 448), "turned": (64, 448), "narrow": (64, 7), "shared": (64, 64)}
    arrays = {name: normal(*shape) for name, shape in shapes.items()}
    w = {name: b.weight(name, array) for name, array in arrays.items()}
    hidden = b.input("x", "float32", [2, "rows", 300]) @ w["plain"] @ w["turned"].T @ w["shared"] + w["shared"][0]
    with sl.Session(b.model({"y": hidden @ w["narrow"]}), devices=devices) as session:
        for rows in (1, 13, 600):
            x = normal(2, rows, 300)
            expected = (x @ arrays["plain"] @ arrays["turned"].T @ arrays["shared"] + arrays["shared"][0]) @ arrays[
                "narrow"
            ]
            assert_close(session.run({"x": x})["y"], expected)
            assert_all_close(session.weights(), arrays, 0)
            arrays = {name: array[::-1].copy() for name, array in arrays.items()}
            session.set_weights(arrays)
        stored = session._variables._copies
        assert {name for name in stored for home in stored[name] if home.panels} == {"plain", "turned"}
        assert len(stored["plain"]) == len(stored["turned"]) == 1
        session.export(tmp_path / "model.onnx")
        assert_all_close(session.run({"x": x}), stock_onnxruntime(tmp_path / "model.onnx", {"x": x}))
