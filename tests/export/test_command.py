"""`stageline export --training`, and `--state` for the way back."""

import json

import numpy as np
import onnx
import pytest
from export.stock import Stock
from language.relatives import saved
from oracles import assert_close, exported_mlp, normal, stock_onnxruntime
from safetensors.numpy import save_file
from tasks import small_models as small

from stageline.cli import main

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(exported_mlp(13), "mlp.onnx")

    def run(line, fails=False):
        assert main(["export", *line.split()]) == fails, capsys.readouterr()
        return capsys.readouterr()[fails]

    return run


def trained_and_merged(export, folder, feeds, result):
    """The loss falls, and the merged file gives what predict.onnx does."""
    stock = Stock(folder / "step")
    losses = [stock.run(feeds)["loss"] for _ in range(6)]
    assert losses[-1] < losses[0]
    save_file(stock.state, "state.safetensors")
    export("step --state state.safetensors -o tuned.onnx")
    names = {x.name for x in onnx.load("tuned.onnx").graph.input}
    return stock, lambda given: stock_onnxruntime(folder / "tuned.onnx", {x: given[x] for x in names})[result]


def test_a_loss_with_freezing(export, tmp_path):
    export("mlp.onnx --training -o step --metric accuracy --optimizer sgd --lr 0.25 --freeze head.bias")
    feeds = {"x": normal(6, 4), "labels": np.arange(6) % 3}
    stock, merged = trained_and_merged(export, tmp_path, feeds, "y")
    assert_close(merged(feeds), stock.predict(feeds)["y"])
    assert stock.manifest["hyperparameters"]["lr"] == 0.25 and "head.bias" not in stock.state
    assert list(stock.manifest["outputs"])[:2] == ["loss", "accuracy"]
    assert stock.manifest["feeds"]["x"] == {"type": "float32", "shape": ["batch", 4]}


def test_the_schedule_is_trains(export, tmp_path):
    feeds, options = {"x": normal(6, 4), "labels": np.arange(6) % 3}, "--steps 20 --lr 0.01 --weight-decay 0.1"
    np.savez("data.npz", **feeds)
    assert not main(f"train mlp.onnx data.npz -o expected.onnx {options}".split())
    export(f"mlp.onnx --training -o step {options}")
    stock = Stock(tmp_path / "step")
    for _ in range(20):
        stock.run(feeds)
    assert_close(stock.predict(feeds)["y"], stock_onnxruntime("expected.onnx", {"x": feeds["x"]})["y"])


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("data.csv --task classify --lora *query*", np.arange(4) % 3),
        ("--task classify --classes 5", np.arange(4)),
        ("--task tag --classes O PERSON", np.arange(28).reshape(4, 7) % 2),
        ("--task regress", normal(4, 1)),
        ("--task mlm", np.arange(28).reshape(4, 7) % 9),
        ("--task embed", np.arange(2)[:, None]),
    ],
)
@pytest.mark.sampled
def test_tasks(export, tmp_path, options, labels):
    small.bert(tmp_path / "bert")
    small.write_csv("data.csv", small.animals())
    export(f"bert {options} --training -o step --lr 1e-3")
    ids = np.arange(28).reshape(4, 7) % 11 + 5
    texts = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    feeds = texts | {f"{name}/together": x.reshape(2, 2, 7) for name, x in texts.items()} | {"labels": labels}
    result = "sentence_embedding" if "embed" in options else "logits"
    stock, merged = trained_and_merged(export, tmp_path, feeds, result)
    assert_close(merged(texts), stock.predict(feeds)[result], 1e-4)
    export("step --state state.safetensors -o tuned")
    assert (tmp_path / "tuned/model.onnx").read_bytes() == (tmp_path / "tuned.onnx").read_bytes()
    (tmp_path / "new.csv").write_text("text\nthe [MASK] purrs\n")
    assert not main(["run", "tuned", "new.csv", "-o", "found.jsonl"])
    if "csv" in options:
        assert json.loads((tmp_path / "found.jsonl").read_text())["prediction"] in stock.manifest["labels"]
        assert stock.manifest["labels"] == ["bird", "cat", "dog"]
        assert all("lora" in name or "new_head" in name for name in stock.manifest["predict"]["state"])


@pytest.mark.slow
def test_a_decoder_has_no_cache_to_feed(export, tmp_path):
    saved("llama", tmp_path / "llama")
    small.add_byte_pairs(tmp_path / "llama")
    export("llama --task lm --training -o step --lr 1e-2")
    ids, stock = np.arange(12).reshape(2, 6), Stock(tmp_path / "step")
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids}
    assert stock.run(feeds)["loss"] > stock.run(feeds)["loss"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mlp.onnx -o step", "one of --training, --state and --popart"),
        ("mlp.onnx --training -o mlp.onnx", "is a file"),
        ("mlp.onnx --training -o step --classes 3", "needs a --task"),
        ("mlp.onnx --training -o step --learning-rate-function cosine", "needs --steps"),
        ("mlp.onnx --training -o step --devices 2", "no option named '--devices'"),
        ("mlp.onnx --training -o step --shape x=2,5", "'x'"),
        (". --state mlp.onnx -o tuned.onnx", "does not hold a training step"),
    ],
)
def test_mistakes(export, tmp_path, line, message):
    assert message in export(line, fails=True)
    assert [x.name for x in tmp_path.iterdir()] == ["mlp.onnx"]
