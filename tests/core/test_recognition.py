"""Spelt-out attention, norms and GELU give the same results whether or not they are recognised."""

import numpy as np
import pytest
from oracles import assert_all_close, assert_close, normal

import stageline as sl
from stageline.compiler.graph import recognition

SEEN = np.tril(np.ones((5, 7), bool))

FORMS = {
    "plain": (True, lambda op, q, k, bias: op.Softmax(q @ k)),
    "scaled after": (True, lambda op, q, k, bias: op.Softmax(q @ k / 2 + bias)),
    "scaled before": (True, lambda op, q, k, bias: op.Softmax(bias + (q * 0.7) @ (0.7 * k) + bias * bias)),
    "masked": (True, lambda op, q, k, bias: op.Softmax(op.Where(SEEN, q @ k, -3e38) + bias)),
    "filled": (True, lambda op, q, k, bias: op.Softmax(op.Where(~SEEN, -np.inf, q @ k))),
    "guarded": (True, lambda op, q, k, bias: op.Where(op.IsNaN(p := op.Softmax(q @ k)), 0, p)),
    "dropped": (True, lambda op, q, k, bias: op.Dropout(op.Softmax(q @ k + bias), 0.3, True)),
    "another axis": (False, lambda op, q, k, bias: op.Softmax(q @ k, axis=2)),
    "bias scaled too": (False, lambda op, q, k, bias: op.Softmax((q @ k + bias) * 2)),
    "mild fill": (False, lambda op, q, k, bias: op.Softmax(op.Where(SEEN, q @ k, -1))),
    "shared keys": (False, lambda op, q, k, bias: op.Softmax(q @ k[:, :1])),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_recognised_or_not(form, monkeypatch):
    (expected, weigh), b = FORMS[form], sl.Builder()
    shapes = {"q": (2, 3, 5, 4), "k": (2, 3, 4, 7), "v": (2, 3, 7, 6), "bias": (3, 1, 7)}
    q, k, v, bias = (b.weight(name, normal(*shape)) for name, shape in shapes.items())
    y = weigh(b.op, q, k, bias) @ v
    model = b.model({"y": y, "loss": (y * normal(*y.shape)).sum()})
    options = {"loss": "loss", "outputs": ["y", *map(sl.grad, shapes)]}
    with sl.Session(model, optimizer=sl.optim.SGD(), **options) as session:
        assert ("Attention" in session.passes()["recognise"]) == expected
        found = session.run({})
    monkeypatch.delitem(recognition._PATTERNS, "MatMul")
    assert_all_close(found, sl.Session(model, optimizer=sl.optim.SGD(), backend="onnxruntime", **options).run({}))


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def deviation(x, axis=-1):
    return x.op.Sqrt((x**2.0).mean(axis, keepdims=True) + 1e-3)


def cubic(x, factor=0.044715):
    return x.op.Tanh(0.7978845608 * (x + factor * x**3.0))


SPELLINGS = {
    "layer norm": ("LayerNormalization", lambda x, g: g + (c := centred(x)) / deviation(c) * g),
    "no shift": ("LayerNormalization", lambda x, g: g * (centred(x) * x.op.Reciprocal(deviation(centred(x))))),
    "rms": ("RMSNormalization", lambda x, g: g * (x * (1 / deviation(x)))),
    "centred otherwise": ("RMSNormalization", lambda x, g: (c := centred(x, 0)) / deviation(c) * g),
    "another axis": (None, lambda x, g: x / deviation(x, 0) * g),
    "another's deviation": (None, lambda x, g: x / deviation(x + 1) * g),
    "half last": ("Gelu", lambda x, g: x * (x.op.Erf(x / 1.4142135) + 1) * 0.5 + g),
    "half first": ("Gelu", lambda x, g: (0.5 * x) * (1 + x.op.Erf(x * 0.70710678)) + g),
    "half inside": ("Gelu", lambda x, g: x * (0.5 * (1 + cubic(x))) + g),
    "factored": ("Gelu", lambda x, g: 0.5 * x * (1 + x.op.Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))) + g),
    "another cubic": (None, lambda x, g: 0.5 * x * (1 + cubic(x, 0.05)) + g),
    "not halved": (None, lambda x, g: x * (1 + cubic(x)) + g),
    "gated": (None, lambda x, g: 0.5 * x * (1 + cubic(x + g))),
}


@pytest.mark.parametrize("form", SPELLINGS)
@pytest.mark.sampled
def test_norms_and_gelu(form, monkeypatch):
    (expected, spell), b = SPELLINGS[form], sl.Builder()
    y = spell(b.weight("x", normal(5, 5)), b.weight("g", normal(5)))
    model = b.model({"y": y, "loss": (y * normal(5, 5, seed=1)).sum()})
    options = {"loss": "loss", "outputs": ["y", sl.grad("x"), sl.grad("g")]}
    with sl.Session(model, optimizer=sl.optim.SGD(), **options) as session:
        text, found = session.passes()["recognise"], session.run({})
    assert [op for op in ("LayerNormalization", "RMSNormalization", "Gelu") if f"= {op}(" in text] == [expected] * bool(
        expected
    )
    monkeypatch.delitem(recognition._PATTERNS, "Mul")
    assert_all_close(found, sl.Session(model, optimizer=sl.optim.SGD(), backend="onnxruntime", **options).run({}))


def test_an_exporters_detour_around_a_transpose_leaves_nothing_behind():
    b = sl.Builder()
    x = b.input("x", "float32", [2, 3, 4, 5])
    y = x.reshape(6, 4, 5).transpose(0, 2, 1).reshape(2, 3, 5, 4).swapaxes(2, 3)
    with sl.Session(
        b.model({"y": y + 1, "other": x.reshape(6, 4, 5).transpose(0, 2, 1).reshape(2, 3, 4, 5)})
    ) as session:
        found, given = session.run({"x": normal(2, 3, 4, 5)}), normal(2, 3, 4, 5)
        assert "Add(x, " in session.passes()["simplify"]
    assert_close(found["y"], given + 1)
    assert_close(found["other"], given.swapaxes(2, 3).reshape(2, 3, 4, 5))
