"""When a run goes wrong it says so, and what was there before is still there."""

import errno
import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from bert.corpora import flags, write_corpus, write_squad
from data.tensorflow_files import described, node

import stageline as sl
from stageline.cli import main
from stageline.models import bert
from stageline.models.bert.config import weight_shapes
from stageline.models.bert.data import Dataset
from stageline.train import display
from stageline.train.run_folder import checkpoints_in

TINY = {"layers": 1, "hidden_size": 8, "heads": 2, "sequence_length": 16, "batch_size": 1, "accumulation": 1}
TINY |= {"backend": "onnxruntime", "output": "run"}
RANDOM = TINY | {"generated_data": True, "vocab_size": 20}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept():
    return [int(path.name[-8:]) for path in checkpoints_in(Path("run"))]


def test_a_full_disk_leaves_the_last_checkpoint_to_resume_from(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Filling(bert.Listener):
        def updated(self, step, numbers):
            if step == 3:
                disk.setattr(os, "fsync", full)

    with monkeypatch.context() as disk, pytest.raises(sl.Error, match="No space.*step-00000002 is kept, and --resume"):
        bert.pretrain(steps=4, steps_per_save=2, keep=1, listener=Filling(), **RANDOM)
    assert kept() == [2] and not list(Path("run").rglob("*.partial"))
    assert list(bert.pretrain(resume=True, output="run").updates) == [3, 4]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [3, 6])
def test_weights_that_have_diverged_replace_no_checkpoint(steps):
    with pytest.raises(sl.Error, match="diverged.*step-00000002 is kept"):
        bert.pretrain(steps=steps, steps_per_save=1, keep=1, lr_schedule_by_step="0:1e-3 2:1e300", **RANDOM)
    assert kept() == [2] and not Path("run/model.onnx").exists()
    assert all(np.isfinite(weight).all() for weight in bert.load("run").weights.values())


def test_damage_far_into_the_data_saves_the_updates_before_it(monkeypatch):
    whole = Dataset.rows

    def rows(data, start, count):
        if start == 3:
            raise sl.Error("A row is corrupt.")
        return whole(data, start, count)

    monkeypatch.setattr(Dataset, "rows", rows)
    with pytest.raises(sl.Error, match="A row is corrupt. The checkpoint .*step-00000003 is kept"):
        bert.pretrain(steps=9, **RANDOM)
    assert kept() == [3]


@pytest.mark.parametrize("name", ["settings.json", "tokenizer_config.json", "predictions.json"])
def test_someone_elses_file_is_not_replaced(name):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    with pytest.raises(sl.Error, match=f"holds a {name}, which the run would replace"):
        bert.squad(write_squad(Path("q.json"), 4), steps=1, **TINY)
    assert Path("run", name).read_text() == '{"mine": 1}'


def test_questions_of_two_files_cannot_share_an_id():
    files = [write_squad(Path(name), 2) for name in ("a.json", "b.json")]
    with pytest.raises(sl.Error, match="with the id 'q0'"):
        bert.squad(files[0], validation_files=files, **TINY)


def test_squad_on_generated_data_shows_its_schedule_and_is_not_exported_over(capsys):
    assert (
        main(["bert", "squad", *flags(RANDOM), "--steps", "2", "--lr-schedule-by-step", "0:0.5", "1:0.25", "9:1"]) == 0
    )
    assert "adamw at 0.5, scheduled to end at 0.25\n" in capsys.readouterr().out
    with pytest.raises(sl.Error, match="would replace one of the inputs"):
        bert.export("run/model.onnx", "run/model.onnx")
    assert bert.load("run/model.onnx").heads == {"squad"}


@pytest.mark.parametrize(("flag", "module"), [("--tensorboard", "tensorboardX"), ("--wandb", "wandb")])
def test_a_missing_logger_is_named_with_its_install_command(monkeypatch, capsys, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["bert", "pretrain", *flags(RANDOM), flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert module in line and "pip install" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bert pretrain --generated-data --hidden-size 1e8 --heads 1 --vocab-size 9", "beyond this machine's memory"),
        ("bert pretrain --generated-data --batch-size 1e12 --vocab-size 9", "beyond this machine's memory"),
        ("bert pretrain --generated-data --vocab-size 1e12", "beyond this machine's memory"),
        ("bert pretrain --generated-data --length-histogram a.txt", "a.txt, line 1: a count must be a number"),
        ("bert pretrain a.txt --steps 1e30", "at most 2^40"),
        ("bert pretrain a.txt --epochs 1e308", "more than 2^40 updates"),
        ("bert pretrain a.txt --devices 1e9 --layer-offset 1", "3 devices at most"),
        ("bert pretrain a.txt -o a\0b", "must be a name or path"),
        ("bert pretrain a.txt -o " + "x" * 300, "name too long"),
        ("bert pretrain \x1b[2J[bold]", r"'\x1b[2J[bold]'"),
        ("bert prepare a.txt -o z --vocab \x1b]0;title\x07", r"\x1b]0;title\x07"),
        ("gpt pretrain a.txt --vocab-size 1e11", "at most 4,194,304 tokens"),
        ("demo --steps 0", "at least 1"),
    ],
    ids=range(13),
)
def test_a_mistake_gives_one_printable_line(capsys, words, message):
    write_corpus(Path("a.txt"), 5)
    assert main(words.split(" ")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and line.isprintable() and not list(Path().glob("runs/*"))


def test_a_small_graph_cannot_claim_weights_beyond_memory():
    config = bert.Config(layers=20, hidden_size=1 << 18, heads=16)
    shapes = weight_shapes(config).items()
    Path("g.pb").write_bytes(b"".join(node(name, "Const", tensor=described("float32", x)) for name, x in shapes))
    with pytest.raises(sl.Error, match="The weights of .*g.pb would take .* beyond this machine's memory"):
        bert.load("g.pb", config)


def test_what_is_shown_is_plain_text_in_the_terminals_own_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "latin-1"))
    display.Display().on_message("[red]é北\x1b[2J")
    assert shown.getvalue() == b"[red]\xe9\\u5317\\x1b[2J\n"


def test_a_log_on_a_full_disk_gives_one_line(monkeypatch, capsys):
    class Full(io.StringIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(sys, "stdout", Full())
    assert main(["bert", "pretrain", "--dry-run"]) == 1
    assert capsys.readouterr().err == "error: Cannot write to standard output: No space left on device.\n"
