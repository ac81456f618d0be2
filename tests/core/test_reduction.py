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
    "several terms": lambda op, e, mask, w: 2 * ((e * mask).sum() / mask.sum()) - e.mean() / 3 + (w * w).sum(),
}


def regression(loss):
    b = sl.Builder()
    w, mask = b.weight("w", normal(8)), b.input("mask", "float32", ["n"])
    return b.model({"loss": loss(b.op, (b.input("x", "float32", ["n", 8]) @ w) ** 2, mask, w)})


@pytest.mark.parametrize("batch", [4, 1])
@pytest.mark.parametrize("loss", LOSSES)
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


@pytest.mark.parametrize(
    "loss",
    [
        lambda op, e, mask, w: e.sum(),
        lambda op, e, mask, w: e.mean() + 0.1 * e.sum(),
        lambda op, e, mask, w: op.Exp(w[0]) * ((e * mask).sum() / mask.sum()),
        lambda op, e, mask, w: (e * mask / mask.mean()).mean(),
        lambda op, e, mask, w: ((e * mask).sum() + (w * w).sum()) / mask.sum(),
        lambda op, e, mask, w: e.sum() / op.Dropout(mask, 0.01, True).sum(),
        lambda op, e, mask, w: op.Sqrt(e.mean()),
        lambda op, e, mask, w: mask.sum() / e.sum(),
        lambda op, e, mask, w: e.sum() / mask.max(),
    ],
)
def test_other_losses_fall_back_to_the_mean(loss):
    feeds = {"x": normal(4, 8), "mask": MASKS[0]}
    with sl.Session(regression(loss), loss="loss", optimizer=sl.optim.SGD()) as session:
        session.run(feeds)
        assert session.report().reduction == "mean"
    with pytest.raises(sl.Error, match="sum of means"):
        sl.Session(regression(loss), loss="loss", optimizer=sl.optim.SGD(), reduction="weighted").run(feeds)
