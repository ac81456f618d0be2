"""How an update's micro-batches combine."""

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, mlp, mlp_feeds, normal, torch_mlp, torch_weights

import stageline as sl

MASKS = np.array([[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], np.float32)

LOSSES = {
    "plain count": lambda op, e, mask, w: (e * mask).sum() / mask.sum(),
    "floored count": lambda op, e, mask, w: (e * mask).sum() / op.Max(mask.sum(), 1),
    "clipped count": lambda op, e, mask, w: (e * mask).sum() / op.Clip(mask.sum(), 9.0),
    "offset count": lambda op, e, mask, w: (e * mask).sum() / (mask.sum() + 0.5),
    "integer count": lambda op, e, mask, w: (e * mask).sum() / mask.astype("int64").sum().astype("float32"),
    "reciprocal": lambda op, e, mask, w: (e * mask).sum() * (1 / mask.sum()),
    "ratio of means": lambda op, e, mask, w: (e * mask).mean() / mask.mean(),
    "learnt factor on a fixed mean": lambda op, e, mask, w: op.Exp(w[0]) * e.mean(),
    "learnt factor on a counted mean": lambda op, e, mask, w: op.Exp(w[0]) * ((e * mask).sum() / mask.sum()),
    "weights in the numerator": lambda op, e, mask, w: ((e * mask).sum() + (w * w).sum()) / mask.sum(),
    "several terms": lambda op, e, mask, w: 2 * ((e * mask).sum() / mask.sum()) - e.mean() / 3 + (w * w).sum(),
}


def regression(loss):
    b = sl.Builder()
    w, mask = b.weight("w", normal(8)), b.input("mask", "float32", ["n"])
    return b.model({"loss": loss(b.op, (b.input("x", "float32", ["n", 8]) @ w) ** 2, mask, w)})


@pytest.mark.parametrize("batch", [4, 1])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.sampled
def test_weighted_is_one_big_batch(loss, batch):
    results = []
    for size in (batch, 12):
        options = {"accumulation": 12 // size, "optimizer": sl.optim.SGD(0.1)}
        with sl.Session(regression(LOSSES[loss]), loss="loss", **options) as session:
            session.run({"x": normal(12, 8).reshape(-1, size, 8), "mask": MASKS.reshape(-1, size)})
            assert session.report().reduction == "weighted"
            results.append(session.weights())
    assert_all_close(*results)


@pytest.mark.parametrize("reduction", ["weighted", "mean", "sum"])
def test_each_reduction_against_pytorch(reduction):
    feeds = mlp_feeds(3)
    feeds["y"][MASKS == 0] = -100
    options = {"accumulation": 3, "reduction": reduction, "outputs": {"loss": "all", sl.grad("tied"): "sum"}}
    with sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(1, loss_scale=1024), **options) as session:
        weights = torch_weights(session)
        out = session.run(feeds)
    first, last = (torch_mlp(weights, feeds["x"][i], feeds["y"][i])["loss"] for i in (0, 2))
    {"weighted": (4 * first + last) / 5, "mean": (first + last) / 3, "sum": first + last}[reduction].backward()
    assert_close(out["loss"], torch.stack([first, 0 * first, last]))
    assert_close(out[sl.grad("tied")], weights["tied"].grad)
    assert_all_close(session.weights(), {name: w - w.grad for name, w in weights.items()})


def test_an_update_with_no_labels_at_all_changes_nothing():
    with sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(1), accumulation=2) as session:
        before = session.weights()
        session.run({**mlp_feeds(2), "y": np.full((2, 4), -100)})
        assert session.skipped == 0
        assert_all_close(session.weights(), before, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(
    "loss",
    [
        lambda op, e, mask, w: (e * mask / mask.mean()).mean(),
        lambda op, e, mask, w: e.sum() / op.Dropout(mask, 1e-7, True).sum(),
        lambda op, e, mask, w: op.Sqrt(e.mean()),
        lambda op, e, mask, w: mask.sum() / e.sum(),
        lambda op, e, mask, w: e.sum() / mask.max(),
        lambda op, e, mask, w: (e[:, None] * e).mean(),
        lambda op, e, mask, w: (op.Softmax(e) * mask).sum(),
        lambda op, e, mask, w: (op.CumSum(e, 0) * mask).mean(),
        lambda op, e, mask, w: ((e - e[::-1]) ** 2).mean(),
        lambda op, e, mask, w: (e * e[0]).mean(),
        lambda op, e, mask, w: op.Einsum(e, e, equation="i,j->ij").mean(),
    ],
)
@pytest.mark.sampled
def test_a_loss_that_mixes_examples_is_that_of_the_whole_batch(loss, batch):
    feeds = {"x": normal(2, batch, 8), "mask": 1 + normal(2, batch) ** 2}
    options = {"loss": "loss", "optimizer": sl.optim.SGD(), "backend": "onnxruntime"}
    with sl.Session(regression(loss), **options) as session:  # one micro-batch is the big batch
        whole = session.run({name: np.concatenate(x) for name, x in feeds.items()})["loss"]
        assert session.report().reduction == "mean"
        expected = session.weights()
    with sl.Session(regression(loss), accumulation=2, **options) as session:
        assert_close(session.run(feeds)["loss"], np.stack([whole, whole]))
        assert_all_close(session.weights(), expected)
    with pytest.raises(sl.Error, match="mixes the examples"):
        sl.Session(regression(loss), accumulation=2, reduction="weighted", **options).run(feeds)


def test_a_sum_is_averaged_over_micro_batches_unless_asked():
    x, w = normal(2, 4, 8), torch.tensor(normal(8), requires_grad=True)
    ((torch.tensor(x) @ w) ** 2).sum(1).mean().backward()
    model = regression(lambda op, e, mask, w: e.sum())
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), accumulation=2) as session:
        session.run({"x": x})
        assert session.report().reduction == "mean"
        assert_close(session.weights()["w"], w - w.grad)
