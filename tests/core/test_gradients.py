"""Values and gradients of each operator against PyTorch or finite differences, on both backends."""

import math

import numpy as np
import pytest
import torch
from gradient_cases import CASES
from gradient_cases.case import builder
from oracles import BACKENDS, assert_close, normal

import stageline as sl
from stageline.compiler.graph import recognition
from stageline.compiler.training import autodiff
from stageline.ir.operators import (
    CONVOLVE,
    DROP,
    MAX_POOL,
    QUANTISED_PRODUCT,
    RECUR,
    ROUND_THROUGH,
    SUM_POOL,
    TAP,
    WITH_GRADIENT,
)
from stageline.ops.tables import DECOMPOSITIONS, GRADIENTS


def arrays_for(case):
    arrays = [normal(*shape, seed=number) for number, shape in enumerate(case.shapes)]
    return [np.abs(array) + np.float32(0.5) for array in arrays] if case.positive else arrays


def session_for(case, backend):
    """The inputs are weights, so the gradients are checked both as they are fetched and as they are applied."""
    b = builder(case.opset)
    inputs = [b.weight(f"x{number}", array) for number, array in enumerate(arrays_for(case))]
    y = case.apply(*inputs)
    # A plain sum would hide a wrong rule: that of a softmax is constant.
    model = b.model({"y": y, "loss": (y * b.input("dy", "float32", y.shape)).sum()})
    outputs = ["y", *(sl.grad(x.name) for x in inputs)]
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), outputs=outputs, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients(case, backend):
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays_for(case)]
    expected = case.expected(*inputs)
    dy = normal(*expected.shape, seed=9)
    expected.backward(torch.tensor(dy).double())
    with session_for(case, backend) as session:
        out, after = session.run({"dy": dy}), session.weights()
    assert_close(out["y"], expected)
    for number, x in enumerate(inputs):
        assert_close(out[sl.grad(f"x{number}")], x.grad, name=f"x{number}")
        assert_close(after[f"x{number}"], x - x.grad, name=f"x{number}")


def test_every_rule_has_a_case(monkeypatch):
    seen, apply_rule = set(), autodiff._Walk.apply_rule
    monkeypatch.setattr(autodiff._Walk, "apply_rule", lambda walk, node: seen.add(node.op) or apply_rule(walk, node))
    for op in ("Attention", "RotaryEmbedding"):  # whose usual forms are otherwise rewritten before they have a gradient
        monkeypatch.delitem(recognition._PATTERNS, op)
    for case in CASES:
        session_for(case, "onnxruntime").close()
    # PyTorch cannot replay our masks, and only the compiler's own nodes reach the other rules. Each has its own test.
    own = {TAP, WITH_GRADIENT, "Split", CONVOLVE, SUM_POOL, MAX_POOL, QUANTISED_PRODUCT, ROUND_THROUGH}
    assert {*GRADIENTS, *DECOMPOSITIONS} - seen == {DROP, RECUR, *own}


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_gradient_uses_the_forward_mask(backend):
    b = sl.Builder()
    y, mask = b.op.Dropout(b.input("x", "float32", [200, 500]), 0.3, True, outputs=2)
    model = b.model({"y": y, "mask": mask, "loss": y.sum()})
    options = {"loss": "loss", "outputs": ["y", "mask", sl.grad("x")], "backend": backend}
    with sl.Session(model, optimizer=sl.optim.SGD(), **options) as session:
        first, second = (session.run({"x": np.ones((200, 500))}) for _ in range(2))
    assert_close(first["y"], first["mask"] / 0.7)
    assert_close(first[sl.grad("x")], first["mask"] / 0.7)
    sigma = math.sqrt(0.25 / first["mask"].size)
    assert abs(first["mask"].mean() - 0.7) < 4 * sigma
    for other in (second["mask"], np.roll(first["mask"], 1, 0), np.roll(first["mask"], 1, 1)):
        assert abs((first["mask"] & other).mean() - 0.49) < 5 * sigma


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_dropout_matches_pytorch_given_the_mask(backend):
    """With the identity for values, the output shows which weights were dropped."""
    b, arrays = (
        sl.Builder(),
        {"q": normal(2, 80, 6), "k": normal(2, 80, 6, seed=1), "v": np.tile(np.eye(80), (2, 1, 1))},
    )
    y = b.attention(*(b.input(name, "float32", x.shape) for name, x in arrays.items()), heads=1, dropout=0.25)
    dy = normal(2, 80, 80)
    options = {"loss": "loss", "outputs": ["y", *map(sl.grad, arrays)], "backend": backend}
    with sl.Session(b.model({"y": y, "loss": (y * dy).sum()}), optimizer=sl.optim.SGD(), **options) as session:
        out = session.run(arrays)
    q, k, v = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values())
    expected = ((q @ k.mT / 6**0.5).softmax(-1) * torch.tensor(out["y"] != 0) / 0.75) @ v
    expected.backward(torch.tensor(dy).double())
    assert 0.73 < (out["y"] != 0).mean() < 0.77
    for name, tensor in {"y": expected, sl.grad("q"): q.grad, sl.grad("k"): k.grad, sl.grad("v"): v.grad}.items():
        assert_close(out[name], tensor, name=name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_query_that_sees_nothing_gives_zeros(backend):
    b = sl.Builder()
    x = b.weight("x", normal(2, 3, 4))
    y = b.attention(x, x, x, heads=2, bias=b.constant([0, -np.inf]).reshape(2, 1, 1, 1))
    options = {"loss": "loss", "outputs": ["y", sl.grad("x")], "backend": backend}
    with sl.Session(b.model({"y": y, "loss": y.sum()}), optimizer=sl.optim.SGD(), **options) as session:
        for array in session.run({}).values():
            assert array[0].all() and np.isfinite(array).all() and not array[1].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_repeated_indices_lose_no_update(backend):
    b = sl.Builder()
    rows = b.weight("table", np.zeros((3, 64), np.float32))[b.input("ids", "int32", [8192])]
    with sl.Session(b.model({"loss": rows.sum()}), loss="loss", optimizer=sl.optim.SGD(1), backend=backend) as session:
        session.run({"ids": np.ones(8192, np.int32)})
        assert session.weights()["table"].tolist() == [[0] * 64, [-8192] * 64, [0] * 64]
