"""Skipping the rows that no result reads changes no result."""

import numpy as np
import pytest
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime, training

import stageline as sl
from stageline.compiler.rows import packing
from stageline.ir.operators import ATTENTION

pytestmark = pytest.mark.timeout(120)

WIDTH = 8


@pytest.fixture(autouse=True)
def any_product_is_worth_it(monkeypatch):
    monkeypatch.setattr(packing, "_WORTHWHILE", 0)


def hiding(mask, low=-1e9):
    return mask.op.Where(mask[:, None, None, :] == 0, np.float32(low), np.float32(0))


def positions(x):
    return x.op.Range(x.builder.constant(0), x.op.Shape(x)[1], 1)


def attend(x, w, mask, **options):
    return x + x.builder.attention(x @ w, x @ w.T, x, heads=2, **{"bias": hiding(mask)} | options)


def rotated(x, w, mask):
    angles = positions(x).astype("float32")[:, None] * [1, 0.1]
    heads = (x @ w).reshape(0, 0, 2, 4).swapaxes(1, 2)
    first, second = heads[..., :2] * x.op.Cos(angles), heads[..., 2:] * x.op.Sin(angles)
    return x.op.Concat(first - second, first + second, axis=-1).swapaxes(1, 2).reshape(0, 0, WIDTH)


def length_first(x, w, mask):
    turned = x.swapaxes(0, 1)
    return x.op.Reshape(turned.reshape(-1, WIDTH) @ w, x.op.Shape(turned)).reshape(0, 0, WIDTH).swapaxes(0, 1)


def relative(x, w, mask):
    return attend(x, w, mask, bias=hiding(mask) + w[0][x.op.Min(abs(positions(x)[:, None] - positions(x)), 7)])


# Each keeps the shape [batch, length, WIDTH].
BY_ROW = {
    "attention": attend,
    "causal": lambda x, w, mask: attend(x, w, mask, causal=True, dropout=0.2),
    "infinite mask": lambda x, w, mask: attend(x, w, mask, bias=hiding(mask, -np.inf)),
    "mask of -10,000": lambda x, w, mask: attend(x, w, mask, bias=hiding(mask, -1e4), dropout=0.1),
    "relative": relative,
    "dense": lambda x, w, mask: x.op.Gelu(x @ w),
    "norm": lambda x, w, mask: x.op.LayerNormalization(x @ w, w[0], w[1]),
    "dropout": lambda x, w, mask: x.op.Dropout(x @ w, 0.3, True),
    "normalised": lambda x, w, mask: x @ w / x.op.Sqrt((x * x).sum(-1, keepdims=True) + 0.1),
    "running over features": lambda x, w, mask: x.op.CumSum(x @ w, 2) * 0.3,
    "rotated": rotated,
    "length first": length_first,
    "length first, dropped": lambda x, w, mask: x.op.Dropout((x @ w).swapaxes(0, 1), 0.3, True).swapaxes(0, 1),
    "one of three": lambda x, w, mask: x.op.Concat(*((x @ w * n)[None] for n in (1, 2, 3)), axis=0)[1],
}
LEFT_TO_ONNX_RUNTIME = {
    "einsum": lambda x, w, mask: x.op.Einsum(x.op.Atan(x @ w), w, equation="bsd,df->bsf"),
    "largest": lambda x, w, mask: x * x.op.TopK(x @ w, [1])[0] / x.op.ReduceL2(x @ w + 1, [2]),
}
MIXING = {
    "unmasked": lambda x, w, mask: attend(x, w, mask, bias=None),
    "weak mask": lambda x, w, mask: attend(x, w, mask, bias=hiding(mask, -3)),
    "mean": lambda x, w, mask: x - (x @ w).mean(1, keepdims=True),
    "running": lambda x, w, mask: x.op.CumSum(x @ w, 1) * 0.3,
    "reversed": lambda x, w, mask: (x @ w)[:, ::-1],
}


def weighted(mask):
    return mask.astype("float32")[..., None]


def by_label(logits, labels):
    return logits.op.SoftmaxCrossEntropyLoss(logits.reshape(-1, WIDTH), labels.reshape(-1), ignore_index=-100)


HEADS = {
    "first token": lambda x, w, mask, labels: (x[:, 0] @ w).mean(),
    "masked mean": lambda x, w, mask, labels: x.op.Tanh((x * weighted(mask)).sum(1)).mean(),
    "selected": lambda x, w, mask, labels: x.op.Where(weighted(mask) > 0, x @ w, 0).max(1).mean(),
    "labels": lambda x, w, mask, labels: by_label(x @ w, labels),
    "labels by column": lambda x, w, mask, labels: x.op.SoftmaxCrossEntropyLoss(
        (x @ w).swapaxes(1, 2), labels, ignore_index=-100
    ),
    "next token": lambda x, w, mask, labels: by_label((x @ w)[:, :-1], labels[:, 1:]),
    "everything": lambda x, w, mask, labels: (x * x).mean(),
}


def model_of(steps, head):
    b = sl.Builder()
    ids, mask, labels = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask", "labels"))
    weights = (b.weight(f"w{number}", normal(WIDTH, WIDTH, seed=number, scale=0.3)) for number in range(99))
    x = next(weights)[ids]
    for step in steps:
        x = (BY_ROW | LEFT_TO_ONNX_RUNTIME | MIXING)[step](x, next(weights), mask)
    return b.model({"loss": HEADS[head](x, next(weights), mask, labels), "y": x})


def batch(random, rows, length, padding):
    real = np.arange(length) < random.integers(padding != "empty", length + 1, (rows, 1))
    real = {"left": real[:, ::-1], "holes": random.permuted(real, axis=1), "none": real | True}.get(padding, real)
    real[0] &= padding != "empty"
    ids = random.integers(WIDTH, size=real.shape)
    labelled = real & (random.random(real.shape) < (0 if padding == "unlabelled" else 0.6))
    return {"ids": ids, "mask": real.astype(np.int64), "labels": np.where(labelled, ids, -100)}


def compare(model, seed, count=1, longest=9, **layout):
    random, options = np.random.default_rng(seed), {"loss": "loss", "outputs": "loss", "accumulation": count}
    copies = count * layout.get("replicas", 1)
    with (
        sl.Session(model, optimizer=sl.optim.SGD(0.1), **options, **layout) as session,
        sl.Session(
            model, optimizer=sl.optim.SGD(0.1), padding="compute", **options | {"accumulation": copies}
        ) as plain,
    ):
        for padding in ("right", "left", "holes", "empty", "none", "unlabelled", "holes"):
            size = random.integers(1, 5), random.integers(2, longest)
            parts = [batch(random, *size, padding) for _ in range(copies)]
            feeds = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
            assert_all_close(session.run(feeds), plain.run(feeds), 1e-4)
            assert_all_close(session.weights(), plain.weights(), 1e-4)
        assert not plain._shared.latest.packings
        return session.report()


def attention_runs_packed(report):
    return [bool(node.attrs.get("padded")) for node in report._plan.graph.nodes if node.op == ATTENTION]


@pytest.mark.parametrize("step", BY_ROW)
@pytest.mark.sampled
def test_padding_is_skipped_through_each_kind_of_layer(step):
    report = compare(model_of(["attention", step, "attention"], "labels"), 0)
    assert report.padding == "skipped" and all(attention_runs_packed(report)) and not report.fallbacks


@pytest.mark.parametrize("step", LEFT_TO_ONNX_RUNTIME)
def test_it_is_skipped_through_operators_that_have_no_kernel(step):
    report = compare(model_of(["attention", step, "attention"], "labels"), 0)
    assert report.padding == "skipped" and all(attention_runs_packed(report))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.sampled
def test_it_is_skipped_before_each_head_that_does_not_read_it(head):
    report = compare(model_of(["attention", "norm"], head), 1)
    assert report.padding.startswith("computed, as" if head == "everything" else "skipped")


@pytest.mark.parametrize("step", MIXING)
@pytest.mark.sampled
def test_a_node_that_mixes_tokens_gets_all_that_it_reads(step):
    compare(model_of(["attention", step, "attention"], "first token"), 2)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_random_graphs_masks_and_layouts(seed):
    random = np.random.default_rng(seed)
    steps = [*random.choice([*BY_ROW, *BY_ROW, *MIXING], 3), "attention"]
    layout = [
        {},
        {"devices": 3},
        {"devices": 2, "recompute": True},
        {"replicas": 2},
        {"devices": 2, "schedule": "zero-bubble"},
    ]
    compare(model_of(steps, random.choice(list(HEADS))), seed, 2, **layout[seed % 5])


def test_padding_is_skipped_before_a_wide_product_that_is_cut_into_pieces():
    b = sl.Builder()
    ids, mask, labels = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask", "labels"))
    w = b.weight("w", normal(WIDTH, WIDTH, scale=0.3))
    logits = attend(w[ids], w, mask).reshape(-1, WIDTH) @ b.weight("wide", normal(WIDTH, 40))
    loss = b.op.SoftmaxCrossEntropyLoss(logits, labels.reshape(-1), ignore_index=-100)
    report = compare(b.model({"loss": loss}), 6, longest=60, recompute=True)
    assert report.pieces and report.padding == "skipped"


@pytest.mark.slow
def test_long_rows_take_several_blocks_of_queries():
    compare(model_of(["causal", "mask of -10,000"], "next token"), 3, longest=300)


@pytest.mark.slow
def test_a_decoder_with_no_mask_skips_what_follows_the_last_label():
    b = sl.Builder()
    ids, _, labels = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask", "labels"))
    w = b.weight("w", normal(WIDTH, WIDTH, scale=0.3))
    for mask in ({"causal": True}, {"bias": b.op.Where(positions(ids)[:, None] + 1 >= positions(ids), 0.0, -1e9)}):
        x = attend(attend(w[ids], w, ids, **{"bias": None} | mask), w, ids, **{"bias": None} | mask)
        assert attention_runs_packed(compare(b.model({"loss": by_label(x @ w, labels)}), 4)) == [True, True]


def test_only_live_rows_are_multiplied_and_cross_a_cut():
    with training(
        model_of(["attention", "dense", "dense", "attention"], "first token"), outputs="loss", devices=2
    ) as s:
        s.run(batch(np.random.default_rng(0), 3, 7, "right"))
        plan = s._shared.latest
    rows = [str(node.output.shape[-2]) for node in plan.graph.nodes if node.op == "MatMul" and node.place.phase == 1]
    assert all(size.startswith("live") for size in rows[:-1]) and len(set(rows[:-1])) == 2
    assert all("live" in x.type for _, _, x in plan.mailboxes if x.shape[-1:] == (WIDTH,) and not x.is_variable)


def test_an_output_with_padding_stays_as_it_is_unless_the_caller_takes_zeros():
    model, random = model_of(["attention", "norm", "attention"], "everything"), np.random.default_rng(0)
    sessions = [
        sl.Session(model, outputs="y", padding=x, backend=y)
        for x, y in [(None, None), ("skip", None), ("skip", "onnxruntime")]
    ]
    for padding in ("right", "left", "holes", "empty"):
        feeds = batch(random, 3, 6, padding)
        expected = stock_onnxruntime(model, feeds)["y"]
        for session, factor in zip(sessions, [1, *[feeds["mask"][..., None]] * 2], strict=True):
            assert_close(session.run({name: feeds[name] for name in ("ids", "mask")})["y"], expected * factor)
    assert "the output 'y' has it. With padding='skip'" in str(sessions[0].report())
    assert "Padding is skipped." in str(sessions[1].report())
    with pytest.raises(sl.Error, match="padding"):
        sl.Session(model, padding="skipped")


@pytest.mark.parametrize("arrange", [lambda x: x.swapaxes(0, 1), lambda x: x.reshape(-1, WIDTH)])
def test_zeros_are_given_wherever_the_output_has_its_tokens(arrange):
    b, feeds = sl.Builder(), {"x": normal(3, 3, WIDTH), "mask": np.tri(3, dtype=np.int64)}
    x, mask = (b.input(name, array.dtype, array.shape) for name, array in feeds.items())
    model = b.model({"y": arrange(attend(x, b.weight("w", normal(WIDTH, WIDTH)), mask))})
    real = arrange(np.repeat(feeds["mask"][..., None], WIDTH, -1))
    with sl.Session(model, padding="skip") as session:
        assert_close(session.run(feeds)["y"], stock_onnxruntime(model, feeds)["y"] * real)
        assert session.report().padding == "skipped"


def test_a_tied_table_that_brings_the_last_stage_back_to_the_first_device():
    b = sl.Builder()
    ids, mask, labels = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask", "labels"))
    table = b.weight("table", normal(WIDTH, WIDTH, scale=0.3))
    with b.place(0, 0):
        x = attend(table[ids], table, mask)
    with b.place(1, 1):
        x = attend(x, b.weight("w", normal(WIDTH, WIDTH, seed=1, scale=0.3)), mask)
    with b.place(2, 0):
        report = compare(b.model({"loss": by_label(x @ table.T, labels)}), 5, count=3)
    assert report.padding == "skipped" and report.compiles <= 3


def test_the_report_names_the_node_that_reads_the_padding():
    b = sl.Builder()
    x = attend(
        b.input("x", "float32", [2, 5, WIDTH]), b.weight("w", normal(WIDTH, WIDTH)), b.input("mask", "int64", [2, 5])
    )
    model = b.model({"y": b.op.ReduceMean(x, [1], name="pool")})
    assert sl.plan(model).padding == "computed, as pool reads it"


def test_the_gradient_of_a_mask_needs_the_rows_that_it_hides():
    b, feeds = sl.Builder(), {"x": normal(2, 3, WIDTH), "mask": np.array([[1, 0, 0], [1, 1, 0]], np.float32)[..., None]}
    x, mask = (b.input(name, "float32", array.shape) for name, array in feeds.items())
    model = b.model({"loss": (x @ b.weight("w", normal(WIDTH, WIDTH)) * mask).sum()})
    found = training(model, outputs=sl.grad("mask")).run(feeds)[sl.grad("mask")]
    assert_close(found, (feeds["x"] @ normal(WIDTH, WIDTH)).sum(-1, keepdims=True))
