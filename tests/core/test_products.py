"""The register tiles, at every vector width, on sizes that leave every kind of edge."""

import itertools
import os

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, normal

import stageline as sl
from stageline.backends.native import templates
from stageline.backends.native.calls import Call
from stageline.ir.graph import Phase
from stageline.ir.operators import ACCUMULATE, ASSIGN

# The compiler splits vectors that this processor lacks, so the layouts of AVX-512 and NEON run anywhere.
CC = os.environ.get("CC", "cc")
WIDTHS = {"own": CC, "AVX-512": f"{CC} -DLANES=16 -DVECTORS=4", "NEON": f"{CC} -DLANES=4 -DVECTORS=4"}
SIZES = [
    (1, 1, 1),
    (5, 17, 3),
    (6, 64, 256),
    (11, 197, 257),
    (1031, 33, 7),
    (40, 400, 512),
    (263, 259, 300),
    (7, 96, 9),
    (7, 24, 9),
]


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


@pytest.mark.sampled
def test_products(width):
    check_products()


@pytest.mark.parametrize("compiler", [CC, *(f"{each} -DPLAIN_PAIRS" for each in WIDTHS.values())])
@pytest.mark.sampled
def test_products_of_bfloat16s(compiler, monkeypatch):
    """With the processor's own instructions if it has any, and with a stand-in for them."""
    monkeypatch.setenv("CC", compiler)
    sources, b, outputs, expected, random = [], sl.Builder(), {}, {}, np.random.default_rng(0)
    monkeypatch.setattr(templates, "Call", lambda source, *rest: sources.append(source) or Call(source, *rest))

    def stored(name, array, flipped):
        return b.weight(name, array.T.copy()).T if flipped else b.weight(name, array)

    for (m, n, k), left, right in itertools.product(SIZES, [False, True], [False, True]):
        x, y = (random.integers(-180, 180, shape).astype(np.float32) for shape in ((m, k), (k, n)))  # sums are exact
        name = f"{m, n, k, left, right}"
        outputs[name] = stored(f"x{name}", x, left) @ stored(f"y{name}", y, right)
        expected[name] = torch.tensor(x @ y).bfloat16().float()
    assert_all_close(sl.Session(b.model(outputs), precision="bfloat16").run({}), expected, 0)
    assert compiler == CC or sum("paired_product(i64" in source for source in sources) == len(outputs)


@pytest.mark.parametrize("depth", [1, 300])
def test_few_rows_against_a_packed_weight(width, depth):
    b, w, bias = sl.Builder(), normal(depth, 704), normal(704, seed=1)
    with sl.Session(b.model({"y": b.input("x", "float32", ["rows", depth]) @ b.weight("w", w) + bias})) as session:
        many = normal(70, depth, seed=2)
        whole = session.run({"x": many})["y"]
        assert_close(whole, many.astype(float) @ w + bias)
        for rows in (*range(1, 15), 64, 65):
            assert_close(session.run({"x": many[:rows]})["y"], whole[:rows], name=str(rows))


def test_large_products_where_blas_is_faster(monkeypatch):
    monkeypatch.setattr(templates, "is_faster", lambda source: True)
    check_products()


@pytest.mark.parametrize(
    ("length", "size", "causal"), [(7, 5, False), (150, 70, True), (300, 32, False), (21, 8, True)]
)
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


def test_an_images_colours_are_moved_last():
    b, x = sl.Builder(), normal(2, 3, 67, 101)
    model = b.model({"y": b.input("x", "float32", x.shape).transpose(0, 2, 3, 1)})
    assert_close(sl.Session(model).run({"x": x})["y"], x.transpose(0, 2, 3, 1), 0)


def is_clearing(node):
    return node.op == ASSIGN and node.place.phase is Phase.BEGIN


def test_the_only_gradient_of_an_update_overwrites_the_last():
    """Products, transposing copies and loops do. A weight that is used twice, and a table, must still be cleared."""
    arrays = {"plain": normal(70, 70), "turned": normal(70, 70, seed=1), "bias": normal(70)}
    arrays |= {"twice": normal(70, 70, seed=2), "table": normal(9, 70)}

    def loss(w, ids):
        return ((w["table"][ids] @ w["plain"] + w["bias"]) @ w["twice"] @ w["twice"] @ (w["turned"].T * 2)).mean()

    b = sl.Builder()
    model = b.model({"loss": loss({x: b.weight(x, arrays[x]) for x in arrays}, b.input("ids", "int64", [3]))})
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in arrays.items()}
    optimizer = torch.optim.SGD(leaves.values(), 1e-4)
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1e-4), backend="native") as session:
        for ids in ([0, 1, 2], [3, 3, 4], [8, 0, 5]):
            session.run({"ids": ids})
            optimizer.zero_grad()
            loss(leaves, torch.tensor(ids)).backward()
            optimizer.step()
        for name, x in session.weights().items():
            assert_close(x, leaves[name], name=name)
        cleared = {node.name for node in session.report()._plan.graph.nodes if is_clearing(node)}
    assert cleared == {"twice", "table"}


def test_a_rounded_gradient_of_a_transposed_weight_is_added_in_its_own_order():
    b, (x, dy) = sl.Builder(), np.random.default_rng(0).integers(-99, 99, (2, 7, 5)).astype(np.float32)
    y = b.input("x", "float32", [7, 5]) @ b.weight("w", np.zeros((3, 5), np.float32)).T
    options = {"loss": "loss", "optimizer": sl.optim.SGD(1), "precision": "bfloat16", "accumulation": 2}
    with sl.Session(b.model({"loss": (y * dy[:, :3]).sum()}), reduction="sum", **options) as session:
        session.run({"x": [x, x]})
        assert_close(session.weights()["w"], -2 * torch.tensor(dy[:, :3].T @ x).bfloat16().float(), 0)
        (backward,) = (each for each in session._shared.latest.programs if each.phase.name == "BACKWARD")
    assert all(backward.view(node.operands[0]).is_dense for node in backward.nodes if node.op == ACCUMULATE)
