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

import stageline as sl
from stageline.backends.torch import backend as torch_backend
from stageline.backends.torch.arrays import torch_type
from stageline.backends.torch.calls import Calls
from stageline.backends.torch.templates import emit_template
from stageline.cli import main
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD
from stageline.models import bert

SMALL = replace(bert.PRESETS["tiny"], hidden_size=32, intermediate_size=64, vocab_size=64, max_positions=64)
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
    return pretrained()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"devices": 2, "schedule": "zero-bubble"},
        {"devices": 2, "replicas": 2, "shard_optimizer": True},
        {"shards": 2, "recompute": True},
        {"offload": ["optimizer", "embeddings"]},
    ],
)
def test_captured_graphs_replay_with_new_feeds_masks_and_rates(monkeypatch, layout, on_the_cpu):
    counts = pretend_gpu.install(monkeypatch)
    assert_all_close(pretrained(target="cuda", **layout), on_the_cpu)
    assert counts["replays"] > 2 * counts["captures"] > 0
    assert counts["pinned"] and counts["waits"]


def test_a_replayed_graph_still_finds_a_bad_index(monkeypatch):
    pretend_gpu.install(monkeypatch)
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
    counts, model = pretend_gpu.install(monkeypatch), mlp(batch="n")
    session, reference = sl.Session(model, outputs="logits", target="cuda"), sl.Session(model, outputs="logits")
    with ThreadPoolExecutor(1) as other:
        other.submit(session.run, {"x": normal(2, 8)}).result()
        for rows, captures in ((2, 0), (2, 1), (64, 1), (64, 2), (2, 2), (2, 3), (64, 3)):
            assert_all_close(session.run({"x": normal(rows, 8)}), reference.run({"x": normal(rows, 8)}))
            assert counts["captures"] == captures


def test_devices_that_share_a_gpu_share_its_memory(monkeypatch):
    pretend_gpu.install(monkeypatch)
    assert [x.budget_bytes for x in sl.plan(mlp(), target="cuda", devices=2).devices] == [3.6e9] * 2


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_kernels_go_through_torch_compile(monkeypatch):
    def trained(**options):
        with sl.Session(mlp(dropout=0.25), loss="loss", optimizer=sl.optim.AdamW(0.1), **options) as session:
            outputs = [session.run(mlp_feeds(1, seed=step))["logits"] for step in range(3)]
            return {"outputs": np.array(outputs), **session.weights()}

    expected, before = trained(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    pretend_gpu.install(monkeypatch, compiles=True)
    assert_all_close(trained(target="cuda"), expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before

    b = sl.Builder()
    y = b.op.Einsum(b.input("x", "float32", [4, 8]), b.weight("w", normal(8, 8)), equation="ab,bc->ac")
    sessions = (sl.Session(b.model({"y": y}), precision="bfloat16", target=x) for x in ("cuda", "cpu"))
    assert_all_close(*(session.run({"x": normal(4, 8)}) for session in sessions))  # no rounding is optimised away


def attention_kernels(monkeypatch, length, dropout, packed=True, **options):
    """Those of a plan for a recent GPU."""
    pretend_gpu.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    model = bert.pretraining_model(replace(SMALL, attention_dropout=dropout), packed=packed)
    rows = bert.data.generated(64, packed=packed, sequence_length=length).rows(0, 2)
    shapes = {name: x.shape for name, x in rows.items()}
    plan = sl.plan(model, loss="loss", shapes=shapes, target="cuda", **options)._plan
    return [
        (x, program)
        for program in plan.programs
        for x in program.kernels
        if x.nodes[0].op in (ATTENTION, ATTENTION_GRAD)
    ]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("precision", "length", "dropout", "name"),
    [("bfloat16", 64, 0.1, "cudnn"), ("float16", 50, 0.0, "efficient"), ("float32", 64, 0.0, "efficient")],
)
def test_a_gpus_attention_kernels_accept_our_arguments(monkeypatch, packed, precision, length, dropout, name):
    """On PyTorch's meta device, which checks types and shapes."""
    kernels = attention_kernels(monkeypatch, length, dropout, packed, precision=precision)
    assert [kernel.nodes[0].op for kernel, _ in kernels] == [ATTENTION] * 2 + [ATTENTION_GRAD] * 2
    for kernel, program in kernels:
        emit_template(g := Calls(torch.device("meta"), id), kernel)
        module, views = torch.fx.GraphModule({}, g.graph), map(program.view, g.arguments)
        assert f"_scaled_dot_product_{name}_attention" in module.code
        module(*(torch.empty_strided(x.shape, x.strides, dtype=torch_type(x.base.dtype), device="meta") for x in views))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"recompute": True}, {"shards": 2}, {"precision": "float32"}])
def test_a_mask_that_is_needed_again_is_not_left_to_a_kernel(monkeypatch, options):
    assert not attention_kernels(monkeypatch, 64, 0.1, **{"precision": "bfloat16"} | options)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_gpu_check_runs_in_small_on_the_cpu():
    script = Path(__file__).parents[2] / "tools" / "gpu_check.py"
    text = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True, check=True).stdout
    assert text.count("agrees") == 5 and text.count("real tokens/s") == 3
