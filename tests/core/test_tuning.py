"""Attached losses and adapters against PyTorch, and their exports against the file that they came from."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from oracles import assert_close, exported_mlp, normal, parsed, stock_onnxruntime
from torch.nn import functional

import stageline as sl

X, TARGETS = normal(6, 4), np.abs(np.tanh(normal(6, 3, seed=1)))
CLASSES = np.array([0, 2, -100, 1, -100, -100])
LOSSES = {
    "cross_entropy": (CLASSES, functional.cross_entropy),
    "binary_cross_entropy": (TARGETS, functional.binary_cross_entropy_with_logits),
    "mse": (TARGETS, functional.mse_loss),
    "l1": (TARGETS, functional.l1_loss),
}


def arrays_of(model):
    return {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}


def leaves(arrays):
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def torch_logits(w):
    return torch.tanh(torch.tensor(X) @ w["onnx::MatMul_1"]) @ w["head.weight"].T + w["head.bias"]


def without_weights(model):
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in bare.graph.initializer:
        tensor.ClearField("raw_data")
    return bare


def trainer(model, **options):
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), **options)


@pytest.mark.parametrize("opset", [7, 11, 23])
@pytest.mark.parametrize("kind", LOSSES)
def test_a_step_is_pytorchs_and_the_export_is_the_users_graph(kind, opset, tmp_path):
    model, (labels, oracle) = exported_mlp(opset), LOSSES[kind]
    weights, attached = leaves(arrays_of(model)), sl.with_loss(model, kind)
    loss = oracle(torch_logits(weights), torch.tensor(labels))
    loss.backward()
    assert_close(stock_onnxruntime(attached, {"x": X, "labels": labels})["loss"], loss)
    with trainer(attached, accumulation=2) as session:
        session.run({"x": X.reshape(2, 3, 4), "labels": np.stack(np.split(labels, 2))})
        session.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert without_weights(tuned) == without_weights(model)
    for name, array in arrays_of(tuned).items():
        assert_close(array, weights[name] - weights[name].grad, name=name)


@pytest.mark.parametrize(("kind", "last"), [("cross_entropy", "Softmax"), ("binary_cross_entropy", "Sigmoid")])
def test_probabilities_are_not_squashed_twice(kind, last):
    model, (labels, oracle) = exported_mlp(11, last), LOSSES[kind]
    expected = oracle(torch_logits(leaves(arrays_of(model))), torch.tensor(labels))
    assert_close(stock_onnxruntime(sl.with_loss(model, kind), {"x": X, "labels": labels})["loss"], expected)


@pytest.mark.parametrize(
    ("kind", "body", "shape"),
    [
        ("binary_cross_entropy", "p = Sigmoid(x) s = Constant<value = int64[1] {-1}>() y = Reshape(p, s)", "M"),
        ("cross_entropy", "p = Softmax<axis = 1>(x) t = Transpose<perm = [0, 2, 1]>(p) y = Cast<to = 1>(t)", "N, 2, 3"),
    ],
)
def test_nor_are_probabilities_that_were_rearranged(kind, body, shape):
    model, x = parsed(17, f"g (float[N, 3, 2] x) => (float[{shape}] y) {{ {body} }}"), torch.tensor(normal(4, 3, 2))
    if kind == "cross_entropy":
        expected = functional.cross_entropy(x, labels := x.argmin(1))
    else:
        expected = functional.binary_cross_entropy_with_logits(x.flatten(), labels := (x.flatten() > 1).float())
        with pytest.raises(sl.Error, match="one score for each example"):
            sl.with_loss(model, "cross_entropy")
    feeds = {"x": x.numpy(), "labels": labels.numpy()}
    assert_close(stock_onnxruntime(sl.with_loss(model, kind), feeds)["loss"], expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_classes_on_any_axis(axis):
    b = sl.Builder()
    model = b.model({"y": b.input("x", "float32", ["batch", 3, "length"]) * b.weight("w", np.ones(1, "float32"))})
    x = normal(2, 3, 5)
    labels = x.argmin(axis)
    with sl.Session(sl.with_loss(model, "cross_entropy", axis=axis)) as session:
        loss = session.run({"x": x, "labels": labels})["loss"]
    assert_close(loss, functional.cross_entropy(torch.tensor(x).movedim(axis, 1), torch.tensor(labels)))


def test_a_new_head_on_a_file_with_external_data(tmp_path):
    model = exported_mlp(11)
    onnx.save(exported_mlp(11), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)

    def head(b, tensors):
        scores = b.op.Gelu(tensors["hidden"]) @ b.weight("new", normal(5, 3))
        return {"loss": b.op.SoftmaxCrossEntropyLoss(scores, b.input("z", "int64", ["batch"])), "scores": scores}

    with trainer(sl.with_lora(sl.with_loss(tmp_path / "model.onnx", head), "onnx::*")) as session:
        feeds = {"x": X, "z": np.abs(CLASSES) % 3}
        session.run(feeds)
        assert set(session.report().trainable) == {"new", "onnx::MatMul_1/lora_left", "onnx::MatMul_1/lora_right"}
        session.export(tmp_path / "own.onnx")
        session.export(tmp_path / "head.onnx", outputs=["scores"])
        assert_close(stock_onnxruntime(tmp_path / "head.onnx", {"x": X})["scores"], session.run(feeds)["scores"])
    assert without_weights(onnx.load(tmp_path / "own.onnx")) == without_weights(model)


@pytest.mark.parametrize("devices", [1, 2])
def test_lora_trains_alone_as_in_pytorch_and_is_merged(devices, tmp_path):
    model, names = exported_mlp(7), ["onnx::MatMul_1", "head.weight"]
    adapted = sl.with_loss(sl.with_lora(model, ["/body/*", "head.*"], rank=2, alpha=6), "mse")
    with trainer(adapted, devices=devices) as session:
        w = leaves(session.weights())

        def merged():
            return w | {name: w[name] + 3 * w[f"{name}/lora_left"] @ w[f"{name}/lora_right"] for name in names}

        assert_close(torch_logits(merged()), torch_logits(w))
        optimizer = torch.optim.SGD([x for name, x in w.items() if "lora" in name], 0.1)
        session.optimizer.lr = 0.1
        for _ in range(3):
            optimizer.zero_grad()
            functional.mse_loss(torch_logits(merged()), torch.tensor(TARGETS)).backward()
            optimizer.step()
            session.run({"x": X, "labels": TARGETS})
        session.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert without_weights(tuned) == without_weights(model)
    for name, array in arrays_of(tuned).items():
        assert_close(array, merged()[name], name=name)


def test_lora_keeps_a_tied_embedding_tied(tmp_path):
    table = normal(7, 4)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["h"]), helper.make_node("MatMul", ["h", "copy"], ["y"], "lm")],
        "tied",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [3])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3, 7])],
        [numpy_helper.from_array(table, "table"), numpy_helper.from_array(table.T, "copy")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    ids = np.array([1, 2, 3])
    with trainer(sl.with_loss(sl.with_lora(model, "copy"), "cross_entropy")) as session:
        session.run({"ids": ids, "labels": ids + 1})
        session.export(tmp_path / "tuned.onnx")
        expected = session.run({"ids": ids, "labels": ids + 1})["y"]
    tuned = arrays_of(onnx.load(tmp_path / "tuned.onnx"))
    assert np.array_equal(tuned["copy"], tuned["table"].T) and not np.allclose(tuned["table"], table)
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", {"ids": ids})["y"], expected)


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda m: sl.with_loss(m, "crossentropy"), "Did you mean 'cross_entropy'"),
        (lambda m: sl.with_loss(m, "mse", output="hiden"), "Did you mean 'hidden'"),
        (lambda m: sl.with_loss(m, "mse", labels="x"), "already has a tensor named 'x'"),
        (lambda m: sl.with_loss(m, "cross_entropy", axis=2), "no axis 2"),
        (lambda m: sl.with_loss(m, lambda b, tensors: tensors["y"]), "one float"),
        (lambda m: sl.with_loss(sl.with_loss(m, "mse"), "l1"), "already has a tensor named 'loss'"),
        (lambda m: sl.with_lora(m, "*bias"), "matches no matrix"),
        (lambda m: sl.with_lora(m, "*", rank=0), "rank"),
        (lambda m: sl.with_lora(sl.with_lora(m, "*"), "*"), "already have adapters"),
    ],
)
def test_mistakes_are_named(attach, message):
    with pytest.raises(sl.Error, match=message):
        attach(exported_mlp(11))


@pytest.mark.slow
@pytest.mark.hub
def test_the_example_tunes_minilm(hub, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_onnx.py"))
    hub(example["REPOSITORY"], ["onnx/model.onnx", "tokenizer.json"])
    for losses, matched in example["main"](tmp_path).values():
        assert losses[-1] < losses[0] / 4
        assert matched == len(example["PAIRS"])
