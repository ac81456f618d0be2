"""As a stranger gets it: in an empty environment, away from the checkout, with no extras."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["stageline", "LICENSE", "README.md", "pyproject.toml", "setup.cfg"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command, fails=False, **changes):
        inherited = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "CC")}
        result = subprocess.run(command, cwd=tmp_path, env=inherited | changes, capture_output=True, text=True)
        assert bool(result.returncode) == fails and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stdout + result.stderr

    source, tools = tmp_path / "source", tmp_path / "environment" / "bin"
    shutil.copytree(
        ROOT, source, ignore=lambda at, names: set(names) - set(SOURCES) if at == str(ROOT) else ["__pycache__"]
    )
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        run(*git, *arguments)
    run(sys.executable, "-m", "venv", tools.parent)
    pip, demo = [tools / "python", "-m", "pip"], [tools / "stageline", "demo", "--seconds", "1"]

    run(*pip, "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {str(x.relative_to(source)) for x in (source / "stageline").rglob("*") if x.is_file()}
    assert "stageline/py.typed" in shipped and shipped <= set(zipfile.ZipFile(wheel).namelist())
    run(*pip, "install", "--no-compile", wheel)
    said = run(*demo)
    assert "loss" in said and "C compiler" not in said
    said = run(*demo, PATH=str(tools))
    assert "loss" in said and "no working C compiler" in said
    run(*pip, "install", "--no-compile", f"{wheel}[compiler]")
    said = run(*demo, PATH=str(tools))
    assert "loss" in said and "C compiler" not in said

    (tmp_path / "program.py").write_text("import popart, poptorch")
    assert "'stageline[torch]'" in run(tools / "python", "-m", "stageline.compat", "program.py", fails=True)
    assert "'stageline[torch]'" in run(tools / "stageline", "plan", "bert-tiny", "--backend", "torch", fails=True)
    assert "'stageline[mpi]'" in run(*demo, fails=True, PMI_SIZE="2", PMI_RANK="0")

    run(*pip, "uninstall", "--yes", "stageline")
    run(*pip, "install", source.as_uri().replace("file:", "git+file:"))
    assert "loss" in run(*demo)
