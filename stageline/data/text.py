"""Streams text files as people have them: in any Unicode encoding, with any line ends, compressed or not."""

import codecs
import glob
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stageline.data.binary import opened
from stageline.ir.errors import Error, listed
from stageline.ir.files import RUN_MARK, PathLike

Inputs = PathLike | Iterable[PathLike]  # files, folders or globs

_HEAD = 4096  # the bytes that show a file's encoding
_MARKS = {  # UTF-32 comes first, because its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

# A decoder fails a whole buffer ahead of the line being read. So bad bytes become a character that no valid text
# decodes to, and the line that holds it is reported.
_BAD_BYTES = "\udfff"
codecs.register_error("stageline.mark", lambda error: (_BAD_BYTES, error.end))


def find_files(inputs: Inputs) -> list[Path]:
    """The files named, matched by a glob or anywhere under a folder: each once, in a stable order, none hidden."""
    files: dict[str, Path] = {}
    for pattern in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        found = [file for match in _matches(pattern) for file in _files_under(match)]
        if not found:
            raise Error(f"There are no files in {pattern}.")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    if not files:
        raise Error("No input files were given.")
    return list(files.values())


def _matches(pattern: PathLike) -> list[Path]:
    """The file or folder of this very name, or else those that it matches as a glob."""
    if not isinstance(pattern, str | os.PathLike):
        raise Error(f"An input must be a path or a glob, not {type(pattern).__name__}.")
    name = os.path.expanduser(pattern)
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise Error(f"There is no file or folder that matches {os.fspath(pattern)!r}.")
    return [Path(match) for match in matches]


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (found for found in path.rglob("*") if not any(p.startswith(".") for p in found.relative_to(path).parts))
    runs = {mark.parent for mark in path.glob(f"*/**/{RUN_MARK}")}
    return sorted(found for found in visible if not found.is_dir() and runs.isdisjoint(found.parents))


def files_key(files: Iterable[Path], settings: object) -> str:
    """A name for what is made of these files with these settings. It changes with a file's size or time."""
    states = [(os.path.realpath(path), stat.st_size, stat.st_mtime_ns) for path in files for stat in [path.stat()]]
    return hashlib.sha256(ascii((states, settings)).encode()).hexdigest()[:16]


def is_text(path: PathLike) -> bool:
    """Whether the file starts like text, rather than like an array of numbers."""
    return _encoding(_head(path)) is not None


def is_json_lines(path: PathLike) -> bool:
    """Whether the file's name or its first line says that it holds a JSON value on each line."""
    if {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in Path(path).suffixes[-2:]}:
        return True
    first = next((line for _, line in read_lines(path, longest=_HEAD) if line.strip()), "")
    return re.match(r'\s*\{\s*"[^"]*"\s*:', first) is not None


def read_lines(path: PathLike, longest: int | None = None) -> Iterator[tuple[int, str]]:
    """Each line's number and its text, without the line end.

    A line of more than `longest` characters comes in pieces of about that size, cut at spaces, under one number.
    """
    head = _head(path)
    if (encoding := _encoding(head)) is None:
        raise Error(f"{path} is not a text file: it has a zero byte at offset {head.index(0)}.")

    number, carried = 1, ""
    with _opened(path) as stream, io.TextIOWrapper(stream, encoding, errors="stageline.mark") as text:
        while piece := _read_piece(text, longest, path, number):
            if _BAD_BYTES in piece:
                before = (carried + piece.partition(_BAD_BYTES)[0])[-30:]
                raise Error(
                    f"{path}, line {number}: the bytes after {before!r} are not valid {encoding.upper()}. "
                    "Save the file as UTF-8."
                )
            # Files that were joined together have a byte-order mark at the start of later lines too.
            line, carried = (carried + piece).lstrip("\ufeff"), ""
            if len(piece) == longest and not piece.endswith("\n") and (space := line.rfind(" ")) > 0:
                line, carried = line[:space], line[space:]
            yield number, line.removesuffix("\n")
            number += piece.endswith("\n")
    if carried:
        yield number, carried


def _read_piece(text: io.TextIOWrapper, longest: int | None, path: PathLike, number: int) -> str:
    try:
        return text.readline(longest or -1)
    except MemoryError:
        raise
    except Exception as error:  # each decompressor has a class of its own
        raise Error(f"{path}, line {number}: the file is truncated or corrupt ({error}).") from error


def read_text(path: PathLike) -> str:
    return "\n".join(line for _, line in read_lines(path))


def read_json(path: PathLike) -> Any:
    """The one JSON value that the file holds."""
    return _parsed(_filled(path), path, 1)


def read_json_object(path: PathLike) -> dict[str, Any]:
    """A file of settings. JSON lets a key's last value win, which would hide a slip in editing."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs:
            if values[key] is not value and values[key] != value:
                raise Error(f"{path} has the key {key!r} twice, with different values. Remove one.")
        return values

    content = _parsed(_filled(path), path, 1, object_pairs_hook=unambiguous)
    if not isinstance(content, dict):
        raise Error(f"{path} must hold one JSON object, in braces.")
    return content


def read_json_values(path: PathLike) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line of a JSON Lines file that is not blank."""
    for number, line in read_lines(path):
        if line.strip():
            yield number, _parsed(line, path, number, " JSON Lines needs one whole value on each line.")


def read_json_lines(path: PathLike, field: str = "text") -> Iterator[str]:
    """The text on each line of a JSON Lines file: a string, or an object's `field`. Blank lines are skipped."""
    for number, value in read_json_values(path):
        if isinstance(value, dict):
            if field not in value:
                raise Error(f"{path}, line {number}: there is no field {field!r}, only {listed(value) or 'none'}.")
            value = value[field]
        if not isinstance(value, str):
            raise Error(f"{path}, line {number}: expected text in the field {field!r}, not {json.dumps(value):.40}.")
        yield value


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which tokenizers refuse. U+FFFD in its place keeps the offsets."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def _filled(path: PathLike) -> str:
    if not (text := read_text(path)) or text.isspace():
        raise Error(f"{path} is empty, and should hold JSON.")
    return text


def _parsed(text: str, path: PathLike, first_line: int, hint: str = "", **options: Any) -> Any:
    try:
        return json.loads(text, strict=False, **options)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise Error(f"{path}, {place}: this is not valid JSON ({error.msg}).{hint}") from error
    except (RecursionError, ValueError) as error:
        raise Error(f"{path}, line {first_line}: the JSON is nested too deeply or has too long a number.") from error


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    """The file's bytes, decompressed."""
    from xopen import xopen  # a model that reads no text can do without

    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        raise Error(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    # xopen would trust the name's ending, and browsers unpack a download but keep its ".gz". So it gets no name.
    with opened(path), open(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as stream:
        yield stream


def _head(path: PathLike) -> bytes:
    with _opened(path) as stream:
        try:
            return stream.read(_HEAD)
        except Exception as error:  # each decompressor has a class of its own
            cause = getattr(error, "strerror", None) or f"it is truncated or corrupt ({error})"
            raise Error(f"Cannot read {path}: {cause}.") from error


def _encoding(head: bytes) -> str | None:
    """The encoding of a file that starts with `head`, or None if it is not text."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.count(0) <= max(len(head) // 100, len(head) >= 8):  # a stray zero is no sign of UTF-16
        return "utf-8"
    # UTF-16 with no mark: its spaces and Latin letters put zeros in every other byte, but never make a zero character.
    encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return None if re.search("[\0-\x08]", head.decode(encoding, "replace")) else encoding
