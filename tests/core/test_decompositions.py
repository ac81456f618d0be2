"""Decomposed gradients in whole models, the cases that rules decline, and the page that lists them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import BACKENDS, assert_all_close, assert_close, normal, torch_weights
from torch.nn import functional as F

import stageline as sl
from stageline.ops.tables import DECOMPOSITIONS, GRADIENTS, SIMPLIFY


def convolutional():
    b = sl.Builder()
    x, shared = b.input("x", "float32", ["batch", 3, 8, 8]), b.weight("shared", normal(3, 3, 3, 3, scale=0.3))
    gain, shift = b.weight("gain", normal(3)), b.weight("shift", normal(3, seed=1))
    first = b.op.InstanceNormalization(b.op.Conv(x, shared, pads=[1] * 4), gain, shift)
    small = b.op.MaxPool(b.op.Relu(first), kernel_shape=[2, 2], strides=[2, 2])
    large = b.op.Resize(b.op.Conv(small, shared, pads=[1] * 4), None, [1.0, 1, 2, 2], mode="linear")
    return b.model({"loss": (b.op.ConvTranspose(large + first, shared) ** 2).mean()})


def torch_convolutional(x, shared, gain, shift):
    first = F.instance_norm(F.conv2d(x, shared, padding=1), weight=gain, bias=shift)
    large = F.interpolate(F.conv2d(F.max_pool2d(first.relu(), 2), shared, padding=1), scale_factor=2, mode="bilinear")
    return F.conv_transpose2d(large + first, shared).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", [{}, {"devices": 3}, {"devices": 2, "recompute": True}], ids=str)
def test_a_convolutional_network_trains_as_in_pytorch(layout, backend):
    x, options = normal(3, 2, 3, 8, 8), {"loss": "loss", "accumulation": 3, "backend": backend}
    with sl.Session(convolutional(), optimizer=sl.optim.SGD(1.0), **options, **layout) as session:
        weights = torch_weights(session)
        session.run({"x": x})
        torch_convolutional(torch.tensor(x).flatten(0, 1), **weights).backward()
        assert_all_close(session.weights(), {name: w - w.grad for name, w in weights.items()})


@pytest.mark.parametrize("backend", BACKENDS)
def test_batch_norm_gives_its_running_statistics(backend):
    b, x, old = sl.Builder(), normal(4, 3, 2), np.float32([1, 2, 3])
    given = b.input("x", "float32", x.shape)
    _, mean, variance = b.op.BatchNormalization(given, old, old, old, old, training_mode=1, momentum=0.75)
    with sl.Session(b.model({"mean": mean, "variance": variance}), backend=backend) as session:
        out = session.run({"x": x})
    assert_close(out["mean"], 0.75 * old + 0.25 * x.mean((0, 2)))
    assert_close(out["variance"], 0.75 * old + 0.25 * x.var((0, 2)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: x.op.Conv(x, normal(1, 1, 1, 1), strides=[4, 4], auto_pad="SAME_UPPER"), "padding is negative"),
        (lambda x: x.op.ConvTranspose(x, normal(1, 1, 1, 1), output_shape=[3, 3]), "smaller than its input"),
        (lambda x: x.op.Resize(x, None, [1, 1, 1.1, 2]), "stretches an axis"),
        (lambda x: x.op.Resize(x, None, None, [1, 1, 8, 6], keep_aspect_ratio_policy="not_larger"), "aspect ratio"),
        (lambda x: x.op.RNN(x[0], x[0], x[0], hidden_size=4, clip=1.0, outputs=1), "uses clip"),
        (lambda x: x.op.RNN(x[0], x[0], x[0], hidden_size=4, activations=["Elu"], outputs=1), "uses Elu"),
    ],
)
def test_a_case_that_a_rule_does_not_cover_is_listed(build, reason):
    b = sl.Builder(opset=24)
    loss = build(b.weight("x", normal(1, 1, 4, 4))).sum()
    with pytest.raises(sl.Error, match=rf"no gradient:\s+\w+, where .*{reason}"):
        sl.Session(b.model({"loss": loss}), loss="loss", optimizer=sl.optim.SGD())


@pytest.mark.parametrize(
    ("rule", "reason"),
    [(lambda y, x: x, "every input and attribute"), (lambda y, x, sizes, **attrs: x[:2], "first 1 outputs")],
)
def test_a_rule_that_knows_less_than_its_node_is_not_trusted(rule, reason, monkeypatch):
    monkeypatch.delitem(GRADIENTS, "Split", raising=False)
    monkeypatch.delitem(SIMPLIFY, "Split", raising=False)
    monkeypatch.setitem(DECOMPOSITIONS, "Split", rule)
    b = sl.Builder()
    loss = b.op.Split(b.weight("x", normal(4)), [2, 2], outputs=2)[1].sum()
    with pytest.raises(sl.Error, match=rf"no gradient:\s+Split, where .*{reason}"):
        sl.Session(b.model({"loss": loss}), loss="loss", optimizer=sl.optim.SGD())


def test_the_operator_table_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/operator_table.py"
