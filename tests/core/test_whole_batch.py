"""A loss that mixes examples is that of the update's whole batch, however the batch is cut."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import assert_all_close, assert_close, normal, torch_weights

import stageline as sl

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error::UserWarning")]

FEEDS = {"a": normal(24, 6), "p": normal(24, 6, seed=1)}


def contrastive(batch="n", dropout=0.0, summed=False):
    b = sl.Builder()
    w, v, scale = (
        b.weight("w", normal(6, 8)),
        b.weight("v", normal(8, 4, scale=0.3)),
        b.weight("scale", np.float32(0.5)),
    )
    a, p = (sl.layers.dropout(b.op.Tanh(b.input(x, "float32", [batch, 6]) @ w), dropout) @ v for x in "ap")
    scores, own = a @ p.T * b.op.Exp(scale), b.op.Range(0, b.op.Shape(a)[0], 1)
    loss = b.op.SoftmaxCrossEntropyLoss(scores, own, reduction="sum" if summed else "mean")
    return b.model({"loss": loss, "accuracy": sl.losses.accuracy(scores, own), "anchors": a, "positives": p})


def update_in_pytorch(weights, rows, summed=False):
    a, p = (torch.tanh(torch.tensor(FEEDS[x][rows]) @ weights["w"]) @ weights["v"] for x in "ap")
    loss = F.cross_entropy(
        a @ p.T * weights["scale"].exp(), torch.arange(len(a)), reduction="sum" if summed else "mean"
    )
    loss.backward()
    for weight in weights.values():
        weight.data, weight.grad = weight.data - 0.1 * weight.grad, None
    return loss.item(), a


@pytest.mark.parametrize(
    "layout",
    [
        {"accumulation": 3},
        {"accumulation": 12},
        {"accumulation": 4, "devices": 2},
        {"accumulation": 2, "replicas": 2},
        {"accumulation": 2, "shards": 2},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_two_updates_in_a_run(layout):
    count, outputs = (
        layout["accumulation"] * layout.get("replicas", 1),
        {"loss": "all", "anchors": "all", "accuracy": "final"},
    )
    options = {"optimizer": sl.optim.SGD(0.1), "batches_per_step": 2, "outputs": outputs}
    with sl.Session(contrastive(), loss="loss", **options, **layout) as session:
        weights = torch_weights(session)
        results = session.run({name: x.reshape(2 * count, -1, 6) for name, x in FEEDS.items()})
        losses, anchors = zip(*(update_in_pytorch(weights, rows) for rows in (slice(12), slice(12, 24))), strict=True)
        assert_close(results["loss"], np.repeat(np.float32(losses), count))
        assert_close(results["anchors"].reshape(24, 4), torch.cat(anchors))
        assert_all_close(session.weights(), weights)
        assert session.step == 2 and results["accuracy"].shape == ()


@pytest.mark.parametrize("summed", [False, True])
def test_fit_with_uneven_parts_and_validation(summed):
    logs, held_out = [], {name: x[:15] for name, x in FEEDS.items()}
    for accumulation in (1, 5):
        with sl.Session(
            contrastive(summed=summed), loss="loss", optimizer=sl.optim.SGD(0.1), accumulation=accumulation
        ) as session:
            weights = torch_weights(session)
            (epoch,) = session.fit(FEEDS, batch_size=15, shuffle=False, validation=held_out, progress=False)
            logs.append({name: x for name, x in epoch.items() if "second" not in name})
            for rows in (slice(15), slice(15, 24)):
                update_in_pytorch(weights, rows, summed)
            assert_all_close(session.weights(), weights)
    assert logs[1] == pytest.approx(logs[0], rel=1e-4)


def test_both_passes_drop_the_same_elements():
    with sl.Session(contrastive(dropout=0.5), loss="loss", optimizer=sl.optim.SGD(0.1), accumulation=4) as session:
        results = session.run({name: x.reshape(4, 6, 6) for name, x in FEEDS.items()})
    a, p = (torch.tensor(results[name].reshape(24, 4)) for name in ("anchors", "positives"))
    assert_close(results["loss"], F.cross_entropy(a @ p.T * np.exp(0.5), torch.arange(24)).repeat(4))


def test_a_model_that_fixes_its_batch_warns_and_a_chosen_reduction_is_kept():
    feeds, losses = {name: x.reshape(4, 6, 6) for name, x in FEEDS.items()}, []
    options = {"loss": "loss", "optimizer": sl.optim.SGD(0.1), "accumulation": 4}
    with (
        sl.Session(contrastive(6), **options) as session,
        pytest.warns(UserWarning, match="depends on the micro-batch"),
    ):
        losses.append(session.run(feeds)["loss"])
    with sl.Session(contrastive(), reduction="mean", **options) as session:
        weights = torch_weights(session)
        losses.append(session.run(feeds)["loss"])
    assert_close(*losses)
    assert losses[0][0] == pytest.approx(update_in_pytorch(weights, slice(6))[0], rel=1e-5)
