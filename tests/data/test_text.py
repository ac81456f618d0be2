import bz2
import gzip
import lzma
import os

import cramjam
import numpy as np
import pytest

from stageline import Error
from stageline.data.text import (
    find_files,
    is_json_lines,
    is_text,
    read_json,
    read_json_lines,
    read_json_object,
    read_lines,
)

LINES = ["First line of the café", "", "second \u2028 line, 北区 😀", "last"]
TEXT = "\n".join(LINES) + "\n"


def zstd(content):
    return bytes(cramjam.zstd.compress(content))


@pytest.fixture
def file(tmp_path):
    def write(content, name="my file.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_saved_form_gives_the_same_lines(file, compress, encoding):
    for text in TEXT, TEXT.rstrip(), TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"):
        path = file(compress(text.encode(encoding)))
        assert is_text(path)
        assert list(read_lines(path)) == list(enumerate(LINES, 1))


@pytest.mark.parametrize("name", ["a.txt.gz", "a.bz2", "a.xz", "a.zst"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
def test_the_content_says_how_a_file_is_compressed_whatever_its_name(file, name, compress):
    assert list(read_lines(file(compress(TEXT.encode()), name))) == list(enumerate(LINES, 1))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_joined_archives_are_read_whole_and_damaged_ones_are_refused(file, compress):
    assert [line for _, line in read_lines(file(compress(TEXT.encode()) * 2))] == LINES * 2
    whole = compress(np.random.default_rng(0).bytes(400_000).hex("\n", 9).encode())
    for damaged in whole[:20], whole[:-9000], whole[:10] + b"\xff" * 100 + whole[110:]:
        with pytest.raises(Error, match="truncated or corrupt"):
            list(read_lines(file(damaged)))


def test_zeros_after_a_gzip_archive_are_padding(file):
    assert [line for _, line in read_lines(file(gzip.compress(TEXT.encode()) + bytes(512)))] == LINES


@pytest.mark.parametrize("end", ["", "\nnext"])
@pytest.mark.parametrize("longest", range(8, 14))
def test_a_long_line_comes_in_pieces_of_whole_words(file, longest, end):
    line = " ".join(f"w{n}" for n in range(200))
    pieces = list(read_lines(file(line + end), longest))
    first = [piece for number, piece in pieces if number == 1]
    assert [word for piece in first for word in piece.split()] == line.split()
    assert max(map(len, first)) <= 2 * longest
    assert pieces[len(first) :] == ([(2, "next")] if end else [])


def test_a_long_line_without_spaces_is_cut_anyway(file):
    assert [piece for _, piece in read_lines(file("x" * 25), 10)] == ["x" * 10, "x" * 10, "x" * 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n" * 5000 + "a café\n".encode("latin-1"), "my file.txt, line 5001: the bytes after 'a caf'"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        (gzip.compress(np.random.default_rng(0).bytes(50_000).hex("\n", 9).encode())[:-9000], r"line \d+: .*truncated"),
        (gzip.compress(b"short")[:-9], "my file.txt: it is truncated"),
        (np.arange(1, 500, dtype="<i4").tobytes(), "not a text file: it has a zero byte at offset 1"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_line(file, content, message):
    with pytest.raises(Error, match=message):
        list(read_lines(file(content)))


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("pipe", "is a pipe"), ("absent", "No such file"), (".", "directory"):
        with pytest.raises(Error, match=message):
            list(read_lines(tmp_path / name))


def test_json_lines(file):
    path = file('\ufeff{"text": "a\\nb", "body": "x"}\r\n\r\n"bare"\r\n', "wiki_00")
    assert is_json_lines(path) and not is_json_lines(file("{not json}"))
    assert list(read_json_lines(path)) == ["a\nb", "bare"]
    assert list(read_json_lines(path, "body")) == ["x", "bare"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "line 2, column 13: this is not valid JSON"),
        ('{"body": "a"}', "line 2: there is no field 'text', only 'body'"),
        ('{"text": null}', "line 2: expected text .* not null"),
        pytest.param("[" * 100_000, "line 2: .*nested too deeply", id="deep"),
    ],
)
def test_bad_json_lines(file, line, message):
    with pytest.raises(Error, match=message):
        list(read_json_lines(file('{"text": "fine"}\n' + line)))


def test_json(file):
    assert read_json(file('{"a":\r\n["é"]}'.encode("utf-16"))) == {"a": ["é"]}
    with pytest.raises(Error, match="line 3, column 1"):
        read_json(file('{"a":\n[1,\n}'))


def test_files_are_found_by_name_glob_and_folder(tmp_path):
    for name in "b.txt", "a[1].txt", "deep/c.txt", ".hidden", ".git/config":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(inputs):
        return [path.name for path in find_files(inputs)]

    assert names(tmp_path) == names(f"{tmp_path}/**/*.txt") == ["a[1].txt", "b.txt", "c.txt"]
    assert names(tmp_path / "a[1].txt") == ["a[1].txt"]
    assert names([tmp_path / "b.txt", tmp_path / "*.txt"]) == ["b.txt", "a[1].txt"]
    (tmp_path / "empty").mkdir()
    for inputs, message in (tmp_path / "*.gz", "matches"), (tmp_path / "empty", "no files in"), ([], "No input"):
        with pytest.raises(Error, match=message):
            find_files(inputs)


def test_one_zero_byte_does_not_make_a_short_file_utf16(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"The cat eats milk.\0\nThe dog.\n")
    assert [line for _, line in read_lines(tmp_path / "a.txt")] == ["The cat eats milk.\0", "The dog."]


def test_settings_say_each_thing_once(file):
    assert read_json_object(file('{"a": 1, "b": {"a": 2}, "a": 1}')) == {"a": 1, "b": {"a": 2}}
    for content, message in ('{"lr": 1, "lr": 2}', "has the key 'lr' twice"), ("", "is empty"), (" \r\n", "is empty"):
        with pytest.raises(Error, match=f"my file.txt {message}"):
            read_json_object(file(content))
