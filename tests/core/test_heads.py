"""A new head is exported in the original's opset. ONNX Runtime must give what the session that trained it does."""

import warnings

import onnx
import pytest
from oracles import assert_close, exported_mlp, normal, stock_onnxruntime, training

import stageline as sl

X = normal(6, 4)


def cube(b, hidden):
    return sl.layers.dense(hidden, 12).reshape(-1, 3, 4)


def attending(b, hidden):
    x = cube(b, hidden)
    return b.attention(x, x, x, heads=2, dropout=0.5)


def convolving(b, hidden):
    x = sl.layers.batch_norm(sl.layers.conv2d(cube(b, hidden)[:, None], 4, 2, "relu", padding="same"))
    return sl.layers.flatten(sl.layers.max_pool(sl.layers.average_pool(sl.layers.group_norm(x, 2), 1)))


# Each head, and the oldest opset that can say it.
HEADS = {
    "dense": (7, lambda b, h: b.op.Softmax(sl.layers.dense(b.op.Dropout(h, 0.5, True), 3, "relu"))),
    "softmax on a middle axis": (7, lambda b, h: b.op.LogSoftmax(cube(b, h), axis=1)),
    "pooling": (7, lambda b, h: cube(b, h).mean(-2)[:, None, 1:3].sum(-1) + b.detach(h).max(1, keepdims=True)),
    "norms": (7, lambda b, h: b.op.RMSNormalization(sl.layers.layer_norm(cube(b, h)), b.weight("gain", normal(4)))),
    "clip and split": (7, lambda b, h: b.op.Split(b.op.Clip(h, -0.5, 0.25), axis=1, num_outputs=2)[1]),
    "gelu": (9, lambda b, h: b.op.Gelu(h) + b.op.Mish(h) + b.op.HardSwish(h)),
    "mask": (11, lambda b, h: b.op.Where(h >= 0, h, b.op.CastLike(b.op.Shape(h, start=1), h))),
    "products": (7, lambda b, h: b.op.Sum(b.op.Gemm(h**2, b.weight("w", normal(5, 2))), b.weight("c", normal(2)))),
    "padding": (7, lambda b, h: b.op.TopK(b.op.Pad(h, [1, 2], 0.5, [-1]), [4])[0]),
    "computed bounds": (8, lambda b, h: b.op.Clip(h, h.min() / 2)),
    "resizing": (11, lambda b, h: b.op.Resize(cube(b, h)[:, None], None, [1, 1, 2.0, 1.5], mode="linear")),
    "triangles": (11, lambda b, h: b.op.Trilu(cube(b, h), 1) + 2 * b.op.Trilu(cube(b, h), upper=0)),
    "attention": (7, attending),
    "images": (11, convolving),
}


def exported(model, head, path, lora=None):
    """The exported file, and the session's own scores."""

    def loss(b, tensors):
        scores = head(b, tensors["hidden"]) if head.__code__.co_argcount == 2 else head(b, tensors["hidden"], tensors)
        return {"loss": b.op.Sin(scores).mean(), "scores": scores}

    attached = sl.with_loss(sl.with_lora(model, lora) if lora else model, loss)
    with training(attached, backend="onnxruntime") as session:
        session.run({"x": X})
        session.export(path, outputs=["scores", "y"])
        return onnx.load(path), session.predict({"x": X}, outputs=["scores", "y"])


@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.sampled
def test_a_head_keeps_the_files_opset_and_nodes(name, newer, tmp_path):
    oldest, head = HEADS[name]
    model = exported_mlp(17 if newer else oldest)
    with warnings.catch_warnings(action="error"):
        tuned, expected = exported(model, head, tmp_path / "head.onnx")
    assert tuned.opset_import == model.opset_import and tuned.metadata_props == model.metadata_props
    assert tuned.graph.node[:4] == model.graph.node[:] and tuned.ir_version <= max(model.ir_version, 4)
    for output, array in stock_onnxruntime(tuned, {"x": X}).items():
        assert_close(array, expected[output], name=output)


def test_adapters_are_merged_but_not_into_a_weight_that_the_head_reads(tmp_path):
    model = exported_mlp(11)
    tuned, expected = exported(model, lambda b, h, t: h @ t["head.weight"].T + t["y"], tmp_path / "head.onnx", "*")
    assert tuned.opset_import == model.opset_import
    assert not any("lora" in tensor.name for tensor in tuned.graph.initializer)
    assert_close(stock_onnxruntime(tuned, {"x": X})["scores"], expected["scores"])


@pytest.mark.parametrize(
    ("opset", "op", "head"),
    [
        (8, "Gelu", lambda b, h: b.op.Gelu(h)),
        (7, "Max", lambda b, h: b.op.Max(h, 0.1)),
        (11, "Dropout", lambda b, h: h * b.op.Dropout(h, 0.5, True, outputs=2)[1].astype("float32")),
    ],
)
def test_what_the_opset_cannot_say_raises_it_and_is_named(opset, op, head, tmp_path):
    with pytest.warns(UserWarning, match=f"opset 23, since the original's opset {opset} cannot say {op}"):
        tuned, expected = exported(exported_mlp(opset), head, tmp_path / "head.onnx")
    assert_close(stock_onnxruntime(tuned, {"x": X})["scores"], expected["scores"])
