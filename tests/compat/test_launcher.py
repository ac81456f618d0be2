"""`python -m stageline.compat`, and the adapters on a machine that lacks PyTorch."""

import subprocess
import sys
from pathlib import Path

import pytest

import stageline as sl
from stageline.compat.__main__ import main


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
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
