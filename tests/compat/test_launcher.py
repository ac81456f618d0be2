"""`python -m stageline.compat`, and the adapters on a machine that lacks PyTorch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import stageline as sl
from stageline.compat import __main__ as launcher
from stageline.compat.__main__ import main


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(launcher, "prepare_launch", lambda: None)  # it changes the process for good
    Path("refused é.py").write_text("from stageline.compat import popart\n\npopart.DataFlow(0)\n")
    Path("faulty.py").write_text("import absent_module\n")
    Path("unfinished.py").write_text("x = (\n")
    Path("model.onnx").write_bytes(b"\x08\x00\xff")
    Path("folder").mkdir()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["refused é.py", "--debug"], 1, "refused é.py, line 3: 'Batches per step' must be"),
        (["absent.py"], 2, "no file 'absent.py'"),
        (["folder"], 2, "can't find '__main__'"),
        (["model.onnx"], 2, "Cannot run 'model.onnx'"),
        (["unfinished.py"], 2, "line 1"),
        (["-m", "json.absent"], 2, "No module named json.absent"),
        (["-m", ".relative"], 2, "Cannot run '.relative'"),
    ],
)
def test_a_mistake_gets_one_message(words, status, message, capsys):
    assert main(words) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_traceback_is_for_debugging_and_for_the_programs_own_faults():
    with pytest.raises(sl.Error, match="Batches per step"):
        main(["--debug", "refused é.py"])
    with pytest.raises(ModuleNotFoundError, match="absent_module"):
        main(["faulty.py"])


@pytest.mark.slow
def test_only_the_pytorch_adapters_need_the_extra():
    Path("bare.py").write_text(
        "import sys\n"
        "sys.modules.update(torch=None, onnxscript=None)\n"
        "import popart.bert, stageline.compat.onnx_backend\n"
        "try:\n"
        "    import stageline.compat.pytorch\n"
        "except ImportError as error:\n"
        "    print(error)\n"
        "import poptorch\n"
    )
    run = subprocess.run([sys.executable, "-m", "stageline.compat", "bare.py"], capture_output=True, text=True)
    advice = "needs torch and onnxscript: pip install 'stageline[torch]'.\n"
    assert run.stdout == f"Importing PyTorch modules {advice}"
    assert (run.returncode, run.stderr) == (1, f"error: bare.py, line 8: PopTorch's interface {advice}")


def test_advice_follows_popart_s_own_words(capsys):
    Path("advised.py").write_text("from stageline.compat import popart\npopart.Builder('absent.onnx')\n")
    assert main(["advised.py"]) == 1
    first, *_, last = capsys.readouterr().err.splitlines()
    assert "line 2: Failed to load a ModelProto" in first and "absent.onnx" in last


def launched(text, *flags):
    """What the program prints, and the launcher's notes."""
    Path("program.py").write_text(textwrap.dedent(text))
    paths = filter(None, [str(Path(sl.__file__).parents[1]), os.getenv("PYTHONPATH")])
    command = [sys.executable, "-m", "stageline.compat", *flags, "program.py"]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(command, capture_output=True, text=True, env=settings, timeout=100)
    assert run.returncode == 0, run.stderr
    return run.stdout, [line for line in run.stderr.splitlines() if line.startswith("note: ")]


@pytest.mark.slow
def test_old_names_are_restored_with_a_note_for_each():
    printed, notes = launched("""
        import collections, typing
        import numpy as np

        class Config(typing.NamedTuple):
            size: int = 1

        print(np.float(2), np.float(3), np.product([2, 3]), Config._field_types, isinstance({}, collections.Mapping))
        print(hasattr(np, "never_was"))
    """)
    assert printed == "2.0 3.0 6 {'size': <class 'int'>} True\nFalse\n"
    names = ["numpy.float", "numpy.product", "NamedTuple._field_types", "collections.Mapping"]
    assert [note.split()[1] for note in notes] == names


@pytest.mark.slow
def test_custom_ops_need_not_be_built_but_other_libraries_must_be_there():
    printed, notes = launched("""
        import ctypes
        from examples_utils import load_lib

        load_lib("custom_ops/custom_ops.cpp")
        ctypes.cdll.LoadLibrary("./custom_ops.so")
        try:
            ctypes.cdll.LoadLibrary("./other.so")
        except OSError:
            print("absent")
    """)
    assert printed == "absent\n" and [note.split()[1] for note in notes] == ["custom_ops.cpp", "custom_ops.so"]


@pytest.mark.parametrize(("flags", "module"), [([], "bert_model"), (["--our-bert"], "stageline.compat.popart.bert")])
@pytest.mark.slow
def test_our_bert_replaces_the_program_s_only_when_asked(flags, module):
    Path("bert_model.py").write_text("class Bert: pass\n")
    assert launched("from bert_model import Bert\nprint(Bert.__module__)", *flags)[0].startswith(module)


@pytest.mark.slow
def test_a_child_process_imports_popart_too():
    printed, _ = launched("""
        import subprocess, sys

        child = "import popart, numpy; print(popart.DataFlow(3).batchesPerStep(), numpy.int(2.5))"
        subprocess.run([sys.executable, "-c", child], check=True)
    """)
    assert printed == "3 2\n"
