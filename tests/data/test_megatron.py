"""Token files, written here byte by byte as the format describes them, and the rows that they give."""

import struct
import tracemalloc

import numpy as np
import pytest

import stageline as sl
from stageline.data import TokenFile, TokenRows, write_tokens
from stageline.data.formats import megatron

SEQUENCES, FIRSTS = [[1, 2, 3], [4], [], [5, 6], [7, 8, 9, 10, 11], [12]], [0, 2, 3, 4, 6]
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def write_index(prefix, lengths, firsts, code=8):
    sizes = np.array(lengths, np.int64) * np.dtype(TYPES[code]).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    columns = np.array(lengths, "<i4"), (sizes.cumsum() - sizes).astype("<i8"), np.array(firsts, "<i8")
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, columns)))


def write(prefix, sequences=SEQUENCES, firsts=FIRSTS, code=8):
    write_index(prefix, list(map(len, sequences)), firsts, code)
    np.array([token for each in sequences for token in each], TYPES[code]).tofile(f"{prefix}.bin")
    return prefix


def counting(prefix, start, stop):
    """Documents of ten tokens, each of which tells its place."""
    documents = np.arange(start, stop).reshape(-1, 10)
    return TokenFile(write(prefix, documents, range(len(documents) + 1)))


@pytest.mark.parametrize("code", TYPES)
@pytest.mark.parametrize("suffix", ["", ".idx", ".bin"])
def test_every_type_and_way_to_name_a_file(tmp_path, code, suffix):
    file = TokenFile(f"{write(tmp_path / 'a.v1', code=code)}{suffix}")
    assert (file.tokens, file.sequences, file.documents) == (12, 6, 4)
    assert file.read(0, 12).tolist() == list(range(1, 13))
    assert [file.document_starts(*span).tolist() for span in ((0, 12), (4, 7), (4, 6))] == [[4, 6], [6], []]


@pytest.mark.parametrize(("vocab_size", "code"), [(65536, 8), (65537, 4)])
def test_the_writer_gives_the_formats_bytes(tmp_path, vocab_size, code):
    with write_tokens(tmp_path / "ours", vocab_size) as writer:
        for number, sequence in enumerate(SEQUENCES):
            writer.add(sequence, continues=number not in FIRSTS)
    write(tmp_path / "theirs", code=code)
    for suffix in ("idx", "bin"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()
    with pytest.raises(sl.Error, match="already exists"), write_tokens(tmp_path / "ours", 10):
        pass


@pytest.mark.parametrize(("sequence", "message"), [([10], "beyond"), ([-1], "beyond"), ([0.5], "ids"), ([[1]], "flat")])
def test_a_failed_write_leaves_nothing(tmp_path, sequence, message):
    with pytest.raises(sl.Error, match=message), write_tokens(tmp_path / "a", 10) as writer:
        writer.add([1, 2])
        writer.add(sequence)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["idx", "bin"])
def test_a_file_of_any_other_size_is_named_with_an_offset(tmp_path, suffix):
    path = write(tmp_path / "a").with_suffix(f".{suffix}")
    whole = path.read_bytes()
    for size in [*range(len(whole)), len(whole) + 1]:
        path.write_bytes((whole + b"\0")[:size])
        with pytest.raises(sl.Error, match=rf"a\.{suffix}, offset {min(size, len(whole))}: "):
            TokenFile(path)


@pytest.mark.parametrize(
    ("offset", "byte", "message"),
    [
        (0, 84, "offset 0: not the index"),
        (9, 2, "offset 9: .*version is 2"),
        (17, 7, "offset 17: the type code 7"),
        (25, 127, "offset 146: .*truncated"),
        (41, 255, "offset 38: sequence 1 has a negative length"),
        (46, 3, "offset 90: sequence 4 does not start"),
        (106, 1, "offset 106: the document index"),
        (122, 1, "offset 122: the document index"),
        (130, 9, "offset 130: the document index"),
        (138, 5, "offset 138: the document index"),
    ],
)
def test_a_corrupt_index(tmp_path, monkeypatch, offset, byte, message):
    monkeypatch.setattr(megatron, "_CHUNK", 2)
    path = write(tmp_path / "a").with_suffix(".idx")
    content = bytearray(path.read_bytes())
    content[offset] = byte
    path.write_bytes(content)
    with pytest.raises(sl.Error, match=rf"a\.idx, {message}"):
        TokenFile(path)


def test_a_token_beyond_the_vocabulary(tmp_path):
    with pytest.raises(sl.Error, match=r"a\.bin, offset 18: the token 10 is beyond the vocabulary of 10 tokens"):
        TokenRows([TokenFile(write(tmp_path / "a"), vocab_size=10)], 4).rows(0, 3)
    with pytest.raises(sl.Error, match="offset 4: the token -1"):
        TokenFile(write(tmp_path / "b", [[1, -1]], [0, 1], code=4)).survey()


def test_rows(tmp_path):
    files = [TokenFile(write(tmp_path / "a"))]
    assert {name: x.tolist() for name, x in TokenRows(files, 6, shuffle=False).rows(0, 2).items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 0]],
        "labels": [[2, 3, 4, -100, 6, -100], [8, 9, 10, 11, 12, -100]],
        "position_ids": [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 0]],
        "sequence_ids": [[1, 1, 1, 1, 2, 2], [1, 1, 1, 1, 1, 0]],
    }
    joined = TokenRows(files, 6, shuffle=False, separate_documents=False).rows(0, 1)
    assert joined["labels"].tolist() == [[2, 3, 4, 5, 6, 7]] and joined["position_ids"].tolist() == [list(range(6))]


def test_splits_share_out_each_file_and_epochs_visit_each_row_once(tmp_path):
    files = [counting(tmp_path / "a", 0, 10_000), counting(tmp_path / "b", 10_000, 20_000)]
    for part, (start, stop) in enumerate([(0, 9690), (9690, 9990), (9990, 10_000)]):
        data = TokenRows(files, 32, split="969,30,1", part=part, separate_documents=False)
        for epoch in range(2):
            labels = data.rows(epoch * data.rows_per_epoch, data.rows_per_epoch)["labels"]
            assert sorted(labels[labels >= 0]) == [*range(start + 1, stop), *range(10_001 + start, 10_000 + stop)]


def test_the_order_depends_on_the_seed_and_the_epoch_alone(tmp_path):
    files = [counting(tmp_path / "a", 0, 10_000)]

    def firsts(start, count=1000, seed=0):
        return TokenRows(files, 10, seed=seed).rows(start, count)["input_ids"][:, 0]

    order = firsts(0, 2000)
    assert np.array_equal(firsts(990, 20), order[990:1010])
    for other in (np.arange(1000), order[1000:], firsts(0, seed=1), np.roll(order[:1000], 1)):
        assert abs(np.corrcoef(order[:1000], other)[0, 1]) < 0.15
    variants = [{}, {"seed": 1}, {"split": "9,1"}, {"shuffle": False}]
    prints = [TokenRows(files, 10, **options).fingerprint for options in variants]
    assert len({*prints, TokenRows([counting(tmp_path / "b", 10, 10_010)], 10).fingerprint}) == 5


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(tmp_path):
    count = 4_000_000  # documents, whose index takes 80 MB, and 4 billion tokens in a file that is all hole
    write_index(tmp_path / "a", np.full(count, 1000), np.arange(count + 1))
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2000 * count)
    tracemalloc.start()
    try:
        data = TokenRows([TokenFile(tmp_path / "a")], 1024, split="969,30,1")
        assert data.fingerprint and data.rows(10**9, 8)["sequence_ids"].max() in (2, 3)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
        for path in tmp_path.iterdir():
            path.unlink()


@pytest.mark.parametrize(
    "options", [{"split": "1,2,3,4"}, {"split": "a"}, {"split": "0,0"}, {"split": "2,-1"}, {"part": 1}]
)
def test_bad_splits(tmp_path, options):
    with pytest.raises(sl.Error, match="split"):
        TokenRows([TokenFile(write(tmp_path / "a"))], 4, **options)


def test_a_prefix_is_no_folder_and_has_one_writer(tmp_path):
    with pytest.raises(sl.Error, match="is a folder"), write_tokens(f"{tmp_path}/", 10):
        pass
    with pytest.raises(sl.Error, match="already exists"), write_tokens(tmp_path / "a", 10) as slow:
        slow.add([1])
        with write_tokens(tmp_path / "a", 10) as quick:
            quick.add([2, 3])
    assert TokenFile(tmp_path / "a").read(0, 9).tolist() == [2, 3]
