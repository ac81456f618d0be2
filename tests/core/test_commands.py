"""`inspect`, `train`, `run` and `split` on any ONNX file, against stock ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracles import assert_all_close, assert_close, exported_mlp, mlp, normal, stock_onnxruntime

import stageline as sl
from stageline.cli import main

X = normal(50, 4)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(exported_mlp(11), "model.onnx")
    onnx.save(exported_mlp(7, batch=4), "fixed.onnx")
    np.savez("data.npz", x=X, labels=LABELS)
    np.save("x.npy", X)
    np.save("classes.npy", LABELS)
    np.save("pickled.npy", np.array([{}], object))


def changed(before, after):
    pairs = zip(onnx.load(before).graph.initializer, onnx.load(after).graph.initializer, strict=True)
    return {old.name for old, new in pairs if old != new}


def chained(folder, feeds):
    manifest, tensors = json.loads(Path(folder, "manifest.json").read_text()), dict(feeds)
    for stage in manifest["stages"]:
        tensors |= stock_onnxruntime(Path(folder, stage["file"]), {name: tensors[name] for name in stage["inputs"]})
    return {name: tensors[name] for name in manifest["outputs"]}


def test_train_learns(capsys):
    watch = ["--metric", "accuracy", "--validation", "data.npz"]
    assert main(["train", "model.onnx", "data.npz", "--lr", "0.1", "--epochs", "40", "--devices", "2", *watch]) == 0
    text = capsys.readouterr().out
    assert "samples/s" in text and "validation_accuracy" in text
    assert (stock_onnxruntime("model.tuned.onnx", {"x": X})["y"].argmax(1) == LABELS).mean() > 0.9


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--freeze /body/*", {"head.weight", "head.bias"}),
        ("--trainable head.* --freeze *bias", {"head.weight"}),
        ("--lora /body/* --trainable *bias", {"onnx::MatMul_1", "head.bias"}),
    ],
)
def test_train_changes_only_the_chosen_weights(flags, expected):
    assert main(f"train fixed.onnx x.npy labels=classes.npy -o out.onnx {flags}".split()) == 0
    assert changed("fixed.onnx", "out.onnx") == expected


@pytest.mark.parametrize("command", ["model.onnx data.npz", "fixed.onnx x.npy", "model.onnx z=x.npy --batch-size 8"])
def test_run_gives_a_row_for_each_example(command):
    assert main(f"run {command} -o out.npz".split()) == 0
    assert_close(np.load("out.npz")["y"], stock_onnxruntime("model.onnx", {"x": X})["y"])


def test_inspect(capsys):
    assert main(["inspect", "model.onnx"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("x: f32[batch,4]", "Parameters: 38", "body.weight", "Nothing blocks"))
    b = sl.Builder()
    onnx.save(b.model({"y": b.op.Relu(b.input("x", "float32", [2]))}), "bare.onnx")
    assert main(["inspect", "bare.onnx"]) == 0
    assert "Training is blocked" in capsys.readouterr().out


def test_inspect_checks_gradients_and_finds_a_wrong_one(capsys):
    assert main(["inspect", "model.onnx", "--check-gradients", "data.npz"]) == 0
    assert capsys.readouterr().out.count("  ok ") == 3
    b = sl.Builder()
    h = b.input("x", "float32", [2, 4]) @ b.weight("hidden", normal(4, 4))
    onnx.save(b.model({"y": (h + b.detach(h)) @ b.weight("last", normal(4, 4))}), "detached.onnx")
    assert main(["inspect", "detached.onnx", "--check-gradients"]) == 1
    assert "The gradients of 'hidden' differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train model.onnx data.npz -o ./model.onnx", "would replace one of the inputs"),
        ("run model.onnx data.npz -o data.npz", "would replace one of the inputs"),
        ("train model.onnx x.npy", "The data lacks labels"),
        ("train model.onnx data.npz --loss mes", "Did you mean 'mse'"),
        ("train model.onnx data.npz --freeze *", "Every weight is frozen"),
        ("train model.onnx data.npz --accumulation 5", "cannot be divided"),
        ("train model.onnx data.npz --loss mse", "Only its first axis may differ"),
        ("run model.onnx pickled.npy", "Pickled objects are not read"),
        ("run model.onnx absent.npy", "Cannot read absent.npy"),
        ("split model.onnx -o . --devices 2", "not an empty folder"),
        ("split model.onnx -o out --devices 50", "at most"),
        ("inspect model.onnx --shape z=1", "no input named 'z'"),
    ],
)
def test_mistakes_are_named_and_write_nothing(command, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("opset", [7, 23])
def test_stages_are_the_users_nodes_and_keep_dynamic_axes(opset):
    model = exported_mlp(opset)
    onnx.save(model, "model.onnx")
    assert main(["split", "model.onnx", "--devices", "2", "-o", "stages"]) == 0
    assert [node for i in range(2) for node in onnx.load(f"stages/stage{i}.onnx").graph.node] == list(model.graph.node)
    assert_all_close(chained("stages", {"x": X}), stock_onnxruntime(model, {"x": X}))


def test_split_follows_annotations_and_copies_a_tied_weight():
    model, feeds = mlp([(0, 0), (1, 1), (2, 0)]), {"x": normal(4, 8), "y": np.arange(4)}
    assert [stage["device"] for stage in sl.split(model, "stages")["stages"]] == [0, 1, 0]
    assert_all_close(chained("stages", feeds), stock_onnxruntime(model, feeds))


def test_a_captured_tensor_crosses_and_one_read_for_its_shape_does_not():
    b = sl.Builder()
    x, flag = b.input("x", "float32", ["batch", 4]), b.input("flag", "bool", [])
    with b.place(stage=0):
        wide, captured = b.op.Tanh(x, name="wide"), b.op.Exp(x, name="captured")
        narrow = wide.sum(1, keepdims=True)
    with b.place(stage=1):
        branches = {"then_branch": b.subgraph(lambda: captured * 2), "else_branch": b.subgraph(lambda: -captured)}
        y = b.op.Expand(narrow, b.op.Shape(wide)) + b.op.If(flag, **branches)
    model = b.model({"y": y})
    inputs = sl.split(model, "stages")["stages"][1]["inputs"]
    assert "captured" in inputs and "wide" not in inputs
    feeds = {"x": X, "flag": np.array(True)}
    assert_all_close(chained("stages", feeds), stock_onnxruntime(model, feeds))
