"""Losses on models that end in probabilities, against the probabilities that ONNX Runtime gives."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from oracles import assert_close, normal, parsed, stock_onnxruntime, training
from torch.nn import functional

import stageline as sl
from stageline.cli import main

X, W, CLASSES = normal(6, 4), normal(4, 3), np.array([0, 2, 1, 1, 0, 2])
CONSTANTS = """int64[1] last = {1}, int64[2] column = {-1, 1}, int64[2] wide = {1, 3}, int64[1] start = {0},
    float one = {1}, float two = {2}, float tiny = {1e-9}, float nought = {0}, float minus = {-1}"""


def head(body, opset=17, shape="N, 3"):
    """`body` makes the output p from the logits z."""
    model = parsed(opset, f"g (float[N, 4] x) => (float[{shape}] p) <{CONSTANTS}> {{ z = MatMul(x, w) {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return model


def shares(positive):
    return positive / positive.sum(1, keepdim=True)


def softmax(z):
    return z.softmax(1)


def pair(z):
    return torch.cat([1 - z[:, :1].sigmoid(), z[:, :1].sigmoid()], 1)


def branching(first, second):
    then, otherwise = (f"g() => (float[N, 3] r) {{ r = {result} }}" for result in (first, second))
    return f"c = Less(one, two) p = If(c) <then_branch = {then}, else_branch = {otherwise}>"


FIRST = "s = Slice(z, start, last, last)"
HEADS = {
    "spelt out": ("e = Exp(z) t = ReduceSum(e, last) p = Div(e, t)", softmax),
    "computed twice": ("e = Exp(z) f = Exp(z) t = ReduceSum(f, last) p = Div(e, t)", softmax),
    "shifted and broadcast": (
        """m = ReduceMax<axes = [1]>(z) d = Sub(z, m) e = Exp(d) t = ReduceSum<keepdims = 0>(e, last)
        c = Reshape(t, column) b = Expand(c, wide) p = Div(e, b)""",
        softmax,
    ),
    "reciprocal": ("e = Exp(z) t = ReduceSum(e, last) g = Add(tiny, t) r = Reciprocal(g) p = Mul(r, e)", softmax),
    "log-softmax": ("l = LogSoftmax(z) p = Exp(l)", softmax),
    "log-sum-exp": ("t = ReduceLogSumExp<axes = [1]>(z) l = Sub(z, t) p = Exp(l)", softmax),
    "shifted log-sum-exp": (
        """m = ReduceMax<axes = [1]>(z) d = Sub(z, m) e = Exp(d) t = ReduceLogSum<axes = [1]>(e) k = Add(m, t)
        l = Sub(z, k) p = Exp(l)""",
        softmax,
    ),
    "power of -1": ("e = Exp(z) t = ReduceSum(e, last) r = Pow(t, minus) p = Mul(e, r)", softmax),
    "kept from zero": ("s = Softmax(z) d = Dropout(s) p = Add(tiny, d)", softmax),
    "in both branches": (f"n = Neg(z) {branching('Softmax(z)', 'Softmax(n)')}", softmax),
    "clipped": ("s = Softmax(z) p = Clip(s, tiny, one)", softmax),
    "normalised again": ("s = Softmax(z) p = LpNormalization<p = 1>(s)", softmax),
    "one against the rest": ("s = Sigmoid(z) t = ReduceSum(s, last) p = Div(s, t)", lambda z: shares(z.sigmoid())),
    "squares": ("s = Mul(z, z) t = ReduceSum(s, last) p = Div(s, t)", lambda z: shares(z * z)),
    "ensemble": (
        "a = Softmax(z) n = Neg(z) b = Softmax(n) s = Add(a, b) p = Div(s, two)",
        lambda z: (softmax(z) + softmax(-z)) / 2,
    ),
    "stacked ensemble": (
        """a = Softmax(z) n = Neg(z) b = Softmax(n) c = Unsqueeze(a, start) d = Unsqueeze(b, start)
        s = Concat<axis = 0>(c, d) p = ReduceMean<axes = [0], keepdims = 0>(s)""",
        lambda z: (softmax(z) + softmax(-z)) / 2,
    ),
    "complement of a column": (
        "s = Sigmoid(z) c = Slice(s, start, last, last) q = Concat<axis = 1>(c) r = Sub(one, q) "
        "p = Concat<axis = 1>(r, q)",
        pair,
    ),
    "complement": (f"{FIRST} q = Sigmoid(s) r = Sub(one, q) p = Concat<axis = 1>(r, q)", pair),
    "both signs": (f"{FIRST} n = Neg(s) c = Concat<axis = 1>(n, s) p = Sigmoid(c)", pair),
}


def step(model, x, labels):
    """The loss and the gradient, which must come with no warning."""
    with warnings.catch_warnings(action="error"), training(model, backend="onnxruntime") as session:
        return session.run({"x": x, "labels": labels})["loss"], W - session.weights()["w"]


@pytest.mark.parametrize("name", HEADS)
def test_cross_entropy_is_of_the_probabilities_that_the_file_gives(name):
    body, oracle = HEADS[name]
    w = torch.tensor(W, requires_grad=True)
    chances = oracle(torch.tensor(X) @ w)
    model, labels = head(body, shape=f"N, {chances.shape[1]}"), CLASSES % chances.shape[1]
    assert_close(stock_onnxruntime(model, {"x": X})["p"], chances)
    labels[0] = -100
    expected = functional.nll_loss(chances.log(), torch.tensor(labels))
    expected.backward()
    loss, gradient = step(sl.with_loss(model, "cross_entropy"), X, labels)
    assert_close(loss, expected)
    assert_close(gradient, w.grad, 1e-4)


@pytest.mark.parametrize("name", ["shifted and broadcast", "log-sum-exp", "complement"])
def test_a_probability_that_rounds_to_zero_still_has_a_gradient(name):
    body, oracle = HEADS[name]
    x, w = X * 40, torch.tensor(W, dtype=torch.float64, requires_grad=True)
    z = torch.tensor(x).double() @ w
    z = z if oracle is softmax else torch.cat([0 * z[:, :1], z[:, :1]], 1)
    expected = functional.cross_entropy(z, labels := z.argmin(1))
    expected.backward()
    loss, gradient = step(sl.with_loss(head(body, shape=f"N, {z.shape[1]}"), "cross_entropy"), x, labels.numpy())
    assert_close(loss, expected)
    assert_close(gradient, w.grad, 1e-4)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("beside", ["", "u = Upsample(x, scales)"], ids=["converted", "read as an old form"])
def test_an_old_softmax_normalises_all_later_axes_together(op, beside):
    stored = "float[2] w = {1, 2}, float[3] scales = {1, 1, 1}"
    model = parsed(9, f"g (float[N, 3, 2] x) => (float[N, 3, 2] p) <{stored}> {{ {beside} z = Mul(x, w) p = {op}(z) }}")
    x, labels = normal(4, 3, 2), normal(4, 3, 2, seed=1).argmax(1)
    given = stock_onnxruntime(model, {"x": x})["p"]
    expected = -np.take_along_axis(np.log(given) if op == "Softmax" else given, labels[:, None], 1).mean()
    with sl.Session(sl.with_loss(model, "cross_entropy", axis=1), backend="onnxruntime") as session:
        assert_close(session.run({"x": x, "labels": labels})["loss"], expected)


def test_soft_labels_and_metrics_read_the_same_probabilities():
    model, targets = head(HEADS["ensemble"][0]), softmax(torch.tensor(normal(6, 3))).numpy()
    chances = stock_onnxruntime(model, {"x": X})["p"]
    attached = sl.with_loss(model, "mse", metrics=["dense_cross_entropy", "accuracy"])
    found = stock_onnxruntime(attached, {"x": X, "labels": targets})
    assert_close(found["loss"], ((chances - targets) ** 2).mean())
    assert_close(found["dense_cross_entropy"], -(targets * np.log(chances)).sum(1).mean())
    assert_close(found["accuracy"], (chances.argmax(1) == targets.argmax(1)).mean())


@pytest.mark.parametrize(
    "body",
    [
        "n = Neg(z) e = Exp(n) t = Add(one, e) p = Reciprocal(t)",
        "e = Exp(z) t = Add(e, one) p = Div(e, t)",
        "s = Sigmoid(z) p = Sub(one, s)",
        "p = Softmax(z)",
        "s = Sigmoid(z) u = Unsqueeze(s, last) p = ReduceMean<axes = [1], keepdims = 0>(u)",
        "s = Sigmoid(z) d = Mul(z, two) t = Sigmoid(d) p = Mul(s, t)",
        f"s = Sigmoid(z) {branching('Identity(s)', 'Softmax(z)')}",
    ],
)
def test_binary_cross_entropy_is_of_the_probabilities_too(body):
    model, labels = head(body), (normal(6, 3) > 0).astype("float32")
    chances = torch.tensor(stock_onnxruntime(model, {"x": X})["p"])
    loss, _ = step(sl.with_loss(model, "binary_cross_entropy"), X, labels)
    assert_close(loss, functional.binary_cross_entropy(chances, torch.tensor(labels)))


def test_the_wrong_axis_is_refused_and_sigmoids_are_named():
    with pytest.raises(sl.Error, match="softmax over axis 0"):
        sl.with_loss(head("e = Exp(z) t = ReduceSum(e, start) p = Div(e, t)"), "cross_entropy")
    with pytest.warns(UserWarning, match="'p' holds sigmoids"):
        sl.with_loss(head("p = Sigmoid(z)"), "cross_entropy")


@pytest.mark.parametrize(
    "body", ["p = Tanh(z)", "e = Exp(z) t = ReduceSum(e, last) p = Div(z, t)", branching("Tanh(z)", "Softmax(z)")]
)
def test_logits_stay_logits_and_raise_no_alarm(body):
    logits = torch.tensor(stock_onnxruntime(head(body), {"x": X})["p"])
    loss, _ = step(sl.with_loss(head(body), "cross_entropy"), X, CLASSES)
    assert_close(loss, functional.cross_entropy(logits, torch.tensor(CLASSES)))


UNSEEN = 'e = Exp(z) t = Einsum<equation = "nc->n">(e) c = Reshape(t, column) p = Div(e, c)'


def by_hand(b, tensors):
    return sl.losses.cross_entropy(tensors["p"], b.input("labels", "int64", ["N"]))


@pytest.mark.parametrize(
    ("body", "loss", "labels", "message"),
    [
        (UNSEEN, "cross_entropy", CLASSES, "'p' sum to 1.*second softmax"),
        (UNSEEN, "dense_cross_entropy", np.eye(3, dtype="f")[CLASSES], "'p' sum to 1"),
        ("p = Softmax(z)", by_hand, CLASSES, "'p' sum to 1"),
        ("p = HardSigmoid(z)", "binary_cross_entropy", np.eye(3, dtype="f")[CLASSES], "second sigmoid"),
    ],
)
@pytest.mark.parametrize("call", ["run", "fit", "evaluate"])
def test_data_shows_what_the_structure_does_not_and_it_is_said_once(body, loss, labels, message, call):
    data = {"x": X, "labels": labels}
    with training(sl.with_loss(head(body), loss), backend="onnxruntime", devices=2) as session:
        with pytest.warns(UserWarning, match=message):
            getattr(session, call)(data)
        with warnings.catch_warnings(action="error"):
            session.run(data)


def test_probabilities_can_be_declared(tmp_path, capsys):
    model = head(UNSEEN)
    expected = -np.log(stock_onnxruntime(model, {"x": X})["p"][range(6), CLASSES]).mean()
    assert_close(step(sl.with_loss(model, "cross_entropy", probabilities=True), X, CLASSES)[0], expected)
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=X, labels=CLASSES)
    files = [str(tmp_path / "m.onnx"), str(tmp_path / "d.npz"), "-o", str(tmp_path / "t.onnx")]
    main(["train", *files, "--steps", "1", "--probabilities", "--backend", "onnxruntime"])
    assert f"went from {expected:.4g}" in capsys.readouterr().out
