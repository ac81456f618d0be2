"""`shards=` on whole transformers, and the planner's choice between replicas, shards and stages."""

import functools
import itertools

import pytest
from oracles import assert_all_close, chain, normal
from transformers_in_small import FAMILIES, small, trained

import stageline as sl
from stageline.models.catalogue import built_in

pytestmark = pytest.mark.timeout(200)

on_one_device = functools.cache(trained)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "replicas", "shards"), list(itertools.product([1, 2], repeat=3))[1:])
def test_stages_replicas_and_shards_give_the_one_device_weights(devices, replicas, shards):
    assert_all_close(trained("bert", devices=devices, replicas=replicas, shards=shards), on_one_device("bert"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "layout",
    [
        {"shards": 3, "recompute": True},
        {"mesh": {"data": 2, "model": 2}, "devices": 2, "schedule": "zero-bubble"},
        {"mesh": [{"model": 2}, {"model": 4}], "replicas": 2, "shard_optimizer": True},
    ],
    ids=str,
)
def test_each_family_on_uneven_and_unequal_meshes(family, layout):
    assert_all_close(trained(family, **layout), on_one_device(family), 1e-4)


@pytest.mark.parametrize(("family", "blocks"), [("bert", 2), ("gpt", 2), ("t5", 5)])
@pytest.mark.sampled
def test_a_block_takes_one_all_reduce_each_way_and_no_gather(family, blocks):
    reports = []
    for layers in (1, 2):
        model, shapes = small(family, layers=layers)
        reports.append(sl.plan(model, shapes=shapes, loss="loss", outputs=["loss"], shards=2))
    more = {kind: count - reports[0].exchanges.get(kind, 0) for kind, count in reports[1].exchanges.items()}
    assert more.pop("all-reduce") == 2 * blocks and not any(more.values())


@pytest.mark.slow
def test_a_shard_of_bert_base_holds_little_over_its_share():
    model, shapes = built_in("bert-base", {}, 2, 128, hollow=True)
    whole, quarter = (sl.plan(model, shapes=shapes, loss="loss", shards=n).devices[0].memory for n in (1, 4))
    assert 0.25 < quarter.weights / whole.weights < 0.27 and 0.25 < quarter.optimizer / whole.optimizer < 0.27


AUTO = {"devices": "auto", "replicas": "auto", "shards": "auto", "target": "h100", "loss": "loss", "max_devices": 8}


def shape_of(report):
    return report.replicas, report.devices[0].mesh.get("model", 1), len(report.devices)


@pytest.mark.slow
def test_the_planner_takes_replicas_where_they_fit_and_else_shards_or_stages():
    model, shapes = built_in("gpt-small", {"layers": "4"}, 8, 1024, hollow=True)
    roomy = sl.plan(model, shapes=shapes, accumulation=8, **AUTO)
    assert shape_of(roomy) == (8, 1, 1) and roomy.micro_batches == 1
    assert shape_of(sl.plan(model, shapes=shapes, accumulation=1, **AUTO)) in [(1, 4, 1), (1, 8, 1)]
    tight = sl.plan(model, shapes=shapes, accumulation=8, memory="1GB", offload=(), **AUTO)
    assert tight.replicas < 8 and max(device.peak_bytes for device in tight.devices) <= 1e9


@pytest.mark.slow
def test_no_fixed_arrangement_is_clearly_faster_than_the_chosen_one():
    model, options = chain([2048] * 9, batch=512), {"target": "h100", "loss": "loss", "schedule": "auto"}
    chosen = sl.plan(model, accumulation=4, **AUTO)
    for replicas, shards, devices in itertools.product([1, 2, 4], repeat=3):
        if replicas * shards * devices <= 8:
            fixed = sl.plan(
                model, replicas=replicas, shards=shards, devices=devices, accumulation=4 // replicas, **options
            )
            assert chosen.step_seconds <= 1.1 * fixed.step_seconds


@pytest.mark.slow
def test_a_session_keeps_the_arrangement_that_was_chosen():
    def results(**layout):
        with sl.Session(
            chain([512] * 5, "n"), loss="loss", optimizer=sl.optim.SGD(), accumulation=2, **layout
        ) as session:
            losses = {str(rows): session.run({"x": normal(2, rows, 512)})["loss"] for rows in (4096, 3)}
            return losses | session.weights(), shape_of(session.report())

    found, shape = results(replicas="auto", shards="auto", max_devices=4, target="h100")
    assert shape == (2, 2, 1)
    assert_all_close(found, results()[0])
