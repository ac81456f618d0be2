"""Open sizes and skipped padding on the torch backend, and under CUDA graphs. The native backend is the oracle."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import assert_all_close, assert_close, normal, training
from pretend_gpu import pretending
from sizes import test_open_sizes as sizes
from sizes import test_padding as padding

import stageline as sl
from stageline.backends.torch import backend
from stageline.compiler.rows import packing
from stageline.ir.operators import ATTENTION
from stageline.models import bert

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(autouse=True)
def any_product_is_worth_it(monkeypatch):
    monkeypatch.setattr(packing, "_WORTHWHILE", 0)


def flat_weights(session):
    """The gradient of the keys' bias is nothing but rounding, so it has no scale of its own."""
    return np.concatenate([x.ravel() for x in session.weights().values()])


def follow(model, batches, tolerance=1e-4, **options):
    how = {"loss": "loss", "outputs": "loss", "precision": options.pop("precision", "float32")}
    with (
        sl.Session(model, optimizer=sl.optim.SGD(0.1), **how, **options) as session,
        sl.Session(model, optimizer=sl.optim.SGD(0.1), padding="compute", **how) as plain,
    ):
        for feeds in batches:
            assert_all_close(session.run(feeds), plain.run(feeds), tolerance)
            assert_close(flat_weights(session), flat_weights(plain), tolerance)
        return session.report()


def of_shapes(*shapes):
    return [{"x": normal(*shape, 4, seed=number)} for number, shape in enumerate(shapes)]


@pytest.mark.parametrize("step", sizes.STEPS)
@pytest.mark.sampled
def test_one_plan_trains_at_every_size(step):
    batches = of_shapes((2, 6), (3, 8), (4, 10), (1, 4), (3, 8), (1, 1))
    assert follow(sizes.model_of([step]), batches, backend="torch").compiles <= 3


@pytest.mark.slow
def test_triton_kernels_serve_sizes_at_which_an_axis_vanishes(gpu):
    model, batches = sizes.model_of(["norm", "centred", "attention"]), of_shapes((2, 3), (3, 5), (1, 1), (1, 6), (4, 1))
    assert follow(model, batches, target="cuda").compiles == 2


@pytest.mark.parametrize(
    ("step", "head"),
    [
        *((step, "labels") for step in ("relative", "dropout", "length first", "largest")),
        *(("causal", head) for head in ("first token", "masked mean", "selected", "next token")),
    ],
)
@pytest.mark.sampled
def test_rows_that_fill_up_change_no_result(step, head):
    report = padding.compare(padding.model_of(["attention", step], head), 0, backend="torch")
    assert report.padding == "skipped" and report._plan.packings[0].filled


def test_filling_is_as_finite_as_the_live_rows():
    """Of a row of zeros, this layer would make NaN."""
    b = sl.Builder()
    ids, mask, labels = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask", "labels"))
    w = b.weight("w", normal(8, 8))
    y = b.attention(w[ids] @ w, w[ids], w[ids], heads=2, bias=padding.hiding(mask))
    model = b.model({"loss": padding.by_label(y / b.op.Sqrt((y * y).sum(-1, keepdims=True)) @ w, labels)})
    assert follow(model, [padding.batch(np.random.default_rng(0), 3, 9, "right")], backend="torch").padding == "skipped"


@pytest.mark.parametrize(
    ("steps", "head", "kind"),
    [
        (["mask of -10,000"], "labels", "holes"),
        (["causal"], "next token", "left"),
        (["causal", "attention"], "masked mean", "right"),
        (["infinite mask"], "first token", "empty"),
    ],
)
@pytest.mark.sampled
def test_attention_takes_packed_rows_over_several_blocks(monkeypatch, steps, head, kind):
    batches = [padding.batch(np.random.default_rng(seed), 3, 100, kind) for seed in (1, 2)]
    with pretending(monkeypatch, interpret_loops=False):
        plan = follow(padding.model_of(steps, head), batches, target="cuda")._plan
    attention = [x for x in plan.graph.nodes if x.op == ATTENTION]
    assert attention and all(x.attrs["padded"] and x.attrs["saves"] for x in attention)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance", "devices"), [("float32", 1e-4, 2), ("bfloat16", 2e-2, 1)])
def test_bert_on_padded_rows(monkeypatch, precision, tolerance, devices):
    config = replace(bert.PRESETS["tiny"], hidden_size=32, intermediate_size=64, vocab_size=64, max_positions=64)
    data = bert.data.generated(64, packed=False, sequence_length=32, histogram=[1] * 32)
    model, batches = bert.pretraining_model(config, packed=False), [data.rows(3 * n, 3) for n in (0, 1, 0, 0)]
    with pretending(monkeypatch, devices, interpret_loops=False):
        assert (
            follow(model, batches, tolerance, target="cuda", precision=precision, devices=devices).padding == "skipped"
        )


def with_lengths(*lengths, padded=40):
    mask = (np.arange(padded) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.arange(mask.size).reshape(mask.shape) % 8, "mask": mask}


def test_a_few_graphs_serve_all_numbers_of_live_rows(monkeypatch):
    with pretending(monkeypatch, interpret_loops=False) as machine:
        session = training(padding.model_of(["dense"], "masked mean"), outputs="loss", target="cuda")
        for length in (1, 2, 20, 21):
            session.run(with_lengths(length, 3))
        captures = machine.counts["captures"]
        for length in range(3, 30, 2):
            session.run(with_lengths(length, 3))
    assert machine.counts["captures"] == captures > 0 and session.report().compiles == 1
    assert session._shared.latest.packings


def test_sizes_beyond_those_that_are_kept_run_with_no_graph(monkeypatch):
    monkeypatch.setattr(backend, "_MOST_KEPT", 0)
    model, captures = sizes.model_of(["dense"]), []
    with pretending(monkeypatch, interpret_loops=False) as machine:
        for other in ((3, 5), (2, 4)):  # a second size that recurs would have graphs of its own
            machine.counts.clear()
            follow(model, of_shapes((2, 3), *[(3, 5)] * 3, *[other] * 3), target="cuda")
            captures.append(machine.counts["captures"])
    assert captures[0] == captures[1]


def test_a_constant_is_uploaded_once_for_all_sizes(monkeypatch):
    b, table, uploads, host_tensor = sl.Builder(), normal(50, 4), [], backend.host_tensor
    monkeypatch.setattr(backend, "host_tensor", lambda x, dtype: uploads.append(np.size(x)) or host_tensor(x, dtype))
    model = b.model({"y": b.constant(table)[b.input("ids", "int64", ["length"])]})
    with pretending(monkeypatch), sl.Session(model, target="cuda") as session:
        for length in range(2, 9):
            assert_close(session.run({"ids": np.arange(length)})["y"], table[:length])
    assert 1 <= uploads.count(table.size) <= session.report().compiles <= 3
