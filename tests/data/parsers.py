"""Each reader of binary files as a function of one string of bytes, with valid inputs to start from.

The suite damages those inputs at random, and tools/fuzz.py does so guided by coverage. An input is a byte that says
whether checksums count, and then the target's files with a separator between them.
"""

import gzip
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import safetensors.numpy
from bert.test_data_stored import FORMATS, D, M, S
from data import tensorflow_files as tf
from data.test_megatron import write as write_token_files
from data.test_tensorflow import NUMBERS, TENSORS
from data.test_tfrecord import records
from data.wire import checksum, field, varint

from stageline.data import TokenFile, TokenRows
from stageline.data.formats import tfrecord
from stageline.data.formats.onnx_file import read_onnx
from stageline.data.formats.safetensors import read_safetensors
from stageline.data.tensorflow import checkpoint, graph, read_tensors, table
from stageline.models.bert.data import Vocabulary, binaries, open_dataset, prepare_documents, shards
from stageline.models.bert.data.tfrecords import read_tfrecord

_SEPARATOR = b"<next file>"
_VOCABULARY = Vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "."])
_SMALL = {"w": np.ones((3, 2), "f"), "step": np.array(7), "words": np.array([b"one", b""], object)}


class Target(NamedTuple):
    files: tuple[str, ...]
    write: Callable  # given a folder, it yields each time that it has written valid files there
    read: Callable  # given the first file

    def seeds(self, folder: Path) -> list[bytes]:
        return [
            bytes([checked]) + _SEPARATOR.join((folder / name).read_bytes() for name in self.files)
            for _ in self.write(folder)
            for checked in (0, 1)
        ]

    def run(self, folder: Path, content: bytes) -> None:
        parts = content[1:].split(_SEPARATOR) + [b""] * len(self.files)
        for name, part in zip(self.files, parts, strict=False):
            (folder / name).write_bytes(part)
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))
            stack.enter_context(patch.object(graph, "_LARGEST_CONSTANT", 1 << 20))  # or filling them takes all the time
            if content[:1] != b"\1":
                for module in (checkpoint, table, tfrecord):
                    stack.enter_context(patch.object(module, "masked_crc", _AnyChecksum))
                stack.enter_context(patch.object(shards, "zlib", SimpleNamespace(crc32=_AnyChecksum)))
            self.read(folder / self.files[0])


class _AnyChecksum:
    """Equals whatever the file says, so that damage reaches the parser behind the checksum."""

    def __init__(self, _):
        pass

    def __eq__(self, _):
        return True


def _each(name, *contents):
    return lambda folder: ((folder / name).write_bytes(content) for content in contents)


def _write_checkpoints(folder):
    yield tf.write_checkpoint(folder / "m", TENSORS | {"dense/kernel": np.ones((2, 3), "f")})
    for compressed in (False, True):
        yield tf.write_checkpoint(folder / "m", _SMALL, sliced=True, compressed=compressed, names={"w": "kernel"})


def _write_snappy(folder):
    for key in (b"", b"abcd" * 40):
        block = varint(0) + varint(len(key)) + varint(3) + key + b"abc" + bytes([0, 0, 0, 0, 1, 0, 0, 0])
        yield (folder / "block").write_bytes(tf.snappy(block))


def _read_snappy(path):
    """As the one block of a table, so that its size may change."""
    block = path.read_bytes() + b"\1"
    handle = varint(0) + varint(len(block) - 1)
    index = bytes([0, 0, len(handle)]) + handle + bytes([0, 0, 0, 0, 1, 0, 0, 0, 0])
    footer = (bytes(2) + varint(len(block) + 4) + varint(len(index) - 1)).ljust(40, b"\0") + table.MAGIC
    path.write_bytes(block + checksum(block) + index + checksum(index) + footer)
    table.read_table(path)


def _write_graphs(folder):
    part = np.ones((2, 2), "f")
    joined = tf.graph({"w/part_0": part, "w/part_1": part, "axis": np.array(1, np.int32)})
    joined += tf.node("w", "ConcatV2", "w/part_0/read", "w/part_1", "axis")
    values = {"float16": field(13, 1), "float32": field(5, 1.5) * 2, "int32": field(7, -3), "object": field(8, b"a")}
    listed = b"".join(tf.node(name, "Const", tensor=tf.described(name, [3]) + x) for name, x in values.items())
    saved_model = field(1, 1) + field(2, field(2, tf.graph({"half": NUMBERS["half"]})))
    return _each("g.pb", joined, listed, saved_model)(folder)


def _read_tokens(path):
    rows = TokenRows([TokenFile(path, vocab_size=100)], 4, split="3,1")
    return rows.fingerprint, rows.rows(0, 4)


def _write_shards(folder):
    prepare_documents(["a b. b a a b. a a.", "b b a. a b."] * 3, folder / "made", _VOCABULARY)
    for file in (folder / "made").iterdir():
        file.rename(folder / file.name)
    (folder / "made").rmdir()
    yield


def _read_shards(path):
    open_dataset(path, sequence_length=8, max_per_pack=2).rows(0, 2)


def _read_rows(path):
    """Trying every layout would take all the time, so few are on offer."""
    with patch.object(binaries, "_DEEPEST", D):
        return list(binaries.read_binary(path, S, None if path.stat().st_size % 64 == 63 else M, None))


def _write_onnx(folder):
    tensors = [onnx.numpy_helper.from_array(NUMBERS["half"], "a"), onnx.helper.make_tensor("b", 1, [2], [1, 2])]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors))
    yield onnx.save(model, folder / "m.onnx")


def _read_tensors(path):
    return dict(read_tensors(path))


_RECORDS = (records(), records(packed=False), gzip.compress(records()), zlib.compress(records()))
_ROWS = {name: b"".join(rows[:3]) for name, rows in FORMATS.items()}

TARGETS = {
    "checkpoint": Target(("m.index", "m.data-00000-of-00001"), _write_checkpoints, _read_tensors),
    "snappy": Target(("block",), _write_snappy, _read_snappy),
    "graph": Target(("g.pb",), _write_graphs, _read_tensors),
    "tfrecord": Target(("records",), _each("records", *_RECORDS), lambda path: list(tfrecord.read_examples(path))),
    "bert-records": Target(
        ("records",), _each("records", _ROWS["google"], _ROWS["packed records"]), lambda path: list(read_tfrecord(path))
    ),
    "bert-binary": Target(("rows",), _each("rows", _ROWS["binary"], _ROWS["packed binary"]), _read_rows),
    "bert-shards": Target(
        ("shards.json", "00000.tokens", "00000.sentences", "00000.documents"), _write_shards, _read_shards
    ),
    "megatron": Target(
        ("a.idx", "a.bin"), lambda folder: (write_token_files(folder / "a", code=x) for x in (8, 5)), _read_tokens
    ),
    "safetensors": Target(
        ("m.safetensors",),
        _each("m.safetensors", safetensors.numpy.save({"w": _SMALL["w"], "n": np.arange(2)}, {"format": "pt"})),
        lambda path: dict(read_safetensors(path)),
    ),
    "onnx": Target(("m.onnx",), _write_onnx, lambda path: dict(read_onnx(path)[0])),
}
