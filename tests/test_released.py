"""What a release stored, and the names that it offered, stay for good. The files in released/ are never rewritten."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import assert_all_close, torch_mlp

import stageline as sl

FIRST = Path(__file__).parent / "released" / "0.1.0"


def test_the_first_model_and_checkpoint_go_on_as_pytorch_does():
    """The model is `oracles.mlp` in three stages, and the checkpoint is from after two of these three updates."""
    story = json.loads((FIRST / "run.json").read_text())
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in story["initial"].items()}
    optimizer = torch.optim.AdamW(weights.values(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        torch_mlp(weights, np.float32(story["feeds"]["x"]), story["feeds"]["y"])["loss"].backward()
        optimizer.step()
    with sl.Session(FIRST / "annotated.onnx", loss="loss", optimizer=sl.optim.AdamW(0.05)) as session:
        assert session.restore(FIRST / "checkpoint") == {"note": "déjà vu"}
        assert (session.step, session.seed, len(session.report().devices)) == (2, 7, 3)
        session.run(story["feeds"])
        assert_all_close(session.weights(), weights)


def test_a_newer_checkpoint_is_refused_by_its_format(tmp_path):
    content = (FIRST / "checkpoint" / "checkpoint.safetensors").read_bytes()
    (tmp_path / "checkpoint.safetensors").write_bytes(content.replace(b'format\\": 1', b'format\\": 9'))
    with pytest.raises(sl.Error, match="checkpoint format 9, and this release reads 1"):
        sl.Session(FIRST / "annotated.onnx").restore(tmp_path)


@pytest.mark.parametrize(("module", "names"), json.loads((FIRST / "names.json").read_text()).items())
def test_no_public_name_has_gone(module, names):
    imported = importlib.import_module(module)
    assert set(names) <= set(imported.__all__) and all(hasattr(imported, name) for name in names)
