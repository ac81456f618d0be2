"""The order of transfers between ranks, held against the messages that real workers send."""

from collections import Counter, defaultdict, deque
from dataclasses import replace

import pytest
from oracles import chain, mlp, mlp_feeds, normal, training

import stageline as sl
from stageline.runtime.distributed import collectives
from stageline.runtime.distributed.transport import Routes, Transport
from stageline.runtime.distributed.world import World
from stageline.runtime.nccl.ordering import order_transfers
from stageline.runtime.pipeline import Pipeline

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def replays(monkeypatch):
    """Each replay's plan, workers, lists and micro-batches, and what each worker really sent and received in it."""
    found, together, send, receive = [], Pipeline._together, Transport.send, Transport.receive

    def noting_replay(pipeline, plan, lists, streams, transport):
        by_device = list({address.device: x for address, x in sorted(lists.items())}.values())
        found.append((plan, pipeline.ranks, by_device, len(streams.batches), defaultdict(list)))
        together(pipeline, plan, lists, streams, transport)

    def noting(method, end):
        def noted(transport, link, number, array):
            found[-1][-1][getattr(link, end)].append((end, link, number))
            return method(transport, link, number, array)

        return noted

    monkeypatch.setattr(Pipeline, "_together", noting_replay)
    monkeypatch.setattr(Transport, "send", noting(send, "source"))
    monkeypatch.setattr(Transport, "receive", noting(receive, "target"))
    return found


def routes_over(size, plan, ranks):
    world = World()
    world.size = size
    return Routes.of(plan, replace(ranks, world=world))


def finishes(routes, order, messages):
    """Whether all workers get through, when a message between ranks must be the next transfer of both."""
    of, tag = routes.ranks.of, Transport(routes)._tag
    turns, left = defaultdict(deque), [deque(own) for own in messages.values()]
    for link, number in order:
        for rank in (of(link.source), of(link.target)):
            turns[rank].append((link, number))
    sent, held = Counter(), Counter()

    def step(end, link, number):
        lines = [turns[of(link.source)], turns[of(link.target)]] if of(link.source) != of(link.target) else []
        if end == "source" and held[link] == routes.mailboxes.get(link.channel):
            return False
        if end == "target":
            if not sent[link, number] or any(not line or line[0] != (link, tag(link, number)) for line in lines):
                return False
            for line in lines:
                line.popleft()
        sent[link, number] += 1 if end == "source" else -1
        held[link] += 1 if end == "source" else -1
        return True

    while ready := [own for own in left if own and step(*own[0])]:
        for own in ready:
            own.popleft()
    return not any(left) and not any(turns.values())


@pytest.mark.parametrize(
    "layout",
    [
        *({"devices": 3, "schedule": name} for name in ("gpipe", "1f1b", "zero-bubble")),
        {"devices": 2, "schedule": "interleaved", "offload": "optimizer"},
        {"replicas": 4},
        {"devices": 2, "replicas": 3, "shard_optimizer": True},
        {"devices": 2, "replicas": 2, "shards": 2},
        {"mesh": [{"model": 3}, {"data": 2}]},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_ranks_that_keep_to_the_order_never_wait_in_a_circle(layout, replays, monkeypatch):
    """One weight is tied, gradients take several buckets, and the last update is short of micro-batches."""
    monkeypatch.setattr(collectives, "BUCKET", 160)
    rows = 12 * layout.get("replicas", 1)
    data = {name: array[0] for name, array in mlp_feeds(1, batch=rows + 5).items()}
    options = {"loss": "loss", "optimizer": sl.optim.Lamb(0.05, max_grad_norm=0.5), "accumulation": 3}
    with sl.Session(mlp(batch="n"), backend="torch", **options, **layout) as session:
        session.fit(data, batch_size=rows)
        session.evaluate(data)
    assert len(replays) >= 5
    for plan, ranks, lists, batches, messages in replays:
        for size in range(2, ranks.workers + 1):
            routes = routes_over(size, plan, ranks)
            order = order_transfers(plan, routes, lists, batches)
            assert finishes(routes, order, messages)


def test_the_order_keeps_a_pipeline_full(replays):
    """A rank in the middle passes each micro-batch on before it takes the next, though its mailbox has room for two."""
    with training(chain([64] * 4, stages=[0, 1, 2]), accumulation=4, schedule="gpipe", backend="torch") as session:
        session.run({"x": normal(4, 16, 64)})
    plan, ranks, lists, batches, messages = replays[0]
    routes = routes_over(3, plan, ranks)
    order = order_transfers(plan, routes, lists, batches)
    assert finishes(routes, order, messages) and not finishes(routes, order[1:] + order[:1], messages)
    hops = [(x.link.source.device, x.link.target.device) for x in order]
    assert hops == [(0, 1), (1, 2)] * 4 + [(2, 1), (1, 0)] * 4
