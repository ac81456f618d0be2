import json

import numpy as np
import pytest
import torch
from data.wire import mutations
from safetensors.torch import save_file

from stageline import Error
from stageline.data.formats.safetensors import read_safetensors

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture
def path(tmp_path):
    tensors = {str(dtype): torch.tensor([[0.5, -2, 3]]).to(dtype) for dtype in [*FLOATS, torch.int64]}
    save_file(tensors, tmp_path / "m.safetensors", metadata={"format": "pt"})
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_type(path, dtype):
    assert read_safetensors(path)[str(dtype)].astype(np.float32).tolist() == [[0.5, -2, 3]]


def test_truncation_gives_the_offset(path):
    content = path.read_bytes()
    for size, offset in [(3, 0), (40, 8), (len(content) - 1, len(content) - 1)]:
        path.write_bytes(content[:size])
        with pytest.raises(Error, match=f"m.safetensors, offset {offset}: .*truncated"):
            read_safetensors(path)


def test_damage_is_never_a_crash(path):
    refused = 0
    for content in mutations(path.read_bytes(), 400):
        path.write_bytes(content)
        try:
            dict(read_safetensors(path))
        except Error as error:
            assert "m.safetensors" in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("shard", ["../m.safetensors", "/m.safetensors", "..", "\ud800", 3])
def test_shards_stay_in_their_folder(path, shard):
    index = path.with_name("m.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(Error, match="not a file in its own folder"):
        read_safetensors(index)
