"""Each schedule idles as long as its paper says, and trains as one device does."""

import numpy as np
import pytest
from oracles import assert_all_close, chain, mlp, mlp_feeds, normal

import stageline as sl
from stageline.compiler.lowering.simulation import simulate
from stageline.compiler.plan import Run
from stageline.compiler.schedules import SCHEDULES
from stageline.ir.graph import Phase
from stageline.models import bert, gpt

pytestmark = pytest.mark.timeout(120)

F, B, W = 2.0, 3.0, 1.5  # forward, the input's gradient and the weights' gradient


def idle_seconds(schedule, devices, rounds, batches):
    count = devices * rounds
    model = chain([8] * (count + 1), stages=range(count), devices=list(range(devices)) * rounds)
    options = {"schedule": schedule, "accumulation": batches, "outputs": ["loss", sl.grad("x")]}
    plan = sl.plan(model, loss="loss", **options)._plan
    apart = any(program.phase is Phase.WEIGHTS for program in plan.programs)
    seconds = {Phase.FORWARD: F, Phase.BACKWARD: B if apart else B + W, Phase.WEIGHTS: W}
    step = simulate(plan, duration=lambda _, x: seconds.get(x.program.phase, 0) / rounds if isinstance(x, Run) else 0)
    return step.seconds - batches * (F + B + W)


@pytest.mark.parametrize(("devices", "batches"), [(2, 4), (3, 6), (4, 8), (4, 20), (8, 16)])
def test_idle_time_on_uniform_stages_is_the_papers(devices, batches):
    for schedule in ("gpipe", "1f1b"):
        assert idle_seconds(schedule, devices, 1, batches) == pytest.approx((devices - 1) * (F + B + W))
    for rounds in (2, 3):
        expected = (devices - 1) * (F + B + W) / rounds
        assert idle_seconds("interleaved", devices, rounds, batches) == pytest.approx(expected)
    assert idle_seconds("zero-bubble", devices, 1, batches) == pytest.approx((devices - 1) * (F + B - W))


def trained(model, feeds, accumulation, **options):
    optimizer = sl.optim.SGD(0.5, momentum=0.9, max_grad_norm=0.5)
    with sl.Session(model, loss="loss", optimizer=optimizer, accumulation=accumulation, seed=3, **options) as session:
        return [session.run(feeds)["loss"] for _ in range(2)][-1], session.weights(), session.report()


def assert_as_on_one_device(model, feeds, accumulation, tolerance=1e-5, **options):
    loss, weights, report = trained(model, feeds, accumulation, **options)
    expected_loss, expected, _ = trained(model, feeds, accumulation, devices=1)
    assert_all_close({"loss": loss, **weights}, {"loss": expected_loss, **expected}, tolerance)
    return report


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("devices", "accumulation"), [(2, 1), (2, 5), (3, 7)])
@pytest.mark.sampled
def test_every_schedule_gives_the_one_device_weights(devices, accumulation, schedule, recompute):
    options = {"devices": devices, "schedule": schedule, "recompute": recompute}
    report = assert_as_on_one_device(mlp(dropout=0.3), mlp_feeds(accumulation), accumulation, **options)
    assert (report.schedule, len(report.devices)) == (schedule, devices)
    assert all(stage.recomputes == recompute for stage in report.stages)
    assert schedule != "interleaved" or [stage.device for stage in report.stages] == [*range(devices)] * 2


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("devices", [[0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 2, 0, 2], [0, 0, 0]], ids=str)
@pytest.mark.sampled
def test_any_arrangement_of_stages_runs_on_any_schedule(devices, schedule):
    model = chain([8] * (len(devices) + 1), stages=range(len(devices)), devices=devices)
    assert_as_on_one_device(model, {"x": normal(7, 16, 8)}, 7, schedule=schedule)


def token_feeds(model, count, vocabulary):
    random, rows = np.random.default_rng(0), (count, 3, 16)
    words = {name: random.integers(vocabulary, size=rows) for name in ("input_ids", "labels", "mlm_labels")}
    places = np.broadcast_to(np.arange(16), rows)
    feeds = words | {"position_ids": places % 9, "sequence_ids": places // 9 + 1, "token_type_ids": places % 2}
    feeds |= {"mlm_positions": places, "nsp_positions": places[..., ::9], "nsp_labels": places[..., :2]}
    return {x.name: feeds[x.name] for x in model.graph.input}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (bert, {"devices": 2, "schedule": "zero-bubble", "recompute": True}),
        (bert, {"devices": 2, "schedule": "interleaved", "offload": "embeddings"}),
        (gpt, {"devices": 3, "schedule": "zero-bubble", "offload": ["optimizer", "embeddings"]}),
        (gpt, {"devices": 2, "schedule": "interleaved", "recompute": True, "backend": "onnxruntime"}),
        (gpt, {"devices": 2, "schedule": "zero-bubble", "recompute": True, "offload": "optimizer", "backend": "torch"}),
        (gpt, {"recompute": "layer*/down/Add", "offload": "optimizer"}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_transformers_train_alike_with_every_way_to_fit(family, options):
    config = family.Config(vocab_size=200, hidden_size=16, layers=2, heads=2, max_positions=16)
    model = (bert.pretraining_model if family is bert else gpt.training_model)(config)
    frozen = {"freeze": "*key/bias"}  # whose gradient is nothing but rounding errors
    feeds = token_feeds(model, 4, 200)
    loss, weights, report = trained(model, feeds, 4, **options, **frozen)
    expected_loss, expected, _ = trained(model, feeds, 4, **frozen)
    assert_all_close({"loss": loss, **weights}, {"loss": expected_loss, **expected}, 1e-4)
    assert report.pieces == ("recompute" in options)
    assert (report.host is not None) == ("offload" in options)


def test_inference_holds_no_more_messages_in_a_long_run():
    model = chain([8, 8, 512, 8], stages=[0, 1, 2], devices=[0, 1, 0])
    short, long = (sl.plan(model, accumulation=count).devices for count in (8, 200))
    assert [device.memory for device in short] == [device.memory for device in long]


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_the_backward_pass_never_waits_for_an_attention_that_was_put_off(shards):
    """Only the output kernel's gradient reads the recomputed attention, until a fused kernel's gradient does too."""
    b = sl.Builder()
    with b.place(stage=0):
        x = sl.layers.dense(b.input("x", "float32", [2, 6, 8]), 8)
    with b.place(stage=1):
        loss = b.op.Tanh(sl.layers.dense(sl.layers.attention(x, 2, causal=True), 4)).mean()
    model, feeds = b.model({"loss": loss}), {"x": normal(3, 2, 6, 8)}
    frozen = {"freeze": "*key/bias"}  # whose gradient is nothing but rounding errors
    options = {"schedule": "zero-bubble", "recompute": True, "backend": "torch", "shards": shards}
    assert_all_close(trained(model, feeds, 3, **options, **frozen)[1], trained(model, feeds, 3, devices=1, **frozen)[1])
