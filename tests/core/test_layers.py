"""Each layer against PyTorch's, in value and in every gradient, and how layers name, share and seed their weights."""

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime, torch_weights
from torch.nn import functional as F

import stageline as sl
from stageline import layers as L

IDS = np.array([[1, 1, 4], [0, 2, 2]])
MASK = np.array([[1, 1, 0], [0, 0, 0]])
SEGMENTS, OTHERS = np.array([[1, 1, 2], [1, 2, 2]]), np.array([[1, 2], [2, 1]])
IMAGE, TEXT = (2, 4, 6, 5), (2, 3, 8)


def fixed(x, array):
    return x.builder.constant(array)


def attend(x, w, memory=None, visible=None, causal=False):
    source = x if memory is None else memory
    q, k, v = (
        (each @ w[f"{part}/kernel"] + w[f"{part}/bias"]).unflatten(2, (2, -1)).transpose(1, 2)
        for part, each in (("query", x), ("key", source), ("value", source))
    )
    mask = None if visible is None else torch.tensor(visible)[:, None]
    context = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2).flatten(2)
    return context @ w["output/kernel"] + w["output/bias"]


ROWS = {
    "dense": (TEXT, lambda x: L.dense(x, 3, "silu"), lambda x, w: F.silu(x @ w["kernel"] + w["bias"])),
    "conv2d": (
        IMAGE,
        lambda x: L.conv2d(x, 6, (3, 2), stride=2, padding=1, groups=2),
        lambda x, w: F.conv2d(x, w["kernel"], w["bias"], 2, 1, groups=2),
    ),
    "conv2d same": (
        IMAGE,
        lambda x: L.conv2d(x, 2, (2, 3), padding="same", dilation=(1, 2), bias=False),
        lambda x, w: F.conv2d(x, w["kernel"], padding="same", dilation=(1, 2)),
    ),
    "max_pool": (IMAGE, lambda x: L.flatten(L.max_pool(x)), lambda x, w: F.max_pool2d(x, 2).flatten(1)),
    "average_pool": (
        IMAGE,
        lambda x: L.average_pool(x, 3, stride=2, padding=1),
        lambda x, w: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    "embedding": (TEXT, lambda x: x * L.embedding(fixed(x, IDS), 5, 8), lambda x, w: x * w["table"][IDS]),
    "sum bag": (
        (2, 8),
        lambda x: x * L.embedding(fixed(x, IDS), 5, 8, bag="sum"),
        lambda x, w: x * F.embedding_bag(torch.tensor(IDS), w["table"], mode="sum"),
    ),
    "mean bag": (
        (2, 8),
        lambda x: x * L.embedding(fixed(x, IDS), 5, 8, bag="mean", mask=fixed(x, MASK)),
        lambda x, w: x * F.embedding_bag(torch.tensor([1, 1]), w["table"], torch.tensor([0, 2]), mode="mean"),
    ),
    "layer_norm": (TEXT, L.layer_norm, lambda x, w: F.layer_norm(x, [8], w["gain"], w["bias"])),
    "rms_norm": (TEXT, L.rms_norm, lambda x, w: F.rms_norm(x, [8], w["gain"], 1e-6)),
    "group_norm": (IMAGE, lambda x: L.group_norm(x, 2), lambda x, w: F.group_norm(x, 2, w["gain"], w["bias"])),
    "causal": (TEXT, lambda x: L.attention(x, 2, causal=True), lambda x, w: attend(x, w, causal=True)),
    "masked": (
        TEXT,
        lambda x: L.attention(x, 2, mask=fixed(x, MASK), head_size=3),
        lambda x, w: attend(x, w, visible=MASK[:, None] != 0),
    ),
    "packed": (
        TEXT,
        lambda x: L.attention(x, 2, segments=fixed(x, SEGMENTS)),
        lambda x, w: attend(x, w, visible=SEGMENTS[..., None] == SEGMENTS[:, None]),
    ),
    "packed cross": (
        TEXT,
        lambda x: L.attention(x, 2, x[:, 1:, :4], segments=fixed(x, SEGMENTS), memory_segments=fixed(x, OTHERS)),
        lambda x, w: attend(x, w, x[:, 1:, :4], SEGMENTS[..., None] == OTHERS[:, None]),
    ),
    **{
        name: (TEXT, lambda x, name=name: L.activate(x, name), lambda x, w, theirs=theirs: theirs(x))
        for name, theirs in {
            **{name: getattr(F, name) for name in ("relu", "leaky_relu", "elu", "gelu", "sigmoid", "tanh", "softplus")},
            "gelu_tanh": torch.nn.GELU("tanh"),
            "softmax": torch.nn.Softmax(-1),
        }.items()
    },
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("row", ROWS)
@pytest.mark.sampled
def test_a_layer_is_pytorchs(row):
    shape, ours, theirs = ROWS[row]
    b = sl.Builder()
    y = ours(b.weight("x", normal(*shape)))
    dy = normal(*y.shape, seed=1)
    model = b.model({"y": y, "loss": (y * dy).sum()})
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0)) as session:
        assert_close(stock_onnxruntime(model, {})["y"], run_forward(model))
        session.set_weights({name: normal(*w.shape, seed=len(name)) / 2 for name, w in session.weights().items()})
        weights = torch_weights(session)
        expected = theirs(weights["x"], {name.partition("/")[2]: w for name, w in weights.items()})
        expected.backward(torch.tensor(dy))
        assert_close(session.run({})["y"], expected)
        assert_all_close(session.weights(), {name: w - w.grad for name, w in weights.items()})


def run_forward(model):
    with sl.Session(model) as session:
        return session.run({})["y"]


def test_a_scope_opened_again_shares_its_weights():
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", 4])
    for scope in ("tower", "tower", "other"):
        with b.scope(scope):
            x = L.dense(L.dense(x, 3, bias=False), 4, bias=False)
    x = L.dense(L.dense(x, 4, bias=False, name="twice"), 4, bias=False, name="twice")
    names = [f"{scope}/{layer}/kernel" for scope in ("tower", "other") for layer in ("dense", "dense_1")]
    assert [tensor.name for tensor in b.model(x).graph.initializer] == [*names, "twice/kernel"]


def drawn(init, seed=0, name="w", **options):
    b = sl.Builder(seed=seed, **options)
    return stock_onnxruntime(b.model({"y": b.parameter(name, [300, 100], init)}), {})["y"]


@pytest.mark.parametrize(
    ("init", "mean", "std", "reach"),
    [
        (sl.init.constant(3), 3, 0, 0),
        (sl.init.uniform(1, 3), 2, 3**-0.5, 1),
        (sl.init.normal(2, mean=1), 1, 2, np.inf),
        (sl.init.truncated_normal(2), 0, 2 * 0.87963, 4),
        (sl.init.glorot(), 0, (2 / 400) ** 0.5, (6 / 400) ** 0.5),
    ],
)
def test_initialisers(init, mean, std, reach):
    w = drawn(init)
    assert abs(w.mean() - mean) <= 0.02 * std and abs(w.std() - std) <= 0.02 * std and abs(w - mean).max() <= reach
    assert np.array_equal(w, drawn(init))
    assert not std or not (np.array_equal(w, drawn(init, seed=1)) or np.array_equal(w, drawn(init, name="v")))
    assert (drawn(init, weights={"w": np.full((300, 100), 7.0)}) == 7).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: L.dense(x, 3, "rleu"), "Did you mean 'relu'"),
        (lambda x: L.dense(L.dense(x, 3, name="a"), 3, name="a"), r"a/kernel: f32\[5,3\] is wanted here"),
        (lambda x: L.dense(x.T, 3), "must have a fixed size"),
        (lambda x: L.dense(np.ones(3), 3), "a tensor of a builder"),
        (lambda x: L.dense(x, 3, init="glorot"), "one of sl.init"),
        (lambda x: L.conv2d(x[0], 3, 3), "4 axes"),
        (lambda x: L.conv2d(x, 3, 7), "does not fit"),
        (lambda x: L.conv2d(x, 3, 3, groups=2), "cannot share out"),
        (lambda x: L.attention(x[0], 2), "Give head_size"),
        (lambda x: L.dropout(x, 1), "below 1"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(sl.Error, match=message):
        attempt(sl.Builder().input("x", "float32", ["batch", 4, 6, 5]))
