"""Spelt-out attention gives the same results whether or not it is recognised."""

import numpy as np
import pytest
from oracles import assert_all_close, normal

import stageline as sl
from stageline.compiler import recognition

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
