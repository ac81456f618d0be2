"""Each example checks its own result, and says so."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(name, *arguments):
    command = [sys.executable, "-m", "stageline.compat", f"examples/popart_{name}.py", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("load_tensorflow", ["bert_model.ckpt: the logits agree", "frozen_model.pb: the logits agree"]),
        ("pipeline", ["Stage 2 on IPU 2", "Stage 3 on IPU 0", "The logits agree"]),
        ("packed_pretraining", ["The first losses agree", "holds the trained weights"]),
        ("warmup", ["the weights agree", "compiled once", "95% interval"]),
    ],
)
def test_example(name, lines):
    output = output_of(name)
    assert [line for line in lines if line not in output] == []


@pytest.mark.slow
def test_a_file_that_tensorflow_wrote(shared):
    assert "the logits agree" in output_of("load_tensorflow", shared("tf_bert/frozen/frozen_model.pb"))
