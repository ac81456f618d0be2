"""Tasks learn from real data, with their defaults."""

import gzip
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tasks import small_models as small

import stageline as sl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.hub
def test_embed_raises_recall_on_other_articles(shared, hub, tmp_path):
    articles = json.loads(shared("squad/xquad.en.json").read_text())["data"]
    folder = hub("Xenova/all-MiniLM-L6-v2", ["*.json", "onnx/model.onnx"])

    def pairs(part):
        passages = (passage for article in part for passage in article["paragraphs"])
        return [
            {"question": x["question"], "context": passage["context"]} for passage in passages for x in passage["qas"]
        ]

    how = {"validation": pairs(articles[36:]), "max_length": 128, "epochs": 1}
    tuned = sl.fine_tune(folder, pairs(articles[:36]), task="embed", output=tmp_path / "t", **how)
    print(tuned.before, tuned.after)
    assert tuned.after["recall@1"] > tuned.before["recall@1"]


def test_a_resnet_learns_mnist_from_a_folder(shared, tmp_path):
    images, labels = (
        gzip.decompress(shared(f"mnist/t10k-{x}-ubyte.gz").read_bytes()) for x in ("images-idx3", "labels-idx1")
    )
    for number, pixels in enumerate(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[:3000]):
        (folder := tmp_path / "digits" / str(labels[8 + number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    torch.manual_seed(0)
    sizes = {
        "embedding_size": 16,
        "hidden_sizes": [32, 64],
        "depths": [2, 2],
        "layer_type": "basic",
        "num_labels": 1000,
    }
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    names = {"input_names": ["pixel_values"], "output_names": ["logits"], "dynamic_axes": {"pixel_values": {0: "n"}}}
    how = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(model, (torch.zeros(2, 3, 32, 32),), tmp_path / "resnet.onnx", **names, **how)
    tuned = sl.fine_tune(tmp_path / "resnet.onnx", tmp_path / "digits", task="classify", output=tmp_path / "t")
    print(tuned.before, tuned.after)
    assert tuned.after["accuracy"] > 0.9
    pixels = transformers.ViTImageProcessorPil.from_pretrained(tuned.folder)(
        Image.open(tmp_path / "digits/7/0.png").convert("RGB")
    )
    assert small.in_onnxruntime(tuned.folder, pixels).argmax() == 7
