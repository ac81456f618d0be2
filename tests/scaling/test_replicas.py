"""Replicas in one process: R of them with accumulation A are one device with accumulation A x R."""

import numpy as np
import pytest
from oracles import assert_all_close, chain, mlp, mlp_feeds, normal

import stageline as sl
from stageline.runtime.distributed import collectives

pytestmark = pytest.mark.timeout(120)

OUTPUTS = {"loss": "all", "logits": 5, "first": "sum", "second": "final"}


def opened(batches=6, replicas=1, **options):
    optimizer, counts = sl.optim.Lamb(0.05, max_grad_norm=0.5), {"accumulation": batches // replicas}
    return sl.Session(mlp(dropout=0.3), loss="loss", optimizer=optimizer, replicas=replicas, **counts, **options)


def trained(**options):
    feeds = mlp_feeds(30)
    feeds["y"][::4, 1:] = -100  # so that replicas count unequal numbers of labels
    with opened(batches_per_step=5, outputs=OUTPUTS, **options) as session:
        return session.run(feeds) | session.weights() | {"norm": session.gradient_norm}


@pytest.mark.parametrize("shard_optimizer", [False, True])
@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"devices": 2},
        {"devices": 3, "schedule": "zero-bubble", "offload": "optimizer"},
        {"backend": "onnxruntime"},
        {"devices": 2, "backend": "torch"},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_five_lamb_steps_with_clipping_give_the_one_device_weights(layout, replicas, shard_optimizer):
    assert_all_close(trained(replicas=replicas, shard_optimizer=shard_optimizer, **layout), trained())


def test_buckets_of_any_size_give_the_same_bits(monkeypatch):
    expected = trained(replicas=3)
    monkeypatch.setattr(collectives, "BUCKET", 100)
    assert_all_close(trained(replicas=3), expected, 0)


def test_a_sharded_optimizer_holds_its_share_of_the_state():
    options = {"loss": "loss", "replicas": 4}
    whole, shared = (sl.plan(chain([64] * 9), shard_optimizer=x, **options).devices[0].memory for x in (False, True))
    assert (shared.optimizer, shared.weights) == (whole.optimizer // 4, whole.weights)
    tight = {"memory": shared.total, "shard_optimizer": True, "recompute": False, **options}
    with sl.Session(chain([64] * 9), optimizer=sl.optim.AdamW(), **tight) as session:
        session.run({"x": normal(4, 16, 64)})
        assert sum(len(copies) for name, copies in session._variables._copies.items() if "w3" in name) == 4 + 4 + 2


def test_inference_deals_out_its_batches():
    feeds = mlp_feeds(6)
    expected = sl.Session(mlp(), batches_per_step=6).run(feeds)
    assert_all_close(sl.Session(mlp(), devices=2, replicas=3, batches_per_step=2).run(feeds), expected)


@pytest.mark.parametrize("later", [{}, {"devices": 2, "replicas": 2, "shard_optimizer": True}], ids=str)
@pytest.mark.sampled
def test_a_checkpoint_does_not_depend_on_the_layout(later, tmp_path):
    with opened() as steady, opened(devices=4) as first, opened(**later) as second, opened(replicas=3) as third:
        for step, (session, successor) in enumerate([(first, second), (second, third), (third, None)]):
            assert_all_close(session.run(mlp_feeds(6, seed=step)), steady.run(mlp_feeds(6, seed=step)))
            session.save(tmp_path / "saved")
            if successor:
                successor.restore(tmp_path / "saved")
        assert_all_close(third.weights(), steady.weights())


def test_fit_takes_a_last_batch_that_the_replicas_cannot_share_evenly():
    data, results = {name: array[0] for name, array in mlp_feeds(1, batch=29).items()}, []
    for options in ({"accumulation": 4}, {"accumulation": 2, "replicas": 2}):
        with sl.Session(mlp(batch="n"), loss="loss", optimizer=sl.optim.Adam(0.1), **options) as session:
            session.fit(data, epochs=2, batch_size=8, progress=False)
            results.append(session.weights() | session.evaluate(data, batch_size=4) | session.predict(data))
    assert_all_close(*results)


def test_sparse_tables_and_running_statistics():
    b = sl.Builder()
    rows = sl.layers.embedding(b.input("ids", "int64", [8]), 50, 4)
    model = b.model({"loss": (sl.layers.batch_norm(rows + 3.0) * normal(8, 4)).mean()})
    ids = np.random.default_rng(0).integers(50, size=(2, 8))

    def weights(feeds, **options):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1, sparse="*/table"), **options) as session:
            session.run({"ids": feeds})
            return session.weights()

    expected, halves = weights(ids, accumulation=2), [weights(each) for each in ids]
    expected |= {name: (halves[0][name] + halves[1][name]) / 2 for name in ("batch_norm/mean", "batch_norm/variance")}
    assert_all_close(weights(ids, replicas=2, shard_optimizer=True), expected)
