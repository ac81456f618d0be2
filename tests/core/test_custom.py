"""Operators and gradients that users register."""

import numpy as np
import pytest
from oracles import BACKENDS, assert_close, normal, parsed, stock_onnxruntime, training

import stageline as sl
from stageline.builder import custom


@pytest.fixture(autouse=True)
def forgotten():
    yield
    for name in list(custom.CUSTOM_OPERATORS):
        del custom.CUSTOM_OPERATORS[name], custom.SIGNATURES[name], custom.DEFINITIONS[name]
    custom.CUSTOM_GRADIENTS.clear()


def gradient_of(model, **options):
    with training(model, outputs=sl.grad("w"), **options) as session:
        return session.run({})[sl.grad("w")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_registered_gradient_replaces_the_definitions_and_the_file_runs_anywhere(backend):
    snap = sl.register_operator(
        "mine.Snap", lambda x, step: x.op.Round(x / step) * step + x, lambda dy, y, x, step: dy * step
    )
    b = sl.Builder()
    model = b.model({"loss": (snap(b.weight("w", normal(5)), step=0.25) * np.arange(5)).sum()})
    assert_close(stock_onnxruntime(model, {})["loss"], (np.round(normal(5) * 4) / 4 + normal(5)) @ np.arange(5))
    assert_close(gradient_of(model, backend=backend), np.arange(5) / 4)


def test_a_foreign_operator_with_two_outputs():
    text = """g () => (float loss) <float[2] w = {1, 2}> {
        a, b = theirs.ops.Powers(w) y = Add(a, b) loss = ReduceSum<keepdims = 0>(y) }"""
    model = parsed(13, text)
    model.opset_import.add(domain="theirs.ops", version=1)
    with pytest.raises(sl.Error, match=r"'theirs.ops.Powers'. To define your own, call sl.register_operator"):
        training(model)
    sl.register_operator("theirs.ops.Powers", lambda x: (x * x, x * x * x))
    assert_close(gradient_of(model), [5, 16])
    sl.register_operator("theirs.ops.Powers", gradient=lambda dy, y, x: dy[0] * y[0] - dy[1] * y[1])
    assert_close(gradient_of(model), [0, -4])


def test_a_standard_operator_is_given_a_gradient():
    b = sl.Builder()
    model = b.model({"loss": (b.op.Hardmax(b.weight("w", normal(3))) * [1, 2, 3]).sum()})
    sl.register_operator("Hardmax", gradient=lambda dy, y, x, axis=-1: dy)
    assert_close(gradient_of(model), [1, 2, 3])
    sl.register_operator("Hardmax", gradient=lambda dy, y, x: dy[:2])
    with pytest.raises(sl.Error, match="must have that type and shape"):
        gradient_of(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["Nameless", abs], "domain.Name"), (["Relu", abs], "already defined"), (["a.B"], "give a function")],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(sl.Error, match=message):
        sl.register_operator(*arguments)
