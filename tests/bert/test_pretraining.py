"""Whole runs: that they learn, and that stopping them at any moment loses nothing."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from bert.corpora import SMALL, flags, write_corpus
from oracles import assert_all_close, stock_onnxruntime

import stageline as sl
from stageline.cli import main
from stageline.models import bert
from stageline.runtime.checkpoint import read_checkpoint
from stageline.train.run_folder import RunFolder, checkpoints_in

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "a corpus.txt")


def saved(folder):
    """The newest checkpoint's weights and optimizer state."""
    return read_checkpoint(checkpoints_in(folder)[-1])[0]


def losses(result):
    return [numbers["loss"] for numbers in result.validations.values()]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"devices": 2}, {"packed": False, "optimizer": "lamb"}, {"mlm_loss": "sequence"}])
def test_held_out_loss_falls_and_the_model_runs_in_onnx_runtime(corpus, tmp_path, options):
    result = bert.pretrain(corpus, output=tmp_path / "run", steps=60, lr=0.01, **SMALL, **options)
    before, after = losses(result)
    assert after < before - 1
    ids = np.array([[2, 20, 30, 3]])
    feeds = {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": 0 * ids}
    source = bert.load(tmp_path / "run")
    expected = sl.Session(bert.inference_model(source.config, source.weights, heads=source.heads)).run(feeds)
    assert_all_close(stock_onnxruntime(result.model, feeds), expected)


@pytest.mark.slow
def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--seconds", "2", "-o", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    for shown in ("3 stages on 2 devices", "stashes", "packing efficiency", "accuracy", "lr", "tokens/s", "left"):
        assert shown in out
    assert "On ONNX Runtime" not in out
    before, after = (float(line.split("loss ")[1][:5]) for line in out.splitlines() if line.startswith("Held-out"))
    assert after < before
    assert len(bert.fill_mask("A [MASK] of [MASK].", tmp_path / "model.onnx", top=3)[1]) == 3


@pytest.mark.slow
def test_wikitext(shared, tmp_path):
    before, after = losses(
        bert.pretrain(shared("text/wikitext-2-valid.txt"), output=tmp_path, steps=30, lr=0.01, **SMALL)
    )
    assert after < before - 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample_text.tfrecord", "sample_text_packed.tfrecord"])
def test_real_records(shared, tmp_path, name):
    options = SMALL | {"sequence_length": None, "accumulation": 1, "held_out": 0.2}
    before, after = losses(bert.pretrain(shared(f"tfrecord/{name}"), output=tmp_path, steps=10, lr=0.01, **options))
    assert after < before


@pytest.mark.slow
def test_prepared_text_trains_as_the_text_does(corpus, tmp_path):
    assert main(["bert", "prepare", str(corpus), "-o", str(tmp_path / "shards")]) == 0
    for source, name in ((corpus, "a"), (tmp_path / "shards", "b")):
        bert.pretrain(source, output=tmp_path / name, steps=3, **SMALL)
    assert_all_close(saved(tmp_path / "a"), saved(tmp_path / "b"), 0)


@pytest.mark.slow
def test_a_run_stops_early_and_writes_its_best_model(corpus, tmp_path):
    """Watching for the highest loss makes the first validation the best."""
    options = {"steps": 40, "steps_per_validation": 4, "lr": 0.01, "lr_warmup_steps": 0, **SMALL}
    result = bert.pretrain(corpus, output=tmp_path, patience=2, keep_best=True, monitor="max:loss", **options)
    assert list(result.validations) == [0, 4, 8, 12] and checkpoints_in(tmp_path)[-1].name == "step-00000012"
    best, written = read_checkpoint(tmp_path / "best"), bert.load(result.model).weights
    assert best[1].step == 4
    assert_all_close(written, {name: best[0][name] for name in written}, 0)


def test_an_edited_corpus_is_blamed_and_not_the_steps(corpus, tmp_path):
    bert.pretrain(corpus, output=tmp_path / "run", steps=1, **SMALL)
    corpus.write_text(corpus.read_text().replace("e", "a"))
    with pytest.raises(sl.Error, match="its files changed"):
        bert.pretrain(output=tmp_path / "run", resume=True, steps=2)


class StopAt(bert.Listener):
    def __init__(self, step, number=signal.SIGINT):
        self.step, self.number = step, number

    def updated(self, step, numbers):
        if step == self.step:
            os.kill(os.getpid(), self.number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "layout", "tolerance"),
    [(signal.SIGINT, {}, 0), (signal.SIGTERM, {"devices": 3, "schedule": "gpipe"}, 1e-4)],
)
def test_a_signal_saves_and_resuming_needs_only_the_folder(corpus, tmp_path, number, layout, tolerance):
    options = {"steps": 12, "optimizer": "sgd", "lr": 0.1, "lr_schedule_by_epoch": "1:0.05", **SMALL}
    bert.pretrain(corpus, output=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt) as stopped:
        bert.pretrain(corpus, output=tmp_path / "cut", listener=StopAt(5, number), **options)
    assert stopped.value.number == number
    assert [path.name for path in checkpoints_in(tmp_path / "cut")] == ["step-00000005"]
    assert list(bert.pretrain(output=tmp_path / "cut", resume=True, **layout).updates) == list(range(6, 13))
    found, expected = (
        {k: x for k, x in saved(tmp_path / run).items() if "key/bias" not in k} for run in ("cut", "whole")
    )
    assert_all_close(found, expected, tolerance)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_where_an_undisturbed_one_does(corpus, tmp_path):
    options = SMALL | {"steps": 150, "devices": 2, "steps_per_save": 1, "keep": 2, "accumulation": 2, "lr": 0.003}
    bert.pretrain(corpus, output=tmp_path / "whole", **options)
    folder, random = tmp_path / "killed", np.random.default_rng(0)
    command = [
        sys.executable,
        "-m",
        "stageline",
        "bert",
        "pretrain",
        str(corpus),
        "-o",
        str(folder),
        "--resume",
        *flags(options),
    ]
    for attempt in range(8):
        before = checkpoints_in(folder)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while checkpoints_in(folder) == before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.05))
            while attempt % 2 and not any(folder.glob("checkpoints/.*.partial")) and process.poll() is None:
                pass  # every other kill falls in the middle of a save
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert_all_close(saved(folder), saved(tmp_path / "whole"), 0)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-00000149", "step-00000150"]
    assert (folder / "model.onnx").read_bytes() == (tmp_path / "whole" / "model.onnx").read_bytes()


def test_a_run_is_not_overwritten_shared_or_resumed_on_other_data(corpus, tmp_path):
    options = {"output": tmp_path / "run", "steps": 2, **SMALL}
    bert.pretrain(corpus, **options)
    before = (tmp_path / "run" / "settings.json").read_bytes()
    with pytest.raises(sl.Error, match="already holds a run"):
        bert.pretrain(corpus, **options)
    with pytest.raises(sl.Error, match="other data"):
        bert.pretrain(write_corpus(tmp_path / "other.txt", 99), resume=True, **options)
    with pytest.raises(sl.Error, match="hidden_size 64, but the weights have 32"):
        bert.pretrain(corpus, resume=True, **options | {"hidden_size": 64})
    held = RunFolder(tmp_path / "run")
    with pytest.raises(sl.Error, match="Another run is using"):
        bert.pretrain(corpus, resume=True, **options)
    held.close()
    assert (tmp_path / "run" / "settings.json").read_bytes() == before


def test_a_folder_with_someone_elses_model_is_left_alone(corpus, tmp_path):
    (tmp_path / "model.onnx").write_text("theirs")
    with pytest.raises(sl.Error, match="would replace"):
        bert.pretrain(corpus, output=tmp_path, steps=1, **SMALL)
    with pytest.raises(sl.Error, match="must end in .onnx"):
        bert.export(tmp_path, tmp_path / "model.safetensors")
    assert (tmp_path / "model.onnx").read_text() == "theirs"


@pytest.mark.slow
def test_resuming_keeps_the_settings_the_split_and_the_epochs(tmp_path, monkeypatch):
    (tmp_path / "text [1]").mkdir()
    monkeypatch.chdir(tmp_path / "text [1]")
    write_corpus(tmp_path / "text [1]" / "a.txt")
    (tmp_path / "config.json").write_text('{"micro_batch_size": 2, "weight_decay": 0.5, "preset": "tiny"}')
    run = {"config": tmp_path / "config.json", "output": tmp_path / "text [1]" / "run"}
    options = SMALL | {"epochs": 2, "weight_decay": 0.01, "micro_batch_size": 8}
    with pytest.raises(KeyboardInterrupt):
        bert.pretrain(["*.txt", "."], listener=StopAt(4), **run, **options)
    monkeypatch.chdir(tmp_path)
    for change in ({"num_layers": 1}, {"optimizer": "lamb"}, {"steps": 2}, {"seed": 5}):
        with pytest.raises(sl.Error, match="cannot change|already|changed \\(seed"):
            bert.pretrain(resume=True, **run, **change)
    result = bert.pretrain(resume=True, accumulation=3, **run)
    whole = bert.pretrain(tmp_path / "text [1]", config=run["config"], output=tmp_path / "whole", **options)
    assert 0 <= 4 + 3 * len(result.updates) - len(whole.updates) < 3
    assert '"weight_decay": 0.01' in (run["output"] / "settings.json").read_text()
    assert losses(bert.pretrain(resume=True, no_training=True, output=run["output"])) == losses(result)


@pytest.mark.slow
def test_stored_examples_resume_too(shared, tmp_path):
    options = SMALL | {"sequence_length": None, "accumulation": 1, "output": tmp_path}
    bert.pretrain(shared("tfrecord/sample_text.tfrecord"), steps=1, **options)
    assert list(bert.pretrain(resume=True, steps=2, output=tmp_path).updates) == [2]


@pytest.mark.slow
def test_a_vocabulary_that_does_not_fit_the_weights(corpus, tmp_path):
    for name, size in (("small", 60), ("large", 90)):
        bert.pretrain(corpus, output=tmp_path / name, steps=1, vocab_size=size, **SMALL)
    with pytest.raises(sl.Error, match="the weights have only 60"):
        bert.fill_mask("the [MASK]", tmp_path / "small", vocab_file=tmp_path / "large" / "vocab.txt")
    with pytest.warns(UserWarning, match="not the weights' own"):
        bert.fill_mask("the [MASK]", tmp_path / "large", vocab_file=tmp_path / "small" / "vocab.txt")


@pytest.mark.slow
def test_continuing_from_weights_lists_what_is_new_and_keeps_frozen_weights(corpus, tmp_path, capsys):
    bert.pretrain(corpus, output=tmp_path / "first", steps=2, **SMALL)
    source = bert.load(tmp_path / "first")
    encoder = {name: array for name, array in source.weights.items() if name.startswith("bert/")}
    bert.weights.save_huggingface(tmp_path / "hf", source.config, encoder, source.vocabulary)
    given = {"weights": tmp_path / "hf", "output": tmp_path / "second", "steps": 2, "update_embedding_dict": False}
    assert main(["bert", "pretrain", str(corpus), *flags(given), "--external-data"]) == 0
    assert "Freshly initialised: 'cls/predictions/" in capsys.readouterr().out
    after = bert.load(tmp_path / "second" / "model.onnx").weights
    assert (tmp_path / "second" / "model.onnx.data").exists()
    unchanged = [name for name in encoder if np.array_equal(after[name], encoder[name]) and "key/bias" not in name]
    assert unchanged == ["bert/embeddings/word_embeddings"]


@pytest.mark.slow
def test_a_run_that_has_diverged_stops_and_says_so(tmp_path):
    options = SMALL | {"vocab_size": 50, "steps": 500, "loss_scaling": 1e38, "accumulation": 1}
    with pytest.warns(UserWarning, match="not finite"), pytest.raises(sl.Error, match="were not finite"):
        bert.pretrain(generated_data=True, output=tmp_path, **options)
    with pytest.warns(UserWarning, match="not finite"), pytest.raises(sl.Error, match="diverged"):
        bert.pretrain(generated_data=True, output=tmp_path / "short", vocab_size=50, steps=5, lr=1e30, **SMALL)


@pytest.mark.slow
def test_tensorboard_and_offline_weights_and_biases(corpus, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    options = flags(SMALL | {"output": tmp_path / "run", "steps": 4, "steps_per_log": 2})
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | homes | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, "-m", "stageline", "bert", "pretrain", "--tensorboard", "--wandb", str(corpus), *options]
    subprocess.run(command, check=True, env=environment)
    (file,) = (tmp_path / "run" / "tensorboard").iterdir()
    content, events = file.read_bytes(), []
    while content:  # each record is a length, a checksum, the event and another checksum
        end = 12 + int.from_bytes(content[:8], "little")
        events.append(Event.FromString(content[12:end]))
        content = content[end + 4 :]
    logged = [
        (value.tag, event.step) for event in events for value in event.summary.value if value.tag.endswith("/loss")
    ]
    assert logged == [("validation/loss", 0), ("train/loss", 2), ("train/loss", 4), ("validation/loss", 4)]
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert b"train/mlm_accuracy" in record.read_bytes()


@pytest.mark.slow
def test_the_warm_up_test_never_recompiles(capsys):
    result = bert.warmup(5, config=bert.Config(vocab_size=50, hidden_size=16, layers=1, heads=2))
    assert (result.compiles, len(result.fixed), len(result.changing)) == (1, 5, 5)
    assert main(["bert", "warmup", "--steps", "2"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("first step", "recompiles 0", "mean", "p50", "p99", "overhead"))
    assert out.index("Compiling") < out.index("1/2 pairs of steps") < out.index("2/2 pairs") < out.index("first step")
