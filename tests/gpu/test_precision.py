"""Mixed precision against the same roundings written out in PyTorch, and against float32."""

import warnings
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import BACKENDS, assert_all_close, assert_close, chain, mlp, mlp_feeds, normal, torch_weights, training

import stageline as sl
from stageline.models import bert
from stageline.runtime import loss_scaling

HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
SMALL = replace(bert.PRESETS["tiny"], hidden_size=32, intermediate_size=64, vocab_size=64, max_positions=32)
each_half = pytest.mark.parametrize("precision", HALVES)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@each_half
@each_backend
def test_every_number_is_rounded_to_the_nearest(precision, backend):
    every = np.arange(2**16, dtype=np.uint16).view(HALVES[precision]).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = every[:-1] / 2 + every[1:] / 2
        x = np.concatenate([every, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65520, 3.4e38]])
        x = np.where(abs(x) < 2.0**-120, 0, x).astype(np.float32)[:, None]  # denormal float32 may be flushed
        expected = x.astype(HALVES[precision]).astype(np.float32)
    b = sl.Builder()
    model = b.model({"y": b.input("x", "float32", x.shape) @ b.weight("one", np.ones((1, 1), np.float32))})
    found = sl.Session(model, precision=precision, backend=backend).run({"x": x})["y"]
    np.testing.assert_array_equal(found, expected)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x, dtype):
        context.dtype = dtype
        return x.to(dtype).to(x.dtype)

    @staticmethod
    def backward(context, dy):
        return dy.to(context.dtype).to(dy.dtype), None


@each_half
@each_backend
@pytest.mark.parametrize("layout", [{}, {"devices": 3, "schedule": "zero-bubble"}, {"devices": 2, "recompute": True}])
@pytest.mark.sampled
def test_products_round_their_operands_and_results_and_nothing_else_does(precision, backend, layout):
    def product(a, b):
        return Rounded.apply(Rounded.apply(a, dtype) @ Rounded.apply(b, dtype), dtype)

    dtype, feeds, optimizer = getattr(torch, precision), mlp_feeds(4), sl.optim.SGD(1.0, loss_scale=1)
    options = {"precision": precision, "backend": backend, "accumulation": 4, **layout}
    with sl.Session(mlp(), loss="loss", optimizer=optimizer, **options) as session:
        w, out = torch_weights(session), session.run(feeds)
        for x, y, found in zip(*map(torch.tensor, feeds.values()), out["logits"], strict=True):
            first = torch.tanh(product(x, w["tied"]))
            logits = product(first + torch.nn.functional.gelu(product(first, w["middle"]) + w["bias"]), w["tied"].T)
            (torch.nn.functional.cross_entropy(logits, y) / 4).backward()
            assert_close(found, logits)
        assert_all_close(session.weights(), {name: x - x.grad for name, x in w.items()})


@each_backend
def test_a_product_that_no_weight_affects_keeps_its_digits(backend):
    b = sl.Builder()
    angles = b.input("positions", "float32", [3, 1]) @ b.constant([[1.0, 0.1]])
    model = b.model({"angles": angles, "y": angles @ b.weight("w", np.eye(2, dtype=np.float32))})
    out = sl.Session(model, precision="bfloat16", backend=backend).run({"positions": [[0], [257], [4099]]})
    assert out["angles"][:, 0].tolist() == [0, 257, 4099]
    assert out["y"][:, 0].tolist() == [0, 256, 4096]


def pretrain(steps, config=SMALL, **options):
    rows = bert.data.generated(config.vocab_size, packed=True, sequence_length=32).rows(0, 8)
    feeds = {name: x.reshape(2, 4, *x.shape[1:]) for name, x in rows.items()}
    how = {"loss": "loss", "outputs": ["loss"], "optimizer": sl.optim.AdamW(1e-3), "accumulation": 2}
    with sl.Session(bert.pretraining_model(config), **how | options) as session:
        return np.array([session.run(feeds)["loss"].mean() for _ in range(steps)])


@pytest.fixture(scope="module")
def in_float32():
    return pretrain(60)


@pytest.mark.slow
@each_half
@pytest.mark.parametrize("options", [{}, {"backend": "torch", "devices": 2}, {"shards": 2, "recompute": True}])
def test_pretraining_follows_float32(precision, options, in_float32):
    losses = pretrain(60, precision=precision, **options)
    assert in_float32[-1] < in_float32[0] - 1
    assert not np.array_equal(losses, in_float32)
    np.testing.assert_allclose(losses, in_float32, rtol=0.02)


@each_half
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_attention_and_convolution_round_alike_on_each_backend(precision, backend):
    b = sl.Builder()
    image = b.op.Conv(b.input("x", "float32", [2, 3, 4, 4]), b.weight("filters", normal(8, 3, 3, 3)), pads=[1] * 4)
    x = image.reshape(2, 8, 16) * 0.2
    y = b.attention(x, x, x, heads=2, bias=b.constant(np.where(np.arange(8) < 6, 0, -1e9), "float32"))
    model, found = b.model({"y": y, "loss": (y * normal(2, 8, 16)).mean()}), []
    for options in ({"precision": precision}, {"precision": precision, "backend": backend}, {}):
        optimizer, outputs = sl.optim.SGD(loss_scale=8), ["y", sl.grad("filters")]
        with sl.Session(model, loss="loss", optimizer=optimizer, outputs=outputs, **options) as session:
            found.append(session.run({"x": normal(2, 3, 4, 4)}))
    step = float(ml_dtypes.finfo(HALVES[precision]).eps)
    assert_all_close(found[1], found[0], 2 * step)
    assert_all_close(found[0], found[2], 4 * step)
    np.testing.assert_array_equal(found[1]["y"], found[1]["y"].astype(HALVES[precision]).astype(np.float32))


def scaled_product(factor):
    """The gradient of w is `factor`, and passes through a product."""
    b = sl.Builder()
    with b.place(stage=0):
        h = b.input("x", "float32", [1, 1]) @ b.weight("w", np.ones((1, 1), np.float32))
    with b.place(stage=1):
        return b.model({"loss": (h * factor + b.weight("other", np.zeros(1, np.float32))).sum()})


@each_backend
def test_a_loss_scale_keeps_a_small_gradient(backend):
    for scale, expected in ((1, 0), (1024, 2.0**-30), (None, 2.0**-30)):
        optimizer, outputs = sl.optim.SGD(loss_scale=scale), [sl.grad("w")]
        options = {"optimizer": optimizer, "outputs": outputs, "precision": "float16", "backend": backend}
        with sl.Session(scaled_product(2.0**-30), loss="loss", **options) as session:
            assert session.run({"x": [[1]]})[sl.grad("w")].item() == expected


@each_backend
def test_an_overflow_on_one_device_of_one_replica_skips_the_update_everywhere(backend):
    options = {"precision": "float16", "backend": backend, "replicas": 2, "shard_optimizer": True}
    optimizer = sl.optim.AdamW(0.1, loss_scale=1024)
    with sl.Session(scaled_product(1.0), loss="loss", optimizer=optimizer, **options) as session:
        before = session.weights()
        with pytest.warns(UserWarning, match="an update was skipped"):
            session.run({"x": [[[1]], [[1000]]]})
        assert (session.step, session.skipped, session.loss_scale) == (1, 1, 1024)
        assert_all_close(session.weights(), before, 0)
        assert not any(x.any() for slots in session.state().values() for x in slots.values())
        session.run({"x": [[[1]], [[1]]]})
        assert session.skipped == 1 and session.weights()["other"] == pytest.approx(-0.1)


def test_a_dynamic_scale_halves_until_it_fits_then_grows_and_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scaling, "_PATIENCE", 3)

    def scales(session, steps):
        return [(session.run({"x": [[1]]}), session.loss_scale)[1] for _ in range(steps)]

    with warnings.catch_warnings(action="error"), training(scaled_product(4.0), precision="float16") as session:
        session.optimizer.lr = 1e-3
        assert scales(session, 5) == [2**15, 2**14, 2**13, 2**13, 2**13]
        assert session.skipped == 3 and session.weights()["w"] == pytest.approx(1 - 2 * 4e-3)
        session.save(tmp_path / "saved")
    with training(scaled_product(4.0), precision="float16") as session:
        session.restore(tmp_path / "saved")
        assert scales(session, 2) == [2**14, 2**13]


def test_a_dynamic_scale_does_not_hide_a_nan():
    with training(scaled_product(1.0), precision="float16") as session, pytest.warns(UserWarning, match="not finite"):
        for _ in range(20):
            session.run({"x": [[np.nan]]})


def test_only_float16_scales_by_default():
    assert [training(mlp(), precision=x).loss_scale for x in ("float32", *HALVES)] == [1, 1, 2**16]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_planner_counts_narrow_stashes_and_rates(backend):
    def report(precision):
        config, shapes = replace(bert.PRESETS["base"], layers=2), {"mlm_positions": [64, 20], "mlm_labels": [64, 20]}
        shapes |= {name: [64, 128] for name in ("input_ids", "token_type_ids", "attention_mask")}
        model = bert.pretraining_model(replace(config, vocab_size=512), packed=False)
        options = {"target": "h100", "precision": precision, "backend": backend, "accumulation": 8}
        return sl.plan(model, loss="mlm_loss", outputs=["mlm_loss"], shapes=shapes, **options)

    wide, narrow = report("float32"), report("bfloat16")
    assert narrow.devices[0].memory.stashes < 0.7 * wide.devices[0].memory.stashes
    assert narrow.devices[0].memory.weights == wide.devices[0].memory.weights
    assert narrow.step_seconds < wide.step_seconds / 2
    assert "products in bfloat16" in str(narrow)


def test_a_products_result_crosses_a_cut_narrow():
    b = sl.Builder()
    with b.place(stage=0):
        h = b.input("x", "float32", [64, 8]) @ b.weight("w", normal(8, 32))
    with b.place(stage=1):
        model = b.model({"y": b.op.Tanh(h)})
    sent = [sl.plan(model, precision=x).devices[0].sent_bytes for x in ("float32", "float16")]
    assert sent == [64 * 32 * 4, 64 * 32 * 2]


@each_half
def test_a_layout_is_verified_in_its_own_precision(precision):
    assert sl.verify(chain([16] * 5), loss="loss", devices=2, shards=1, precision=precision) is None


@pytest.mark.parametrize("precision", ["half", "bf16", None, 16, ["float16"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(sl.Error, match="precision"):
        sl.Session(mlp(), precision=precision)


def test_an_unknown_loss_scale_is_refused():
    with pytest.raises(sl.Error, match="above 0 or 'dynamic', not 'auto'"):
        sl.optim.SGD(loss_scale="auto")
