"""Whatever goes wrong gives an `sl.Error` that names the cause, and leaves the session usable and whole."""

import functools
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
import torch
from oracles import BACKENDS, assert_all_close, chain, mlp, mlp_feeds, normal

import stageline as sl
from stageline.compiler.plan import Run
from stageline.ir.graph import Phase
from stageline.runtime.worker import Worker

pytestmark = pytest.mark.timeout(60)

PIPELINE = [(0, 0), (1, 1), (2, 2)]
GOOD = mlp_feeds(6)


def training(**options):
    options = {"accumulation": 2, "batches_per_step": 3, "loss": "loss"} | options
    return sl.Session(mlp(PIPELINE, dropout=0.2), optimizer=sl.optim.Adam(0.1), **options)


def assert_as_new(session, **options):
    with training(**options) as fresh:
        assert_all_close(session.weights(), fresh.weights(), 0)
        assert_all_close(session.run(GOOD) | session.weights(), fresh.run(GOOD) | fresh.weights(), 0)


def last_label(value):
    labels = GOOD["y"].copy()
    labels[-1, -1] = value
    return {**GOOD, "y": labels}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xs": GOOD["x"], "y": GOOD["y"]}, "no input named 'xs'. Did you mean 'x'"),
        ({"x": GOOD["x"]}, r"Missing .* y: i64\[4\]"),
        ({**GOOD, "x": GOOD["x"][:5]}, r"'x' has shape \[5, 4, 8\], and should have \[6, 4, 8\]"),
        ({**GOOD, "x": GOOD["x"][0]}, "first axis counts"),
        ({**GOOD, "y": GOOD["y"].astype(np.float32)}, "'y' must be int64.* float32"),
        ({**GOOD, "x": GOOD["x"].astype(str)}, "'x' must be float32"),
        ({**GOOD, "x": np.full((6, 4, 8), 1e300)}, "'x' must be float32"),
        ({**GOOD, "x": [[1], [1, 2]]}, "'x' cannot be read"),
        ([GOOD["x"], GOOD["y"]], "Expected a dict"),
        (last_label(8), "index 8 from 'y' in micro-batch 5 is out of range: loss .* has 8"),
        (last_label(-1), "index -1 from 'y'"),
        (last_label(2**32), "index 4294967296"),
    ],
)
@pytest.mark.sampled
def test_a_refused_run_changes_nothing(feeds, message, backend):
    with training(backend=backend) as session:
        with pytest.raises(sl.Error, match=message):
            session.run(feeds)
        assert_as_new(session, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_that_depends_on_weights_is_checked_as_it_is_used(backend):
    b = sl.Builder()
    table = b.weight("table", normal(5, 600))
    with b.place(stage=0):
        indices = (b.input("x", "float32", [600]) * b.weight("scale", np.float32(1))).astype("int64")
    with b.place(stage=1):
        rows = b.op.Gather(table, indices, name="lookup")
    with b.place(stage=2):
        model = b.model({"loss": rows.mean()})
    for devices in (None, 1):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), backend=backend, devices=devices) as session:
            with pytest.raises(sl.Error, match=r"On device \d: lookup .*77"):
                session.run({"x": np.r_[np.zeros(599), 77]})
            assert_all_close({"table": session.weights()["table"]}, {"table": normal(5, 600)}, 0)
            assert session.run({"x": np.ones(600)})["loss"] == pytest.approx(normal(5, 600)[1].mean(), 1e-4)


@pytest.mark.parametrize("device", range(3))
@pytest.mark.parametrize("phase", [Phase.FORWARD, Phase.BACKWARD])
def test_a_failing_worker_stops_the_others(monkeypatch, device, phase):
    replay = Worker.replay

    def failing(worker, instructions, *rest):
        for instruction in instructions:
            here = isinstance(instruction, Run) and (instruction.program.phase, instruction.micro) == (phase, 1)
            if here and worker.number == device:
                raise OSError("the cable fell out")
            replay(worker, [instruction], *rest)

    with training() as session:
        with monkeypatch.context() as patch:
            patch.setattr(Worker, "replay", failing)
            with pytest.raises(sl.Error, match=f"Device {device} failed with OSError: the cable fell out"):
                session.run(GOOD)
        assert_as_new(session)


@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("delay", [0.05, 0.083, 0.121])
def test_ctrl_c_stops_at_a_whole_update(delay):
    with training(batches_per_step=20_000) as session:
        feeds = mlp_feeds(40_000)

        def interrupt():
            while not session.step:
                threading.Event().wait(0.01)
            threading.Event().wait(delay)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            session.run(feeds)
    with training(batches_per_step=session.step) as whole:
        whole.run({name: array[: 2 * session.step] for name, array in feeds.items()})
        assert_all_close(session.weights(), whole.weights(), 0)


def test_operators_without_a_gradient_are_listed_together():
    b = sl.Builder()
    x = b.input("x", "float32", [40, 40])
    y = b.op.Det(b.op.Hardmax(x @ b.weight("w", normal(40, 40)), name="pick"), name="volume")
    harmless = b.op.Hardmax(x).sum()  # no weight lies before it
    with pytest.raises(sl.Error, match=r"no gradient:\s+Det, where .* rows: 'volume'\s+Hardmax: 'pick'\s+Replace"):
        sl.Session(b.model({"loss": y + harmless}), loss="loss", optimizer=sl.optim.SGD())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": None}, "needs loss="),
        ({"loss": "los"}, "Did you mean 'loss'"),
        ({"loss": "logits"}, r"f32\[4,8\], but must be a float scalar"),
        ({"outputs": ["logit"]}, "Did you mean 'logits'"),
        ({"outputs": {"loss": "mean"}}, "mode of 'loss'"),
        ({"outputs": [sl.grad("y")]}, "only floats have gradients"),
        ({"trainable": ["head*"]}, "'head\\*' matches none"),
        ({"trainable": 3}, "a name or a list"),
        ({"trainable": []}, "any trainable weight"),
        ({"schedule": "fifo"}, "schedule named 'fifo'"),
        ({"backend": "ipu"}, "backend named 'ipu'"),
        ({"reduction": "max"}, "reduction named 'max'"),
        ({"accumulation": 0}, "accumulation must be"),
        ({"devices": 1.5}, "devices must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sl.Error, match=message):
        training(**options)


def test_bad_models(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(mlp().SerializeToString()[:-20])
    looped, dangling, alien = mlp(), mlp(), mlp()
    looped.graph.node[0].input[0], dangling.graph.node[0].input[0] = "logits", "ghost"
    alien.graph.node[0].domain = "com.example"
    for model, message in [
        (tmp_path / "absent.onnx", "Cannot read .*absent.onnx"),
        (tmp_path / "cut.onnx", "cut.onnx is not an ONNX model"),
        (onnx.ModelProto(), "has outputs"),
        (looped, "cycle"),
        (dangling, "reads 'ghost'"),
        (alien, "com.example.MatMul"),
    ]:
        with pytest.raises(sl.Error, match=message):
            sl.Session(model)


def test_a_named_size_must_agree_between_feeds():
    with pytest.raises(sl.Error, match="'n' is 3 in 'x' but 2 in 'y'"):
        sl.Session(mlp(batch="n")).run({"x": normal(3, 8), "y": [0, 1]})


def test_set_weights_is_all_or_nothing():
    with training() as session:
        with pytest.raises(sl.Error, match=r"'bias' has shape \[8\], not \[1\]"):
            session.set_weights({"tied": np.zeros((8, 8)), "bias": [0.0]})
        assert_as_new(session)


def test_a_closed_session_refuses_to_run_and_leaves_no_threads():
    before = set(threading.enumerate())
    with training() as session:
        session.run(GOOD)
    assert set(threading.enumerate()) <= before
    with pytest.raises(sl.Error, match="closed"):
        session.run(GOOD)


def test_two_threads_take_turns():
    with training() as shared, training() as alone:
        threads = [threading.Thread(target=shared.run, args=[GOOD]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
            alone.run(GOOD)
        assert_all_close(shared.weights(), alone.weights(), 0)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_thousand_sessions_leave_no_thread_or_file_open():
    def held():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    b = sl.Builder()
    model = b.model({"loss": b.weight("w", normal(1)).sum()})
    counts = []
    for _ in range(1000):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD()) as session:
            session.run({})
        counts.append(held())
    assert all(last <= first + 2 for first, last in zip(counts[10], counts[-1], strict=True))


@pytest.mark.parametrize("write", ["save", "export", "export beside"])
def test_a_full_disk_leaves_what_was_there(write, tmp_path):
    """A limit on the size of files stops a write part of the way through, as a full disk does."""

    def content():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    with sl.Session(chain([64, 64]), loss="loss", optimizer=sl.optim.Adam()) as session:
        call = session.save if write == "save" else functools.partial(session.export, external_data="beside" in write)
        call(tmp_path / "out")
        before, limit = content(), resource.getrlimit(resource.RLIMIT_FSIZE)
        session.run({"x": normal(16, 64)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limit[1]))
        try:
            with pytest.raises(sl.Error, match="Cannot write .*too large"):
                call(tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        assert content() == before
        call(tmp_path / "out")
        assert content() != before


@pytest.mark.parametrize(
    "given",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int32),
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2],
        np.asfortranarray,
        np.ma.asarray,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x.T.copy()).T,
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: torch.tensor(x, dtype=torch.float16),
        lambda x: torch.tensor(-1j * x).conj().imag,
    ],
)
def test_arrays_are_taken_as_people_have_them(given):
    x, b = np.arange(6, dtype=np.float32).reshape(2, 3), sl.Builder()
    y = b.input("x", "float32", [2, 3]) + b.weight("w", 0 * x) + b.constant(given(x), "float32")
    with sl.Session(b.model({"y": y})) as session:
        session.set_weights({"w": given(x)})
        assert session.run({"x": given(x)})["y"].tolist() == (3 * x).tolist()


def test_a_masked_element_is_no_number():
    with pytest.raises(sl.Error, match="'x' cannot be read .* masked"):
        training().run({**GOOD, "x": np.ma.masked_less(GOOD["x"], 0)})


def test_records_are_no_numbers():
    with pytest.raises(sl.Error, match="'x' must be float32"):
        training().run({**GOOD, "x": np.zeros((6, 4, 8), "f4,f4")})


def test_an_export_replaces_neither_a_pipe_nor_a_strangers_data(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.onnx.data").write_text("mine")
    with sl.Session(chain([64, 64])) as session:
        with pytest.raises(sl.Error, match="not the name of an ordinary file"):
            session.export(tmp_path / "pipe")
        session.export(tmp_path / "m.onnx", external_data=True)
        assert_all_close(sl.Session(tmp_path / "m.onnx").weights(), session.weights(), 0)
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / "m.onnx.data").read_text() == "mine"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
@pytest.mark.slow
def test_a_command_whose_output_cannot_be_written_says_so_once(tmp_path):
    onnx.save(mlp(), tmp_path / "é.onnx")
    command = [sys.executable, "-m", "stageline", "inspect", tmp_path / "é.onnx"]
    with open("/dev/full", "w") as full:
        environment = os.environ | {"PYTHONIOENCODING": "ascii"}
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error:") and "No space left" in line
