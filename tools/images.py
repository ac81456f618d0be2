"""The contenders in the part `convolutions` of tools/benchmark.py. Weights are random, and images are 224 by 224."""

import copy
import functools
import tempfile

import numpy as np
import peers
import real_jobs
import torch
import transformers

import stageline as sl
from stageline.compat.pytorch import from_module

TRAINED, IN_A_ROW = 8, 10  # images in an update, and that are served one after another for each time
RESNET = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
NETWORKS = {
    "ResNet-18": lambda: transformers.ResNetConfig(**RESNET, num_labels=1000),
    "MobileNetV2": lambda: transformers.MobileNetV2Config(tf_padding=False, num_labels=1000),
}


def network(name):
    torch.manual_seed(0)
    return transformers.AutoModelForImageClassification.from_config(NETWORKS[name]())


def pixels(count):
    return np.random.default_rng(0).random((count, 3, 224, 224), np.float32)


def trainers(name):
    module, data = network(name).train(), {"pixel_values": pixels(TRAINED), "labels": np.arange(TRAINED)}
    (batch,) = peers.micro_batches(data, TRAINED)
    session = sl.Session(from_module(module, batch), loss="loss", outputs=["loss"], optimizer=sl.optim.AdamW(1e-4))
    batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    theirs = peers.module_step(copy.deepcopy(module).to(memory_format=torch.channels_last), [batch], lambda x: x.loss)
    return {"Stageline": functools.partial(session.run, data), "PyTorch eager, channels last": theirs}


def servers(name):
    """All run one file, in which the exporter has folded the batch norms."""
    module, feeds = network(name), {"pixel_values": pixels(1)}
    for norm in (x for x in module.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0  # real statistics, or the activations would vanish
    module.train()(torch.from_numpy(pixels(4)))
    with tempfile.TemporaryDirectory() as folder:
        path, names = f"{folder}/model.onnx", {"input_names": list(feeds), "output_names": ["logits"]}
        torch.onnx.export(module.eval(), torch.from_numpy(pixels(1)), path, dynamo=False, **names)
        session = sl.Session(path)
        sides = {"Stageline": lambda x: session.run(x)["logits"], **real_jobs.servers(path)}
    ours, *others = (run(feeds) for run in sides.values())
    for result in others:
        np.testing.assert_allclose(ours, result, atol=1e-3)
    return {side: lambda run=run: [run(feeds) for _ in range(IN_A_ROW)] for side, run in sides.items()}
