"""Seeded random graphs: generated kernels against stock ONNX Runtime, and any layout against one device."""

import numpy as np
import pytest
from oracles import assert_all_close, normal, stock_onnxruntime

import stageline as sl


def random_model(seed, steps=14):
    random, b = np.random.default_rng(seed), sl.Builder()
    shape = tuple(int(random.choice([1, 2, 3, 6, 17, 40])) for _ in range(random.integers(1, 5)))
    weights = []

    def pick(items):
        return items[random.integers(len(items))]

    def weight(*sizes):
        same = [w for w in weights if w.shape == sizes]
        if not same or random.random() < 0.5:
            weights.append(b.weight(f"w{len(weights)}", normal(*sizes, seed=len(weights), scale=0.5)))
        return pick([w for w in weights if w.shape == sizes])

    def partner(x):
        """An earlier tensor or a weight that broadcasts to x."""
        earlier = [
            t for t in pool if t.ndim == x.ndim and all(a in (1, c) for a, c in zip(t.shape, x.shape, strict=True))
        ]
        sizes = [size if random.random() < 0.7 else 1 for size in x.shape[random.integers(x.ndim + 1) :]]
        return pick(earlier) if random.random() < 0.6 else weight(*sizes)

    def axis(x):
        return int(random.integers(x.ndim))

    def axes(x):
        return sorted({axis(x), axis(x)})

    moves = [
        lambda x: pick([b.op.Tanh, b.op.Sigmoid, b.op.Gelu, b.op.Sin, b.op.Erf])(x),
        lambda x: x + partner(x),
        lambda x: partner(x) - x,
        lambda x: x * b.op.Tanh(partner(x)),
        lambda x: x - x.mean(axes(x), keepdims=True) / 2,
        lambda x: x.mean(axes(x), keepdims=True),
        lambda x: x + x.max(axis(x), keepdims=True),
        lambda x: b.op.Softmax(x, axis=axis(x)) + x,
        lambda x: x @ weight(x.shape[-1], pick([1, 6, 17])) / x.shape[-1] ** 0.5,
        lambda x: x @ weight(pick([6, 17]), x.shape[-1]).T + 1,
        lambda x: x.transpose(random.permutation(x.ndim).tolist()),
        lambda x: x.reshape(random.permutation(x.shape).tolist()),
        lambda x: x[(slice(None),) * axis(x) + (slice(None, None, pick([-1, 2, -2])),)],
        lambda x: b.op.Gather(x, random.integers(-x.shape[at := axis(x)], x.shape[at], size=3), axis=at),
        lambda x: b.op.Expand(x, [3 if size == 1 else size for size in x.shape]),
        lambda x: b.op.Concat(x, b.op.Softplus(x), axis=axis(x)),
    ]
    pool = [b.input("x", "float32", shape)]
    pool.append(pool[0] * weight(shape[-1]))
    for _ in range(steps):
        pool.append(pick(moves)(pick(pool[-2:])))
    loss = sum((t * normal(*t.shape, seed=5)).mean() for t in pool[-3:])
    return b.model({"loss": loss, "y": pool[-1], "z": pick(pool)}), shape


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sampled
def test_native_inference_matches_onnx_runtime(seed):
    model, shape = random_model(seed)
    feeds = {"x": normal(*shape)}
    with sl.Session(model, outputs=["y", "z"]) as session:
        expected = stock_onnxruntime(model, feeds)
        assert_all_close(session.run(feeds), {name: expected[name] for name in "yz"}, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_cut_on_native_or_torch_trains_as_no_cut_on_onnx_runtime(seed):
    model, shape = random_model(seed)
    layout = {"devices": 1 + seed % 4, "schedule": ["gpipe", "1f1b"][seed % 3 % 2], "recompute": seed % 5 == 0}
    results = []
    for options in ({"backend": "onnxruntime"}, layout, layout | {"backend": "torch"}):
        optimizer = sl.optim.SGD(1.0, momentum=0.5, max_grad_norm=1.0)
        with sl.Session(
            model, loss="loss", optimizer=optimizer, accumulation=3, batches_per_step=2, **options
        ) as session:
            results.append({"y": session.run({"x": normal(6, *shape)})["y"], **session.weights()})
    for found in results[1:]:
        assert_all_close(found, results[0], 1e-4)
