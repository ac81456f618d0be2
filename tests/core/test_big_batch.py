"""Training and evaluating in parts, against PyTorch on the whole batch."""

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, normal, torch_weights
from torch import nn
from torch.nn import functional as F

import stageline as sl

pytestmark = pytest.mark.filterwarnings("error:.*micro-batch")

X = normal(12, 4)
MASK = np.float32([[0, 0]] * 4 + [[1, 0]] * 3 + [[1, 1]] * 5)  # the first micro-batches select nothing

# Each takes the errors and the mask, both [examples, 2], and the number of examples.
LOSSES = {
    "a mean for each column": lambda e, m, n: ((e * m).sum(0) / m.sum(0)).mean(),
    "columns one by one": lambda e, m, n: (e * m).sum(0)[0] / m.sum(0)[0] + 3 * e.mean(0)[1],
    "a sum over the columns' number": lambda e, m, n: e.sum() / 2 + e.mean(),
    "a sum over a batch's size": lambda e, m, n: (e * m).sum() / 4,
    "a counted mean and a sum": lambda e, m, n: (e * m).sum() / m.sum() + 0.1 * e.sum(),
    "a size from the shape": lambda e, m, n: e.sum() / (2 * n) + e.sum() * (1 / n) + (e * m).sum() / m.sum(),
    "a product": lambda e, m, n: e[:, 0] @ m[:, 0] / m[:, 0].sum(),
}


def columns(loss, batch="n"):
    b = sl.Builder()
    x, mask = b.input("x", "float32", [batch, 4]), b.input("mask", "float32", [batch, 2])
    errors = (x @ b.weight("w", normal(4, 2))) ** 2
    return b.model({"loss": loss(errors, mask, b.op.Shape(x)[0].astype("float32"))})


def expected(loss, count=12):
    """The big batch's loss, and the weights after a step."""
    w = torch.tensor(normal(4, 2), requires_grad=True)
    (value := loss((torch.tensor(X[:count]) @ w) ** 2, torch.tensor(MASK[:count]), count)).backward()
    return value, {"w": w - w.grad}


def trainer(model, **options):
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), **options)


@pytest.mark.parametrize("sizes", [[1] * 12, [4] * 3, [1, 3, 2, 6]], ids=["ones", "equal", "ragged"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sampled
def test_weighted_and_evaluate_are_the_big_batch(name, sizes):
    loss, weights = expected(LOSSES[name])
    feeds = {"x": np.split(X, np.cumsum(sizes)[:-1]), "mask": np.split(MASK, np.cumsum(sizes)[:-1])}
    with trainer(columns(LOSSES[name]), accumulation=len(sizes), reduction="weighted") as session:
        assert_close(session.evaluate(list(zip(*feeds.values(), strict=True)))["loss"], loss)
        session.run(feeds)
        assert_all_close(session.weights(), weights)


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_a_batch_that_the_file_fixes(batch):
    def loss(e, m, n):
        return ((e * m).sum(0) / m.sum(0)).mean() + e.sum() / n + e.mean() + e.sum() / 5 + e.sum(0).mean()

    value, weights = expected(loss)
    model = columns(lambda e, m, n: loss(e, m, batch), batch)
    with trainer(model, accumulation=12 // batch, reduction="weighted") as session:
        assert_close(session.evaluate((X[:11], MASK[:11]))["loss"], expected(loss, 11)[0])
        assert_close(session.fit((X, MASK), shuffle=False, progress=False)[0]["loss"], value)
        assert_all_close(session.weights(), weights)


@pytest.mark.parametrize("options", [{}, {"devices": 2}, {"backend": "torch"}, {"backend": "onnxruntime"}], ids=str)
def test_a_short_batch_is_weighted_on_any_backend(options):
    loss = LOSSES["a mean for each column"]
    value, weights = expected(loss, 11)
    with trainer(columns(loss), accumulation=4, **options) as session:
        history = session.fit((X[:11], MASK[:11]), batch_size=16, shuffle=False, progress=False)
        assert_close(history[0]["loss"], value)
        assert_all_close(session.weights(), weights)


@pytest.mark.filterwarnings("error")
def test_a_short_batch_is_cut_evenly_as_batch_norm_shows():
    b = sl.Builder()
    y = sl.layers.batch_norm(b.input("x", "float32", ["n", 4]), momentum=0.9, name="bn")
    norm = nn.BatchNorm1d(4, momentum=0.1)
    for part in (X[:4], X[4:8], X[8:11]):
        norm(torch.tensor(part))
    with trainer(b.model({"loss": (y * y).mean()}), accumulation=4) as session:
        session.fit(X[:11], batch_size=16, shuffle=False, progress=False)
        assert_close(session.weights()["bn/mean"], norm.running_mean)
        assert session.report().reduction == "weighted"


def test_evaluate_warns_of_a_result_that_mixes_examples():
    def pairs(e, m, n):
        return (e @ e.T).mean()

    with sl.Session(columns(pairs)) as session:
        assert_close(session.evaluate((X, MASK), batch_size=12)["loss"], expected(pairs)[0])
        with pytest.warns(UserWarning, match="depends on the micro-batch"):
            session.evaluate((X, MASK), batch_size=4)


def test_a_loss_that_mixes_only_the_first_axis_is_not_taken_for_sequence_first():
    b = sl.Builder()
    h = b.input("x", "float32", ["n", 3, 4]) @ b.weight("w", normal(4, 2))
    x = normal(2, 5, 3, 4)
    with trainer(b.model({"loss": ((h - h.mean(0)) ** 2).mean()}), accumulation=2) as session:
        assert_close(session.run({"x": x})["loss"], [(x.reshape(10, 3, 4) @ normal(4, 2)).var(0).mean()] * 2)


class Tagger(nn.Module):
    """It takes tokens shaped [length, batch] or [batch, length], and labels each."""

    def __init__(self, sequence_first, contrastive=False):
        super().__init__()
        self.first, self.contrastive = sequence_first, contrastive
        self.table, self.convolution = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3, padding=1)
        self.lstm = nn.LSTM(4, 4, batch_first=not sequence_first)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=not sequence_first)

    def forward(self, tokens, labels):
        h = self.lstm(self.table(tokens))[0]
        h = self.attention(h, h, h)[0]
        h = self.convolution(h.permute(1, 2, 0) if self.first else h.transpose(1, 2))
        loss = F.cross_entropy(h, labels.T if self.first else labels)
        return loss + (h.mean(2) @ h.mean(2).T).logsumexp(1).mean() if self.contrastive else loss


@pytest.mark.parametrize(
    ("sequence_first", "batch", "dynamic", "contrastive"),
    [
        (False, 4, True, False),
        (True, 1, True, False),
        (True, 4, False, False),
        (False, 1, False, False),
        (True, 4, True, True),
        (False, 4, False, True),
    ],
)
@pytest.mark.sampled
def test_the_batch_is_followed_through_an_exported_model(sequence_first, batch, dynamic, contrastive, tmp_path):
    torch.manual_seed(0)
    module, path, axis = Tagger(sequence_first, contrastive), tmp_path / "model.onnx", int(sequence_first)
    whole = {"tokens": torch.randint(9, (8, 4)), "labels": torch.randint(4, (8, 4))}  # every size is 4
    whole["labels"][:3, 1:] = -100
    whole = {name: x.T if sequence_first else x for name, x in whole.items()}
    feeds = {name: torch.stack(x.split(batch, axis)) for name, x in whole.items()}
    names = {"input_names": list(feeds), "output_names": ["loss"]}
    axes = {name: {axis: "n"} for name in feeds} if dynamic else None
    torch.onnx.export(module, tuple(x[0] for x in feeds.values()), path, dynamo=False, dynamic_axes=axes, **names)
    module(**whole).backward()
    with trainer(path, accumulation=8 // batch, backend="onnxruntime") as session:
        if contrastive:
            with pytest.warns(UserWarning, match="at /MatMul. So it depends on the micro-batch"):
                session.run(feeds)
            assert session.report().reduction == "mean"
        else:
            session.run(feeds)
            assert session.report().reduction == "weighted"
            assert_close(torch_weights(session)["table.weight"], module.table.weight - module.table.weight.grad)
