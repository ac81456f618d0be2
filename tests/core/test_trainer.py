"""Stopping, resuming and judging a run, through `fit` and `stageline train`. The oracle is a run that never stopped."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime

import stageline as sl
from stageline.cli import main
from stageline.runtime.checkpoint import FILE
from stageline.train.fine_tuning import training
from stageline.train.run_folder import checkpoints_in

pytestmark = pytest.mark.timeout(120)

X = normal(42, 4)
DATA = {"x": X, "labels": X[:, :3].argmax(1)}
# Its labels are right for a third of the examples, so its loss falls at first and then rises.
HELD_OUT = {"x": X, "labels": np.where(np.arange(42) % 3, 0, DATA["labels"])}


def network():
    b = sl.Builder()
    hidden = sl.layers.dropout(sl.layers.dense(b.input("x", "float32", ["n", 4]), 16, "tanh"), 0.2)
    return b.model({"y": sl.layers.dense(hidden, 3)})


def opened():
    return sl.Session(sl.with_loss(network(), "cross_entropy"), loss="loss", optimizer=sl.optim.AdamW(0.01))


def fitted(data=DATA, **options):
    with opened() as session:
        history = session.fit(data, **{"epochs": 3, "batch_size": 8, "progress": False} | options)
        return session.weights(), history


class At(sl.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_update(self, session, logs):
        return session.step == self.step and self.action()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.savez("data.npz", **DATA)
    np.savez("held.npz", **HELD_OUT)


@pytest.mark.parametrize("step", [1, 6, 8, 18])
@pytest.mark.parametrize("how", ["callback", "signal", "steps"])
@pytest.mark.parametrize("form", ["arrays", "list"])
@pytest.mark.sampled
def test_fit_resumes_inside_an_epoch(form, how, step):
    data = DATA if form == "arrays" else [{name: x[n : n + 8] for name, x in DATA.items()} for n in range(0, 42, 8)]
    options = {"checkpoints": "run", "validation": HELD_OUT}
    expected, whole = fitted(data, validation=HELD_OUT)
    if how == "signal":
        with pytest.raises(KeyboardInterrupt):
            fitted(data, callbacks=[At(step, lambda: signal.raise_signal(signal.SIGINT))], **options)
    else:
        fitted(data, **{"steps": step} if how == "steps" else {"callbacks": [At(step, lambda: True)]}, **options)
    assert checkpoints_in(Path("run"))[-1].name == f"step-{step:08}"
    weights, history = fitted(data, resume=True, **options)
    assert_all_close(weights, expected, 0)
    for name in ("epoch", "step", "loss", "validation_loss"):
        assert_close([logs[name] for logs in history], [logs[name] for logs in whole])


def test_another_batch_size_goes_on_with_the_examples_that_are_left():
    class Sums(sl.Callback):
        def on_update(self, session, logs):
            sums.append(logs["loss"])

    b, sums = sl.Builder(), []
    model = b.model({"loss": (b.input("x", "float32", ["n"]) * b.weight("w", np.float32(1))).sum()})
    for options in ({"batch_size": 4, "steps": 2}, {"batch_size": 3}):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.0)) as session:
            session.fit(2.0 ** np.arange(15), epochs=1, checkpoints="run", resume=True, callbacks=[Sums()], **options)
    assert [int(x).bit_count() for x in sums] == [4, 4, 3, 3, 1] and sum(sums) == 2**15 - 1


def test_an_iterator_that_steps_ended_is_not_skipped_into():
    for calls in (1, 2):
        _, history = fitted(iter([DATA] * 2), epochs=None, steps=2 * calls, checkpoints="run", resume=True)
    assert [logs["step"] for logs in history] == [2, 4]


def test_a_checkpoint_does_not_grow_with_the_epochs():
    sizes = []
    for epochs in (3, 60):
        assert len(fitted(epochs=epochs, batch_size=42, checkpoints="run", resume=True)[1]) == epochs
        sizes.append((checkpoints_in(Path("run"))[-1] / FILE).stat().st_size)
    assert sizes[1] < sizes[0] + 64


def test_a_generator_may_refill_one_buffer_and_call_the_session():
    def batches(session):
        buffer = {name: x[:6].copy() for name, x in DATA.items()}
        for start in range(0, 42, 6):
            assert session.predict(X[:2])["y"].shape == (2, 3)
            for name, x in DATA.items():
                buffer[name][:] = x[start : start + 6]
            yield buffer

    with opened() as session:
        session.fit(batches(session), progress=False)
        assert_all_close(session.weights(), fitted(epochs=1, batch_size=6, shuffle=False)[0], 0)
        assert_all_close(session.evaluate(batches(session)), session.evaluate(DATA))


def test_a_data_loaders_workers_end_well():
    class Loader(torch.utils.data.DataLoader):
        def __iter__(self):
            workers.extend((batches := super().__iter__())._workers)
            return batches

    workers = []
    loader = Loader(torch.utils.data.TensorDataset(*map(torch.tensor, DATA.values())), 16, num_workers=1)
    fitted(loader, epochs=1, validation=loader)
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize("how", ["callback", "steps"])
@pytest.mark.sampled
def test_it_stops_early_and_goes_back_to_the_best_weights_however_often_it_was_stopped(how):
    losses = [logs["validation_loss"] for logs in fitted(epochs=12, validation=HELD_OUT)[1]]
    best = 1 + int(np.argmin(losses))
    assert 1 < best < 9
    options = {"epochs": 12, "validation": HELD_OUT, "patience": 3, "keep_best": True}
    assert_all_close(fitted(**options)[0], fitted(epochs=best)[0], 0)
    options |= {"checkpoints": "run", "resume": True}
    for stop in (2, 6 * best - 1, 6 * best, 6 * best + 1, 6 * best + 2, 6 * best + 3):
        fitted(**{"steps": stop} if how == "steps" else {"callbacks": [At(stop, lambda: True)]}, **options)
    for _ in range(2):  # a run that has given up stays so
        weights, history = fitted(**options)
        assert len(history) == best + 3
        assert_all_close(weights, fitted(epochs=best)[0], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "give held-out data"),
        ({"patience": 0, "validation": DATA}, "patience must be"),
        ({"keep_best": True, "validation": DATA, "monitor": "accuracy"}, "score to monitor.*accuracy"),
        ({"keep_best": True, "validation": DATA, "monitor": "auc"}, "'max:auc' or 'min:auc'"),
        ({"tensorboard": True}, "name the folder"),
    ],
)
def test_mistakes_are_named_before_any_update(options, message):
    with opened() as session:
        with pytest.raises(sl.Error, match=message):
            session.fit(DATA, **options)
        assert session.step == 0


def test_the_last_weights_stay_if_an_epoch_that_was_cut_short_is_the_best():
    options = {"validation": DATA, "steps": 9}
    assert_all_close(fitted(keep_best=True, **options)[0], fitted(**options)[0], 0)


def test_any_error_in_the_data_saves_the_updates_so_far():
    def batches():
        yield from [DATA] * 4
        raise ValueError("unreadable")

    with pytest.raises(ValueError, match="unreadable"):
        fitted(batches(), epochs=1, checkpoints="run")
    assert [path.name for path in checkpoints_in(Path("run"))] == ["step-00000004"]


def test_a_programs_own_handler_is_left_alone():
    caught, before = [], signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    try:
        assert len(fitted(checkpoints="run", callbacks=[At(3, terminate)])[1]) == 3
    finally:
        signal.signal(signal.SIGTERM, before)
    assert caught == [signal.SIGTERM]


STALLING = """
import os, signal, threading, numpy as np, stageline as sl
def batches():
    yield from [dict(np.load("data.npz"))] * 2
    threading.Event().wait()
class Later(sl.Callback):
    def on_update(self, session, logs):
        if session.step == 2:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
session = sl.Session(sl.with_loss("model.onnx", "cross_entropy"), loss="loss", optimizer=sl.optim.SGD())
session.fit(batches(), checkpoints="run", callbacks=[Later()])
"""


@pytest.mark.slow
def test_sigterm_saves_and_ends_a_process_whose_data_has_stalled():
    assert subprocess.run([sys.executable, "-c", STALLING], timeout=100).returncode == -signal.SIGTERM
    assert [path.name for path in checkpoints_in(Path("run"))] == ["step-00000002"]


def test_fit_logs_to_tensorboard():
    fitted(checkpoints="run", validation=HELD_OUT, tensorboard=True)
    events = b"".join(path.read_bytes() for path in Path("run/tensorboard").iterdir())
    assert b"train/loss" in events and b"validation/loss" in events


def train(flags=""):
    return main(f"train model.onnx data.npz --batch-size 8 --lr 0.01 {flags}".split())


def tuned(path="model.tuned.onnx"):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.fixture
def stopped(monkeypatch):
    """Runs the command until SIGTERM ends it after 8 updates."""

    def run(flags=""):
        with monkeypatch.context() as patch:
            patch.setattr(training._Recorder, "on_update", lambda _, *rest: At(8, terminate).on_update(*rest))
            assert train(flags) == 128 + signal.SIGTERM

    return run


def test_the_same_command_goes_on_after_a_signal_and_leaves_no_folder(stopped, capsys):
    stopped()
    assert "Stopped, and saved" in capsys.readouterr().out and not Path("model.tuned.onnx").exists()
    assert train() == 0 == train("-o whole.onnx")
    assert_all_close(tuned(), tuned("whole.onnx"), 0)
    assert "Resuming from" in capsys.readouterr().out and not Path("model.tuned.onnx.run").exists()


def test_other_settings_start_again_unless_it_is_told_to_resume(stopped, capsys):
    stopped()
    assert train("--epochs 2") == 0 == train("--epochs 2 -o whole.onnx")
    assert "Starting again" in capsys.readouterr().out
    assert_all_close(tuned(), tuned("whole.onnx"), 0)
    stopped("--checkpoint-dir run")
    assert train("--checkpoint-dir run --epochs 4") == 1
    assert "another epochs. Go on with --resume" in capsys.readouterr().err
    assert train("--checkpoint-dir run --epochs 4 --resume") == 0
    assert checkpoints_in(Path("run"))[-1].name == "step-00000024"
    np.savez("data.npz", **HELD_OUT)
    assert train("--checkpoint-dir run --epochs 4 --resume") == 1
    assert "another data. Choose another folder" in capsys.readouterr().err


def test_a_refused_command_loses_nothing_and_a_larger_batch_trains_the_epochs_that_are_left(stopped, capsys):
    stopped("--validation held.npz --keep-best")
    assert train("--optimizer adamww") == train("--patience 2") == 1
    assert train("--validation data.npz --keep-best --resume") == 1
    assert "another validation" in capsys.readouterr().err
    assert train("--batch-size 21 --resume --checkpoint-dir model.tuned.onnx.run") == 0
    assert checkpoints_in(Path("model.tuned.onnx.run"))[-1].name == "step-00000012"  # 8, then 26 examples, then 42


@pytest.mark.slow
def test_the_command_killed_at_random_moments_writes_the_same_file():
    flags = "--epochs 500 --steps-per-save 7 --validation held.npz --keep-best --monitor max:loss"
    assert train(f"{flags} -o whole.onnx") == 0
    command = [
        sys.executable,
        "-m",
        "stageline",
        *f"train model.onnx data.npz --batch-size 8 --lr 0.01 {flags}".split(),
    ]
    random, folder = np.random.default_rng(0), Path("model.tuned.onnx.run")
    for _ in range(6):
        before = checkpoints_in(folder)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while checkpoints_in(folder) == before and process.poll() is None:
                time.sleep(0.002)
            time.sleep(random.uniform(0, 0.05))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert train(flags) == 0
    assert_all_close(tuned(), tuned("whole.onnx"), 0)


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ("--optimizer sgd --momentum 0.5", lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.5)),
        ("--optimizer rmsprop --replicas 2", lambda weights: torch.optim.RMSprop(weights, 0.01)),
        ("--optimizer adam --weight-decay 0.1 --shards 2", lambda w: torch.optim.AdamW(w, 0.01, weight_decay=0.1)),
    ],
)
def test_the_commands_optimizers_and_layouts_follow_pytorch(flags, optimizer):
    b = sl.Builder()
    onnx.save(b.model({"y": b.input("x", "float32", ["n", 4]) @ b.weight("w", normal(4, 3))}), "model.onnx")
    assert train(f"--batch-size 42 --learning-rate-function constant --max-grad-norm 0 {flags}") == 0
    optimizer = optimizer([w := torch.tensor(normal(4, 3), requires_grad=True)])
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.tensor(X) @ w, torch.tensor(DATA["labels"])).backward()
        optimizer.step()
    assert_close(tuned()["w"], w)


def test_a_trained_head_is_written_or_else_named():
    def head(b, tensors):
        scores = sl.layers.dense(tensors["y"], 3, name="head")
        return {"loss": sl.losses.cross_entropy(scores, b.input("labels", "int64", ["n"])), "logits": scores}

    onnx.save(sl.with_loss(network(), head), "model.onnx")
    assert train("--trainable head/* --lr 0.3 --epochs 20") == 0
    outputs = stock_onnxruntime("model.tuned.onnx", {"x": X})
    assert list(outputs) == ["y", "logits"] and (outputs["logits"].argmax(1) == DATA["labels"]).mean() > 0.7
    with sl.Session("model.onnx") as session, pytest.warns(UserWarning, match="without the head's weights.*head/"):
        session.export("plain.onnx")
