"""The Triton kernels against NumPy, PyTorch and the native backend: on a GPU, or else in Triton's interpreter."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, normal, training

import stageline as sl
from stageline.backends.torch.loops import FORMULAS

loops = pytest.importorskip("stageline.backends.torch.triton.loops")
pytestmark = pytest.mark.usefixtures("gpu")


def on_a_gpu(model, feeds, **options):
    with sl.Session(model, target="cuda", **options) as session:
        out = session.run(feeds)
        assert not session.report().fallbacks
    return out


SAMPLES = {
    "float32": [-np.inf, -100, -2.5, -1, -0.5, -0.0, 0, 1e-6, 0.5, 1, 1.5, 3, 100, np.inf, np.nan],
    "float64": [-2.5, -1, 0, 1 / 3, 7],
    "float16": [-2.5, 0, 0.3, 7],
    "int8": [-128, -3, 0, 5, 127],
    "int64": [-(2**40), -3, 0, 5],
    "uint8": [0, 3, 255],
    "uint32": [0, 3, 2**32 - 1],
    "bool": [False, True],
}
BINARY = "Add Sub Mul Div Pow Max Min Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor"
BINARY = [*BINARY.split(), "BitwiseAnd", "BitwiseOr", "BitwiseXor"]


@pytest.mark.parametrize("dtype", SAMPLES)
def test_each_expression_gives_what_aten_does(dtype):
    assert loops.EXPRESSIONS.keys() == FORMULAS.keys()
    b, numbers = sl.Builder(), np.array(SAMPLES[dtype], dtype)
    feeds = dict(zip("xy", np.meshgrid(numbers, numbers), strict=True))
    x, y = (b.input(name, dtype, array.shape) for name, array in feeds.items())
    ops = {op for op, (kinds, _) in FORMULAS.items() if numbers.dtype.kind in kinds}
    ops -= {"Cast", "Where", "Identity", "Log1p", "Expm1"}
    outputs = {op: b.call(op, *(x, y)[: 1 + (op in BINARY)]) for op in sorted(ops)}
    outputs |= {"Where": b.op.Where(x == y, x, y), "nonzero": x.astype("bool"), "widened": x.astype("float64")}
    model = b.model(outputs)
    found, expected = on_a_gpu(model, feeds), sl.Session(model, backend="torch", target="cpu").run(feeds)
    for name, array in expected.items():
        assert found[name].dtype == array.dtype
        if array.dtype.kind == "f":
            np.testing.assert_allclose(
                found[name], array, 8 * np.finfo(dtype).eps if dtype[0] == "f" else 0, 1e-7, err_msg=name
            )
        else:
            np.testing.assert_array_equal(found[name], array, name)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small tensors have rows too long for a tile, and more tiles than programs."""
    for name, size in {"_TILE": 32, "_LONGEST_ROW": 32, "_STEP": 16, "_MOST_PROGRAMS": 4, "_MOST_PARTS": 2}.items():
        monkeypatch.setattr(loops, name, size)


def formulas(x, gain, op):
    """For NumPy's arrays as for tensors. Together they are one loop with every form of node."""
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    y = centred * gain - (centred * centred).max(-1, keepdims=True)
    return {
        "everything": {"y": y, "rows": y.min(-1) * 2, "columns": y.sum((0, 1)), "total": y.max()},
        "columns": {"sum": (x * gain).sum((0, 1)), "least": x.min((0, 1))},
        "total": {"squares": (x * x).sum()},
        "transposed": {"y": x.swapaxes(0, 2) * 2, "sliced": x[:, ::2, 1:] + 1},
    }[op]


@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 5, 7), (2, 3, 50)])
@pytest.mark.parametrize("op", ["everything", "columns", "total", "transposed"])
def test_loops_of_every_form_and_size(small_tiles, shape, op):
    b, feeds = sl.Builder(), {"x": normal(*shape), "gain": normal(shape[-1])}
    model = b.model(formulas(*(b.input(name, "float32", x.shape) for name, x in feeds.items()), op))
    assert_all_close(on_a_gpu(model, feeds), formulas(*feeds.values(), op))


@pytest.mark.parametrize("shape", [(3, 700, 300), (2, 3, 20_001)])
@pytest.mark.slow
def test_loops_at_their_real_tile_sizes(shape):
    b, feeds = sl.Builder(), {"x": normal(*shape)[:, :40], "gain": normal(shape[-1])}
    model = b.model(formulas(*(b.input(name, "float32", x.shape) for name, x in feeds.items()), "everything"))
    assert_all_close(on_a_gpu(model, feeds), formulas(*(x.astype(float) for x in feeds.values()), "everything"))


def test_a_maximum_passes_a_nan_on(small_tiles):
    b, x = sl.Builder(), normal(5, 40)
    x[1, 37] = np.nan
    given = b.input("x", "float32", x.shape)
    found = on_a_gpu(b.model({"rows": given.max(1), "columns": given.min(0), "all": given.max()}), {"x": x})
    assert_all_close(found, {"rows": x.max(1), "columns": x.min(0), "all": x.max()}, 0)


def test_dropout_has_the_cpus_mask(small_tiles):
    b = sl.Builder()
    y = b.op.Softmax(b.op.Dropout(b.weight("x", normal(2, 3, 50)), 0.3, True))
    model = b.model({"y": y, "loss": (y * normal(50)).sum()})
    found, expected = (training(model, outputs=["y", sl.grad("x")], target=x).run({}) for x in ("cuda", "cpu"))
    assert_all_close(found, expected)


def test_a_lookups_gradient_touches_only_its_rows():
    b, table = sl.Builder(), normal(4000, 8)
    weight, ids = b.weight("table", table), np.array([5, -1, 5, 0])
    model = b.model({"loss": (weight[b.input("ids", "int64", [4])] * normal(4, 8)).sum()})
    with training(model, target="cuda") as session:
        session.run({"ids": ids})
        np.subtract.at(table, ids, normal(4, 8))
        assert_close(session.weights()["table"], table)
        memory = session._main.shared.latest.devices[0].memory
    assert memory.scratch + memory.workspace < table.nbytes / 4  # what it needs beside the gradient's accumulator


def lengths_to_segments(*rows):
    """Each row ends in padding, which is segment 0."""
    return np.array([np.repeat([*range(1, len(row)), 0], row) for row in rows])


PADDING = np.where(np.arange(70) < np.array([50, 0])[:, None, None, None], 0, np.finfo(np.float32).min)
ATTENTION = {
    "plain": {"queries": 64, "keys": 128},
    "causal": {"causal": True, "queries": 130, "keys": 130},
    "cross": {"queries": 3, "width": 5, "value_width": 20},
    "one query and key": {"queries": 1, "keys": 1, "heads": 1, "dropout": 0.5},
    "padded, one row wholly": {"bias": PADDING.astype(np.float32)},
    "hidden": {"bias": np.where(PADDING < 0, -np.inf, 0).astype(np.float32), "dropout": 0.1},
    "relative": {"bias": normal(2, 70, 70), "causal": True},
    "packed": {"segments": lengths_to_segments([70, 50, 10], [1, 127, 2]), "queries": 130, "keys": 130, "dropout": 0.1},
    "scattered": {"segments": np.random.default_rng(0).integers(3, size=(2, 70)) * 2**33, "causal": True},
    "wide": {"queries": 40, "keys": 33, "heads": 1, "width": 128},
}


def attention_results(precision, target, queries=70, keys=70, heads=2, width=16, value_width=None, **options):
    b, value_width = sl.Builder(), value_width or width
    shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, value_width)}
    qkv = [b.weight(name, normal(2, n, heads * size, seed=ord(name))) for name, (n, size) in shapes.items()]
    options = {name: b.constant(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    y = b.attention(*qkv, heads=heads, **options)
    model = b.model({"y": y, "loss": (y * normal(*y.shape)).sum()})
    how = {"outputs": ["y", *map(sl.grad, shapes)], "precision": precision, "target": target}
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(loss_scale=1), **how) as session:
        out = session.run({})
        assert target == "cpu" or "saves=2" in session.passes()["lower"]
    return out


@pytest.mark.parametrize("case", ATTENTION)
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-5), *(pytest.param(*x, marks=pytest.mark.slow) for x in (("bfloat16", 2e-2), ("float16", 3e-3)))],
)
@pytest.mark.sampled
def test_attention_and_its_gradients_are_the_native_backends(case, precision, tolerance):
    found, expected = (attention_results(precision, x, **ATTENTION[case]) for x in ("cuda", "cpu"))
    scale = max(np.abs(x).max() for x in expected.values())  # with one key, two of the gradients are 0
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 0, tolerance * scale, equal_nan=False, err_msg=name)


def test_attention_keeps_the_share_that_was_asked_for_and_its_gradient_follows_the_mask():
    """With the identity for values, the result is the weights. A rate rounded to sixteenths would keep 0.875."""
    b, dy = sl.Builder(), normal(4, 64, 64)
    q, v = b.weight("q", normal(4, 64, 64)), b.weight("v", np.tile(np.eye(64, dtype=np.float32), (4, 1, 1)))
    y = b.attention(q, q, v, heads=1, dropout=0.1, scale=0.01)
    model = b.model({"y": y, "loss": (y * dy).sum()})
    out = on_a_gpu(model, {}, loss="loss", optimizer=sl.optim.SGD(), outputs=["y", sl.grad("v")])
    assert abs((out["y"] != 0).mean() - 0.9) < 0.008
    assert_close(out[sl.grad("v")], out["y"].mT @ dy)


def test_attention_never_reads_the_blocks_of_other_segments():
    b, x = sl.Builder(), normal(1, 256, 16)
    x[:, 128:] = np.nan  # times a weight of 0, it would still show
    given = b.input("x", "float32", x.shape)
    y = b.attention(given, given, given, heads=1, segments=b.input("segments", "int32", [1, 256]))
    found = on_a_gpu(b.model({"y": y}), {"x": x, "segments": lengths_to_segments([128, 128])})["y"]
    first = torch.tensor(x[:, :128])
    assert_close(found[:, :128], (first @ first.mT / 4).softmax(-1) @ first)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("flags", [["--packed"], []], ids=["packed", "skipping"])
def test_the_kernels_of_bert_compile_for_an_h100(flags):
    script = Path(__file__).parents[2] / "tools" / "gpu_compile.py"
    text = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, check=True).stdout
    assert all(f" {name}: " in text for name in ("loop", "look_up", "forward", "queries_gradient", "keys_gradient"))
    assert flags or " fill: " in text
