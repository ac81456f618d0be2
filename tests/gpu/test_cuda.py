"""The torch backend's graphs, and as much of the CUDA path as a CPU can run."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pretend_gpu
import pytest
import torch
from oracles import assert_all_close, mlp, mlp_feeds, normal, training
from pretend_gpu import pretending

import stageline as sl
from stageline.backends.torch import backend as torch_backend
from stageline.cli import main
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD
from stageline.models import bert

SMALL = replace(bert.PRESETS["tiny"], hidden_size=32, intermediate_size=64, vocab_size=64, max_positions=64)
ONE_LAYER = replace(SMALL, layers=1)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def pretrained(config=SMALL, steps=4, count=4, replicas=1, **options):
    """The losses and weights of a few steps, each on other rows and at another rate."""
    data, losses = bert.data.generated(config.vocab_size, packed=True, sequence_length=32), []
    how = {"accumulation": count // replicas, "replicas": replicas, "outputs": ["loss"], **options}
    with sl.Session(
        bert.pretraining_model(config), loss="loss", optimizer=sl.optim.SGD(momentum=0.9), **how
    ) as session:
        for step in range(steps):
            session.optimizer.lr = 0.1 / (1 + step)
            rows = data.rows(step * 2 * count, 2 * count)
            losses.append(session.run({name: x.reshape(count, 2, *x.shape[1:]) for name, x in rows.items()})["loss"])
        assert not session.report().fallbacks and session.report().compiles == 1
        return {"losses": np.array(losses), "weights": np.concatenate([x.ravel() for x in session.weights().values()])}


@without_gpu
def test_cuda_without_a_gpu_is_a_clear_error(tmp_path, capsys):
    for attempt in (sl.Session, sl.plan):
        with pytest.raises(sl.Error, match="'cuda' needs an NVIDIA GPU.*backend 'torch'.*'h100'"):
            attempt(mlp(), target="cuda")
    assert main(["plan", "bert-tiny", "--target", "cuda"]) == 1
    assert main(["bert", "pretrain", "--generated-data", "--target", "cuda", "-o", str(tmp_path / "run")]) == 1
    assert capsys.readouterr().err.count("needs an NVIDIA GPU") == 2


def test_cuda_takes_no_other_backend_and_names_a_missing_pytorch(monkeypatch):
    with pytest.raises(sl.Error, match="native backend cannot run on the target 'cuda'"):
        sl.Session(mlp(), target="cuda", backend="native")
    monkeypatch.setattr("stageline.ir.errors.find_spec", lambda name: None)
    for options in ({"target": "cuda"}, {"backend": "torch"}):
        with pytest.raises(sl.Error, match=r"pip install 'stageline\[torch\]'"):
            sl.Session(mlp(), **options)


@pytest.mark.slow
def test_graphs_hold_only_aten_calls_and_equal_layers_share_them(monkeypatch):
    def modules(layers):
        monkeypatch.setattr(torch_backend, "_modules", {})
        pretrained(replace(SMALL, layers=layers, attention_dropout=0.0), steps=1, backend="torch")
        return torch_backend._modules

    few, many = modules(3), modules(6)
    assert len(many) <= len(few) + 2  # the norm's sum has more terms
    calls = {str(x.target) for module in many.values() for x in module.graph.nodes if x.op == "call_function"}
    assert {x for x in calls if not x.startswith("aten.")} == {"<built-in function getitem>"}
    assert "aten._scaled_dot_product_flash_attention_for_cpu_backward" in calls
    assert not any("encoder" in code or "layer" in code for code in many)


def test_the_callers_autocast_does_not_reach_a_session():
    feeds = {name: x[0] for name, x in mlp_feeds(1).items()}
    with torch.autocast("cpu", torch.bfloat16):
        found = sl.Session(mlp(), backend="torch").run(feeds)
    assert_all_close(found, sl.Session(mlp()).run(feeds))


@pytest.fixture(scope="module")
def on_the_cpu():
    return pretrained(ONE_LAYER, steps=3, count=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "layout"),
    [
        (1, {}),
        (2, {"devices": 2, "schedule": "zero-bubble"}),
        (2, {"devices": 2, "replicas": 2, "shard_optimizer": True}),
        (1, {"shards": 2, "recompute": True}),
        (1, {"offload": ["optimizer", "embeddings"]}),
    ],
)
def test_captured_graphs_replay_with_new_feeds_masks_and_rates_and_no_streams_race(
    monkeypatch, gpus, layout, on_the_cpu
):
    with pretending(monkeypatch, gpus, interpret_loops=False) as machine:
        assert_all_close(pretrained(ONE_LAYER, steps=3, count=2, target="cuda", **layout), on_the_cpu)
    counts = machine.counts
    assert counts["replays"] > counts["captures"] > 0 and counts["pinned"] and counts["waits"]
    assert bool(counts["copies between GPUs"]) == (gpus > 1)


def two_stages(**options):
    with training(mlp([(0,), (0,), (1,)], dropout=0.25), accumulation=2, **options) as session:
        for step in range(3):
            session.run(mlp_feeds(2, seed=step))
        return session.weights()


@pytest.mark.slow
def test_two_devices_prepare_their_kernels_at_once(monkeypatch):
    with pretending(monkeypatch, gpus=2):
        assert_all_close(two_stages(target="cuda"), two_stages())


@pytest.mark.parametrize(
    ("kind", "method", "message"),
    [
        (pretend_gpu.Stream, "wait_event", "use the same bytes in no fixed order"),
        (pretend_gpu.Stream, "synchronize", "use the same bytes in no fixed order"),
        (torch.Tensor, "record_stream", "freed while another stream"),
    ],
)
def test_the_stand_in_notices_a_missing_wait(monkeypatch, kind, method, message):
    with pytest.raises(Exception, match=message), pretending(monkeypatch, interpret_loops=False):
        monkeypatch.setattr(kind, method, lambda *_: None)
        two_stages(target="cuda")


def test_a_replayed_graph_still_finds_a_bad_index(gpu):
    b = sl.Builder()
    indices = (b.input("x", "float32", [3]) * b.weight("scale", np.float32(1))).astype("int64")
    model = b.model({"loss": b.op.Gather(b.weight("table", normal(5, 4)), indices, name="lookup").mean()})
    with training(model, target="cuda") as session:
        for _ in range(3):
            session.run({"x": [0, -5, 4]})
        before = session.weights()
        with pytest.raises(sl.Error, match="lookup .* index -6 is out of range for 5"):
            session.run({"x": [0, -6, 4]})
        assert_all_close(session.weights(), before, 0)
        session.run({"x": [0, 1, 2]})


def test_graphs_are_captured_anew_once_the_arena_has_grown_and_only_by_a_warm_thread(monkeypatch):
    model = mlp(batch="n")
    with pretending(monkeypatch, interpret_loops=False) as machine, ThreadPoolExecutor(1) as other:
        session, reference = sl.Session(model, outputs="logits", target="cuda"), sl.Session(model, outputs="logits")
        other.submit(session.run, {"x": normal(2, 8)}).result()
        for rows, captures in ((2, 0), (2, 1), (64, 1), (64, 2), (2, 2), (2, 3), (64, 3)):
            assert_all_close(session.run({"x": normal(rows, 8)}), reference.run({"x": normal(rows, 8)}))
            assert machine.counts["captures"] == captures


def test_devices_that_share_a_gpu_share_its_memory(monkeypatch):
    with pretending(monkeypatch):
        assert [x.budget_bytes for x in sl.plan(mlp(), target="cuda", devices=2).devices] == [3.6e9] * 2


def test_a_gpu_rounds_where_the_cpu_does_but_adds_a_weights_gradient_up_unrounded(gpu):
    b, x, dy = sl.Builder(), normal(4, 8), normal(4, 8, seed=1)
    y = b.input("x", "float32", [4, 8]) @ b.weight("w", normal(8, 8))
    model, options = b.model({"y": y, "loss": (y * dy).sum()}), {"outputs": ["y"], "precision": "bfloat16"}
    with training(model, target="cuda", **options) as session:
        assert_all_close(session.run({"x": x}), training(model, **options).run({"x": x}))
        x, dy = (torch.tensor(each).bfloat16().float().numpy() for each in (x, dy))
        assert_all_close(session.weights(), {"w": normal(8, 8) - x.T @ dy})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"shards": 2}, {"precision": "float32"}])
def test_packed_attention_with_dropout_holds_no_scores_and_no_mask(gpu, options):
    rows = bert.data.generated(64, packed=True, sequence_length=50).rows(0, 2)
    shapes, options = {name: x.shape for name, x in rows.items()}, {"precision": "bfloat16"} | options
    plan = sl.plan(bert.pretraining_model(SMALL), loss="loss", shapes=shapes, target="cuda", **options)._plan
    kernels = [kernel for program in plan.programs for kernel in program.kernels]
    assert {ATTENTION, ATTENTION_GRAD} <= {kernel.nodes[0].op for kernel in kernels}
    assert not any(x.shape[-2:] == (50, 50) for kernel in kernels for x in kernel.outputs)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_gpu_check_runs_in_small_on_the_cpu():
    script = Path(__file__).parents[2] / "tools" / "gpu_check.py"
    text = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True, check=True).stdout
    assert text.count("agrees") == 8 and text.count("real tokens/s") == 4
