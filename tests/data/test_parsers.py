"""Whatever a binary file holds, its reader gives a value or an Error. tools/fuzz.py searches much further."""

import json
import random
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from data.parsers import TARGETS
from data.wire import mutations

from stageline import Error

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
EXTREMES = (b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\xff" * 9 + b"\1")


@pytest.mark.parametrize("name", TARGETS)
def test_damage_behind_the_checksums_gives_a_value_or_an_error(tmp_path, name):
    target, rng, refused = TARGETS[name], random.Random(0), []
    valid = [seed for seed in target.seeds(tmp_path) if seed[0]]
    for seed in valid:
        target.run(tmp_path, seed)
        changed = list(mutations(seed[1:], 80 // len(valid)))
        for extreme in EXTREMES * (20 // len(valid)):
            at = rng.randrange(1, len(seed))
            changed.append(seed[1:at] + extreme + seed[at + len(extreme) :])
        for content in changed:
            try:
                target.run(tmp_path, b"\0" + content)
            except Error as error:
                refused.append(str(error))
    assert len(refused) > 20


@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {"snappy"}))
def test_a_git_lfs_pointer_is_named_in_place_of_any_file(tmp_path, name):
    target = TARGETS[name]
    target.seeds(tmp_path)
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        path.write_bytes(POINTER)
        with pytest.raises(Error, match=f"{path.name} is a Git LFS pointer"):
            target.read(tmp_path / target.files[0])
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("column", "dtype", "change", "message"),
    [
        ("tokens", "<u2", lambda x: x + 8, "a token beyond its vocabulary"),
        ("sentences", "|u1", lambda x: x, "do not match its tokens"),
        ("documents", "<i8", lambda x: [2**62, -(2**63), -(2**62), x[-1]], "do not match its tokens"),
        ("../tokens", "<u2", None, "cannot name a column"),
        (None, None, None, "it lists none"),
    ],
    ids=range(5),
)
def test_shards_that_their_manifest_vouches_for_are_still_checked(tmp_path, column, dtype, change, message):
    target, path = TARGETS["bert-shards"], tmp_path / "shards.json"
    target.seeds(tmp_path)
    manifest = json.loads(path.read_text())
    if column:
        values, file = np.zeros(0, dtype), tmp_path / f"00000.{column}"
        if change:
            values = np.array(change(np.fromfile(file, manifest["types"][column])), dtype)
            values.tofile(file)
        manifest["types"][column] = dtype
        manifest["shards"][0][column] = {"size": len(values), "crc32": [zlib.crc32(values)]}
    else:
        manifest["shards"] = []
    path.write_text(json.dumps(manifest))
    with pytest.raises(Error, match=message):
        target.read(path)


@pytest.mark.slow
def test_the_fuzzer_replays_an_input(tmp_path):
    (tmp_path / "input").write_bytes(b"\0not an index")
    tool = Path(__file__).parents[2] / "tools" / "fuzz.py"
    done = subprocess.run([sys.executable, tool, "megatron", "--replay", tmp_path / "input"], capture_output=True)
    assert done.returncode == 1 and b"not the index of a Megatron token file" in done.stderr
