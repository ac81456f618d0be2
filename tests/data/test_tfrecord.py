import gzip
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from data.wire import checksum, example, mutations, record

from stageline import Error
from stageline.data.formats.tfrecord import is_tfrecord, read_examples

EXAMPLES = [
    {
        "ids": np.array([0, -1, 2**40, step]),
        "weights": np.array([0.5, -step], np.float32),
        "words": np.array([b"caf\xc3\xa9", b"\xff\0"], object),
        "none": np.array([], np.int64),
    }
    for step in range(5)
]
CODECS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "two gzip members": lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
}


def records(packed=True):
    return b"".join(record(example(features, packed)) for features in EXAMPLES)


def plain(examples):
    return [{name: (array.dtype, array.tolist()) for name, array in features.items()} for features in examples]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "some records"


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("codec", CODECS)
def test_every_kind_of_feature_is_read(path, codec, packed):
    path.write_bytes(CODECS[codec](records(packed)))
    assert is_tfrecord(path)
    assert plain(read_examples(path)) == plain(EXAMPLES)


@pytest.mark.parametrize("size", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_a_compression_signature(path, size):
    overhead = len(example({"text": np.array([b"x" * size], object)})) - size
    payload = example({"text": np.array([b"x" * (size - overhead)], object)})
    assert len(payload) == size
    path.write_bytes(record(payload))
    assert [len(features["text"][0]) for features in read_examples(path)] == [size - overhead]


@pytest.mark.parametrize("content", [b"", b"x", b"x^ is how this text starts", gzip.compress(b"A line of text.\n")])
def test_other_files_are_not_records(path, content):
    assert not is_tfrecord(path)
    path.write_bytes(content)
    assert not is_tfrecord(path)


def test_an_empty_file_has_no_examples(path):
    path.write_bytes(b"")
    assert list(read_examples(path)) == []


def huge(size):
    return struct.pack("<Q", size) + checksum(struct.pack("<Q", size))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Plain text, and quite a lot of it.", "offset 0: not a TFRecord"),
        (record(b"") + record(b"abc")[:-1], "offset 16: the file ends inside a record"),
        (record(b"") + record(b"abc")[:-1] + b"?", "offset 16: a record fails its checksum"),
        (record(b"") + b"abc", "offset 16: a record's header"),
        (record(b"\x0a\x7fabc"), "offset 14: this is not a whole Example"),
        (huge(2**29), "offset 0: the file ends inside a record of 536870912"),
        (gzip.compress(huge(2**60)), "offset 0: a record claims"),
        (gzip.compress(records())[:-3], "truncated or corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    ],
    ids=range(9),
)
def test_errors_name_the_file_and_the_place(path, content, message):
    path.write_bytes(content)
    with pytest.raises(Error, match=f"some records.*{message}"):
        list(read_examples(path))


@pytest.mark.parametrize("codec", ["plain", "gzip", "zlib"])
def test_damage_never_yields_a_wrong_example(path, codec):
    for content in mutations(CODECS[codec](records()), 300):
        path.write_bytes(content)
        try:
            found = plain(read_examples(path))
        except Error as error:
            assert "offset" in str(error)
        else:
            assert found == plain(EXAMPLES)[: len(found)]


def test_memory_does_not_grow_with_the_file(path):
    path.write_bytes(gzip.compress(record(example({"text": np.array([b"x" * 10_000], object)})) * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_examples(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("name", "count", "ids"), [("sample_text", 45, "input_ids"), ("sample_text_packed", 44, "packed_input_ids")]
)
def test_real_records(shared, name, count, ids):
    examples = list(read_examples(shared(f"tfrecord/{name}.tfrecord")))
    assert len(examples) == count
    assert {features[ids].shape for features in examples} == {(128,)}
    assert all(101 in features[ids] for features in examples)


def test_a_size_that_a_compressed_file_only_claims_takes_no_memory(path):
    path.write_bytes(gzip.compress(huge(2**30) + b"abc"))
    tracemalloc.start()
    with pytest.raises(Error, match="the file ends inside a record"):
        list(read_examples(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
