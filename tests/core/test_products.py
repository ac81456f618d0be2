"""The register tiles, at every vector width, on sizes that leave every kind of edge."""

import itertools

import numpy as np
import pytest
import torch
from oracles import assert_close, normal

import stageline as sl
from stageline.backends.native import templates

# The compiler splits vectors that this processor lacks, so the layouts of AVX-512 and NEON run anywhere.
WIDTHS = {"own": "cc", "AVX-512": "cc -DLANES=16 -DVECTORS=4", "NEON": "cc -DLANES=4 -DVECTORS=4"}
SIZES = [(1, 1, 1), (5, 17, 3), (6, 64, 256), (11, 197, 257), (1031, 33, 7), (40, 400, 512), (263, 259, 300)]


@pytest.fixture(params=WIDTHS)
def width(request, monkeypatch):
    monkeypatch.setenv("CC", WIDTHS[request.param])
    monkeypatch.setattr(templates, "is_faster", lambda source: False)


def check_products():
    b, feeds, outputs, expected = sl.Builder(), {}, {}, {}

    def fed(array, flipped=False):
        feeds[name := f"x{len(feeds)}"] = array.T.copy() if flipped else array
        x = b.input(name, "float32", feeds[name].shape)
        return x.T if flipped else x

    for (m, n, k), left, right in itertools.product(SIZES, [False, True], [False, True]):
        x, y, name = normal(m, k), normal(k, n, seed=1), f"{m, n, k, left, right}"
        addend = [[np.float32(0), normal(n)], [normal(m, n), normal(m, 1)]][left][right]
        product = fed(x, left) @ fed(y, right)
        outputs[name], expected[name] = product + fed(addend) if addend.ndim else product, x.astype(float) @ y + addend
    for name, found in sl.Session(b.model(outputs)).run(feeds).items():
        assert_close(found, expected[name], name=name)


def test_products(width):
    check_products()


def test_large_products_where_blas_is_faster(monkeypatch):
    monkeypatch.setattr(templates, "is_faster", lambda source: True)
    check_products()


@pytest.mark.parametrize(("length", "size", "causal"), [(7, 5, False), (150, 70, True), (300, 32, False)])
def test_attention_and_its_gradients(width, length, size, causal):
    arrays, weights = (
        {name: normal(2, length, 2 * size, seed=n) for n, name in enumerate("qkv")},
        normal(2, length, 2 * size, seed=4),
    )
    segments = np.stack([np.zeros(length, int), np.arange(length) ** 2 // (30 * length)])
    b = sl.Builder()
    y = b.attention(
        *(b.input(name, "float32", x.shape) for name, x in arrays.items()),
        heads=2,
        segments=b.constant(segments),
        causal=causal,
    )
    model, outputs = b.model({"y": y, "loss": (y * weights).sum()}), ["y", *map(sl.grad, arrays)]
    found = sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), outputs=outputs).run(arrays)

    leaves = [torch.tensor(x, requires_grad=True) for x in arrays.values()]
    seen = (segments[:, None, :, None] == segments[:, None, None, :]) & (np.tri(length, dtype=bool) | (not causal))
    heads = (x.unflatten(2, (2, size)).transpose(1, 2) for x in leaves)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, torch.tensor(seen)).transpose(1, 2).flatten(2)
    expected.backward(torch.tensor(weights))
    for name, tensor in zip(outputs, [expected, *(x.grad for x in leaves)], strict=True):
        assert_close(found[name], tensor, name=name)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0), (2, 0, 1)], ids=str)
def test_transposing_copies_and_accumulations(order):
    b, w = sl.Builder(), normal(5, 70, 131)
    y = b.weight("w", w).transpose(order)
    model, x = b.model({"y": y, "loss": (y * b.input("x", "float32", y.shape)).sum()}), normal(2, *y.shape)
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), accumulation=2, reduction="sum") as session:
        assert_close(session.run({"x": x})["y"][1], w.transpose(order), 0)
        assert_close(session.weights()["w"], w - x.sum(0).transpose(np.argsort(order)))
