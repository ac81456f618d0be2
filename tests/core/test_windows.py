"""Attention with a sliding window, beside PyTorch's with a mask."""

import numpy as np
import pytest
import torch
from oracles import assert_close

import stageline as sl


@pytest.mark.parametrize(
    ("backend", "length", "window", "causal"),
    [
        ("native", 150, 20, False),
        ("native", 150, 70, True),
        ("native", 9, 2, False),
        ("native", 9, 50, False),
        ("onnxruntime", 40, 5, False),
        ("torch", 40, 5, True),
    ],
)
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.sampled
def test_values_and_gradients(backend, length, window, causal, packed):
    random = np.random.default_rng(length)
    values = dict(zip("qkvw", random.standard_normal((4, 2, length, 16), np.float32), strict=True))
    numbers = np.sort(random.integers(1, 4 if packed else 2, (2, length)))
    b = sl.Builder()
    q, k, v = (b.weight(name, values[name]) for name in "qkv")
    segments = b.input("numbers", "int64", [2, length]) if packed else None
    y = b.attention(q, k, v, heads=2, segments=segments, causal=causal, window=window)
    model = b.model({"loss": (y * b.input("w", "float32", y.shape)).sum()})
    outputs = {"loss": "sum"} | {sl.grad(name): "sum" for name in "qkv"}
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), outputs=outputs, backend=backend) as session:
        found = session.run({"w": values["w"]} | ({"numbers": numbers} if packed else {}))

    behind = np.arange(length)[:, None] - np.arange(length)
    seen = (abs(behind) < window) & ((behind >= 0) | (not causal)) & (numbers[:, :, None] == numbers[:, None])
    tensors = {name: torch.tensor(values[name], requires_grad=True) for name in "qkv"}
    by_head = (x.unflatten(2, (2, 8)).transpose(1, 2) for x in tensors.values())
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, torch.tensor(seen[:, None]))
    loss = (expected.transpose(1, 2).flatten(2) * torch.tensor(values["w"])).sum()
    loss.backward()
    assert_close(found["loss"], loss, 1e-4)
    for name, tensor in tensors.items():
        assert_close(found[sl.grad(name)], tensor.grad, 1e-4, name)
