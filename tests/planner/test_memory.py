"""`memory=` as a contract, and the ways to keep it."""

import re
import threading
import tracemalloc

import numpy as np
import pytest
from oracles import assert_all_close, chain, normal

import stageline as sl
from stageline.builder.builder import Hollow
from stageline.compiler.planning.shortfall import _rounded_up
from stageline.ir.printing import parse_bytes
from stageline.models import gpt
from stageline.runtime.distributed.transport import Address, Link, Routes, Transport

pytestmark = pytest.mark.timeout(120)

DEEP = [64] * 25


def peak(report):
    return max(device.peak_bytes for device in report.devices)


def language_model(hollow=True, tied=True):
    config = gpt.Config(vocab_size=4000, hidden_size=32, layers=2, heads=2, max_positions=256, tied=tied)
    return gpt.training_model(config, Hollow() if hollow else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recompute": True},
        {"devices": 3, "schedule": "gpipe"},
        {"devices": 2, "schedule": "zero-bubble"},
        {"devices": 2, "schedule": "interleaved", "offload": "optimizer"},
    ],
    ids=str,
)
def test_a_session_allocates_what_its_plan_says(options):
    """NumPy reports each allocation to tracemalloc, and the devices take all their memory from it."""
    model, feeds = chain([512] * 7, batch=1024), {"x": normal(6, 1024, 512)}
    settings = {"loss": "loss", "optimizer": sl.optim.Adam(), "accumulation": 6, **options}
    sl.Session(model, **settings).close()  # so that imports and caches are not counted
    tracemalloc.start()
    try:
        with sl.Session(model, **settings) as session:
            tracemalloc.reset_peak()
            session.run(feeds)
            held, report = tracemalloc.get_traced_memory()[1], session.report()
    finally:
        tracemalloc.stop()
    everyone = [*report.devices, *filter(None, [report.host])]
    planned, messages = sum(x.peak_bytes for x in everyone), sum(x.memory.messages for x in everyone)
    python_objects = 4e6
    assert planned - messages - 1e6 <= held <= planned + python_objects


def test_a_full_mailbox_holds_the_sender_back():
    channel, sent = (0, 1, "x"), []
    transport = Transport(Routes(mailboxes={channel: 2}))
    link = Link(Address(device=0), Address(device=1), channel)
    sender = threading.Thread(target=lambda: [sent.append(transport.send(link, i, np.array(i))) for i in range(4)])
    sender.start()
    for micro in range(4):
        sender.join(0.05)
        assert len(sent) <= micro + 2
        transport.receive(link, micro, into := np.array(-1))
        assert into == micro
    sender.join()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_each_budget_is_kept_down_to_the_smallest_that_the_refusal_names(devices):
    model = chain(DEEP, batch=512)
    options = {"loss": "loss", "devices": devices, "accumulation": 6}
    free = sl.plan(model, **options)
    with pytest.raises(sl.Error, match=r"(?s)it is short by \d.*largest tensors.*f32\[512,64\]") as refusal:
        sl.plan(model, memory="10KB", **options)
    smallest = parse_bytes("", re.search(r"smallest budget that would fit is ([\d.]+\w+)", str(refusal.value))[1])
    assert smallest < 0.7 * peak(free)
    for budget in np.linspace(smallest, peak(free), 4):
        assert peak(report := sl.plan(model, memory=budget, **options)) <= budget
    assert report.step_seconds <= free.step_seconds
    with pytest.raises(sl.Error, match="does not fit"):
        sl.plan(model, memory=0.9 * smallest, **options)


def test_the_smallest_budget_is_rounded_up_by_little():
    for size in (1, 999, 1001, 1_010_001, 9_999_999, 10_000_001, 123_456_789_012_345_678):
        assert size <= parse_bytes("", _rounded_up(size)) <= 1.01 * size


@pytest.mark.slow
def test_the_refusal_names_a_number_of_devices_that_is_enough():
    model, options = chain([512] * 9), {"loss": "loss", "memory": "11MB", "offload": ()}
    with pytest.raises(sl.Error, match=r"(?s)1\.0 MB  the gradient of w0.*or by estimate 4 devices"):
        sl.plan(model, **options)
    assert peak(sl.plan(model, devices=4, **options)) <= 11e6
    with pytest.raises(sl.Error, match="does not fit in the memory of 3 devices"):
        sl.plan(model, devices=3, **options)


@pytest.mark.slow
def test_only_the_stages_that_must_recompute_do():
    model = chain(DEEP, batch=512, stages=[layer // 6 for layer in range(24)])
    options = {"loss": "loss", "accumulation": 8, "schedule": "1f1b", "offload": ()}
    budget = sl.plan(model, **options).devices[1].peak_bytes
    assert [x.recomputes for x in sl.plan(model, memory=budget, **options).stages] == [True, False, False, False]
    with pytest.raises(sl.Error, match="does not fit"):
        sl.plan(model, memory=budget, recompute=False, **options)


def test_each_device_may_have_its_own_budget():
    report = sl.plan(chain([512] * 9), loss="loss", memory=["10MB", "40MB"], offload=(), accumulation=4)
    assert [device.budget_bytes for device in report.devices] == [10e6, 40e6]
    assert all(device.peak_bytes <= device.budget_bytes for device in report.devices)
    with pytest.raises(sl.Error, match="memory lists 2 sizes for 3 devices"):
        sl.plan(chain([8] * 4), devices=3, memory=[1e6, 1e6])


def test_marked_checkpoints_are_all_that_is_stashed():
    b = sl.Builder()
    x = b.input("x", "float32", [512, 64])
    for number in range(12):
        x = b.op.Tanh(x @ b.weight(f"w{number}", normal(64, 64, seed=number, scale=0.1)), name=f"h{number}")
        x = b.checkpoint(x) if number in (3, 7) else x
    marked, weights = b.model({"loss": x.mean()}), []
    for model, recompute in ((marked, True), (chain([64] * 13, 512), ["h3", "h7"]), (marked, False)):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), recompute=recompute) as session:
            session.run({"x": normal(512, 64)})
            assert session.report().devices[0].memory.stashes // (512 * 64 * 4) == (3 if recompute else 13)
            weights.append(session.weights())
    assert_all_close(weights[0], weights[2])
    assert_all_close(weights[1], weights[2])


@pytest.mark.slow
def test_a_wide_head_is_cut_into_pieces_before_anything_else_is_tried():
    options = {"loss": "loss", "shapes": {"input_ids": [4, 256]}}
    free = sl.plan(language_model(), **options)
    tight = sl.plan(language_model(), memory=peak(free) // 3, **options)
    assert (free.pieces, tight.pieces, tight.stages[0].recomputes, tight.host) == (False, True, False, None)


def test_the_host_keeps_the_optimizers_state_or_the_embeddings():
    def held(offload):
        report = sl.plan(language_model(tied=False), loss="loss", offload=offload)
        return report.devices[0].memory, report.host and report.host.memory

    (whole, _), (stateless, host) = held(()), held("optimizer")
    assert (stateless.optimizer, stateless.weights, host.optimizer) == (0, whole.weights, whole.optimizer)
    rest, host = held("embeddings")
    assert whole.weights - rest.weights == host.weights == (4000 + 256) * 32 * 4
    assert sl.plan(chain([512] * 9), loss="loss", memory="20MB", target="ipu-mk2").offloaded == ("optimizer",)
    with pytest.raises(sl.Error, match="does not fit"):  # a CPU has no other memory
        sl.plan(chain([512] * 9), loss="loss", memory="20MB")


def test_a_later_shape_recomputes_or_is_refused_and_the_session_goes_on():
    model, feeds = chain(DEEP, batch="n"), {"x": normal(64, 64)}
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1), memory="3.9MB") as session:
        session.run(feeds)
        assert not session.report().stages[0].recomputes
        session.run({"x": normal(512, 64)})
        assert session.report().stages[0].recomputes
        with pytest.raises(sl.Error, match="does not fit"):
            session.run({"x": normal(8192, 64)})
        with pytest.raises(sl.Error, match="Beside what device 0 already holds"):
            session.evaluate({"x": normal(5200, 64)}, batch_size=5200)
        session.run(feeds)
        assert session.step == 3


@pytest.mark.parametrize("size", ["900MB", "900 mb", "0.9G", "9e8", " 900000KB ", 9e8, np.int64(900_000_000)])
def test_spellings_of_a_size(size):
    assert parse_bytes("memory", size) == 900_000_000
    assert parse_bytes("memory", "1.5GiB") == 3 * 2**29


@pytest.mark.parametrize("size", ["", "lots", "-1MB", "0", "9 MBs", True, float("nan"), float("inf"), 10**400, [], {}])
def test_a_bad_size_is_refused(size):
    with pytest.raises(sl.Error, match="memory must be a number of bytes"):
        sl.Session(chain([8, 8]), memory=size)


@pytest.mark.slow
def test_with_any_number_of_devices_the_smallest_budget_is_that_of_the_best_number():
    """More devices hold more micro-batches in flight, so the most are not the leanest."""

    def smallest(devices):
        with pytest.raises(sl.Error) as refusal:
            sl.plan(model, loss="loss", devices=devices, accumulation=16, memory="1KB", target="h100")
        return parse_bytes("", re.search(r"would fit is ([\d.]+\w+)", str(refusal.value))[1])

    model = chain([16] * 13, batch=4096)
    assert smallest("auto") <= smallest(1) < smallest(16)


def adapted_table(words, width, rows):
    """The head's matrix is computed, from a tied table and its adapter."""
    b = sl.Builder()
    ids, labels = (b.input(name, "int64", [rows]) for name in ("ids", "labels"))
    table = b.parameter("table", [words, width], sl.init.normal(0.3))
    logits = sl.layers.dense(table[ids], width, "tanh") @ table.T
    return sl.with_lora(b.model({"loss": sl.losses.cross_entropy(logits, labels), "logits": logits}), "table", rank=2)


@pytest.mark.parametrize(("options", "tables"), [({}, 4), ({"precision": "bfloat16"}, 8), ({"backend": "torch"}, 8)])
def test_sixteen_pieces_do_not_each_hold_a_gradient_of_a_computed_matrix(options, tables):
    report = sl.plan(adapted_table(2048, 128, 256), loss="loss", outputs=["loss"], recompute=True, **options)
    assert report.pieces and report.devices[0].memory.scratch <= tables * 2048 * 128 * 4


def test_pieces_of_a_computed_matrix_train_as_the_whole_does():
    feeds, weights = {"ids": np.arange(64) % 40, "labels": np.arange(64) * 7 % 40}, []
    for recompute in (True, False):
        options = {"optimizer": sl.optim.SGD(0.5), "outputs": ["loss"], "recompute": recompute}
        with sl.Session(adapted_table(40, 8, 64), loss="loss", **options) as session:
            session.run(feeds), session.run(feeds)
            assert session.report().pieces == recompute
            weights.append(session.weights())
    assert_all_close(*weights)


@pytest.mark.parametrize("recompute", [None, True])
@pytest.mark.sampled
def test_a_budget_that_fits_without_pieces_is_not_refused_for_what_they_cost(recompute):
    """With few rows, the logits are small beside the matrix's gradient. Fetching them prevents pieces."""

    def plan(outputs, memory):
        options = {"precision": "bfloat16", "target": "h100", "recompute": recompute}
        return sl.plan(adapted_table(2048, 256, 64), loss="loss", outputs=outputs, memory=memory, **options)

    def smallest(outputs):
        with pytest.raises(sl.Error, match="does not fit") as refusal:
            plan(outputs, "1KB")
        return parse_bytes("", re.search(r"would fit is ([\d.]+\w+)", str(refusal.value))[1])

    budget = smallest(["loss", "logits"])
    assert peak(plan(["loss"], budget)) <= budget and smallest(["loss"]) <= budget
