"""fit, evaluate and predict, against PyTorch and against one example at a time."""

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, exported_mlp, normal, stock_onnxruntime, torch_weights
from torch.nn import functional as F

import stageline as sl
from stageline import layers as L

pytestmark = pytest.mark.timeout(120)

X = normal(1003, 4)
Y = np.where(np.arange(1003) % 7 == 3, -100, X[:, :3].argmax(1))
DATA = {"x": X, "y": Y}


def network(batch="batch", dropout=0.0, rigid=False):
    b = sl.Builder()
    x, y = b.input("x", "float32", [batch, 4]), b.input("y", "int64", [batch])
    logits = L.dense(L.dropout(L.dense(x.reshape(batch, 4) if rigid else x, 8, "tanh"), dropout), 3)
    scores = {name: getattr(sl.losses, name)(logits, x[:, 1:]) for name in ("mse", "rmse", "mae")}
    scores["dense"] = sl.losses.cross_entropy(logits, b.op.Softmax(x[:, 1:]))
    loss, accuracy = sl.losses.cross_entropy(logits, y), sl.losses.accuracy(logits, y)
    return b.model({"loss": loss, "accuracy": accuracy, "logits": logits, "sum": x.sum(), **scores})


def logits_of(w, x):
    return (
        torch.tanh(torch.as_tensor(x) @ w["dense/kernel"] + w["dense/bias"]) @ w["dense_1/kernel"] + w["dense_1/bias"]
    )


def trainer(model, **options):
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.5, momentum=0.5), **options)


@pytest.mark.parametrize(
    ("batch", "size", "devices"),
    [
        ("batch", 1, 1),
        ("batch", 3, 1),
        ("batch", 64, 2),
        ("batch", 1002, 1),
        ("batch", 5000, 1),
        (32, None, 2),
        (32, 7, 1),
    ],
)
@pytest.mark.sampled
def test_evaluate_and_predict_do_not_depend_on_the_batch_size(batch, size, devices):
    with trainer(network(batch, dropout=0.5, rigid=batch == 32), devices=devices) as session:
        logits, x, y = logits_of(torch_weights(session), X).detach(), torch.tensor(X), torch.tensor(Y)
        expected = {
            "loss": F.cross_entropy(logits, y),
            "accuracy": (logits.argmax(1) == y)[y >= 0].double().mean(),
            "sum": x.double().sum(),
            "mse": F.mse_loss(logits, x[:, 1:]),
            "rmse": F.mse_loss(logits, x[:, 1:]).sqrt(),
            "mae": F.l1_loss(logits, x[:, 1:]),
            "dense": F.cross_entropy(logits, x[:, 1:].softmax(1)),
        }
        assert_all_close(session.evaluate(DATA, batch_size=size), expected)
        assert_all_close(session.predict(X, batch_size=size), {"logits": logits})
        assert session.step == 0


@pytest.mark.parametrize(
    ("batch", "options"),
    [("batch", {}), ("batch", {"accumulation": 4, "devices": 2}), (6, {"accumulation": 4})],
    ids=str,
)
@pytest.mark.parametrize("form", ["arrays", "loader", "memory map"])
@pytest.mark.sampled
def test_fit_is_pytorchs_loop_with_a_short_last_batch(form, batch, options, tmp_path):
    x, y = torch.tensor(X[:61]), torch.tensor(Y[:61])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 24)
    np.save(tmp_path / "x.npy", X[:61].astype(float))
    data = {"arrays": (x, y.tolist()), "loader": loader, "memory map": (np.load(tmp_path / "x.npy", "r"), Y[:61])}[form]
    with trainer(network(batch), **options) as session:
        weights = torch_weights(session)
        history = session.fit(data, epochs=2, batch_size=24, shuffle=False, validation=DATA, progress=False)
        optimizer = torch.optim.SGD(weights.values(), 0.5, momentum=0.5)
        for epoch, logs in enumerate(history, 1):
            total = 0
            for inputs, labels in loader:
                optimizer.zero_grad()
                (loss := F.cross_entropy(logits_of(weights, inputs), labels)).backward()
                optimizer.step()
                total += loss * (labels >= 0).sum() / (y >= 0).sum()
            assert (logs["epoch"], logs["step"]) == (epoch, 3 * epoch) and logs["samples_per_second"] > 0
            assert_close(logs["loss"], total)
            assert_close(logs["validation_loss"], F.cross_entropy(logits_of(weights, X), torch.tensor(Y)))
        assert_all_close(session.weights(), weights)


def test_each_epoch_sees_each_example_once_in_a_new_order():
    class Sums(sl.Callback):
        def on_update(self, session, logs):
            seen.append(logs["sum"])

    seen, data = [], {"x": np.arange(10.0)[:, None] * [1, 0, 0, 0], "y": Y[:10]}
    with trainer(network()) as session:
        for _ in range(2):
            session.fit(data, batch_size=1, callbacks=[Sums()], progress=False)
        assert session.fit(data, batch_size=4, drop_last=True, progress=False)[0]["step"] == 22
        assert [logs["step"] for logs in session.fit(data, steps=4, batch_size=4, progress=False)] == [25, 26]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, capsys):
    options = {"epochs": 3, "batch_size": 256, "checkpoints": tmp_path}
    with trainer(network(dropout=0.2)) as whole, trainer(network(dropout=0.2)) as first:
        whole.fit(DATA, epochs=3, batch_size=256)
        assert "epoch 3/3  loss" in capsys.readouterr().out
        assert len(first.fit(DATA, callbacks=[lambda session, logs: logs["epoch"] == 2], **options)) == 2
    with trainer(network(dropout=0.2)) as second:
        with pytest.raises(sl.Error, match="already holds a run"):
            second.fit(DATA, **options)
        assert [logs["epoch"] for logs in second.fit(DATA, resume=True, **options)] == [1, 2, 3]
    assert_all_close(second.weights(), whole.weights(), 0)


def test_a_model_built_for_one_size_says_that_its_last_batch_is_filled():
    with trainer(network(8, rigid=True)) as session, pytest.warns(UserWarning, match="filled up"):
        assert session.fit({"x": X[:11], "y": Y[:11]}, progress=False)[0]["step"] == 2


def test_a_foreign_file_with_metrics():
    model = sl.with_loss(exported_mlp(11, last="Softmax"), "dense_cross_entropy", metrics=["accuracy", "mae"])
    chances, labels = stock_onnxruntime(exported_mlp(11, last="Softmax"), {"x": X})["y"], np.eye(3)[Y % 3]
    expected = {
        "loss": -np.log(chances[labels == 1]).mean(),
        "accuracy": (chances.argmax(1) == Y % 3).mean(),
        "mae": abs(chances - labels).mean(),
    }
    assert_all_close(sl.Session(model).evaluate((X, labels)), expected)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda s: s.fit({"x": X, "y": Y[:-1]}), "same number of examples.*1003.*1002"),
        (lambda s: s.fit({"x": X, "y": np.full(1003, 3)}), "The index 3 from 'y'.*out of range"),
        (lambda s: s.evaluate({"x": X, "y": np.full(1003, -1)}), "The index -1 from 'y'.*out of range"),
        (lambda s: s.fit({"x": X, "y": Y / 2}), "must be int64"),
        (lambda s: s.fit(X), "lacks y"),
        (lambda s: s.fit(DATA, validation={"x": X}), "lacks y"),
        (lambda s: s.fit((X.T, Y)), "Only its first axis may differ"),
        (lambda s: s.fit((X[:0], Y[:0])), "at least one"),
        (lambda s: s.fit("data.npz"), "must be a dict or tuple"),
        (lambda s: s.fit(iter([DATA]), epochs=2), "read only once"),
        (lambda s: s.evaluate([]), "no batches"),
        (lambda s: s.fit(DATA, batch_size=0), "batch_size must be"),
        (lambda s: s.predict(DATA, outputs="loss"), "no row for each example"),
    ],
)
def test_mistakes_are_named_before_any_weight_changes(attempt, message):
    with trainer(network()) as session:
        with pytest.raises(sl.Error, match=message):
            attempt(session)
        assert session.step == 0


def test_labels_may_be_a_column():
    with trainer(network()) as session:
        expected = F.cross_entropy(logits_of(torch_weights(session), X), torch.tensor(Y))
        assert_close(session.evaluate((X, Y[:, None]))["loss"], expected)
