"""Streams the examples of a TFRecord file, plain or compressed."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stageline.data.binary import damaged, masked_crc, opened
from stageline.data.formats import messages
from stageline.ir.errors import Error
from stageline.ir.files import PathLike

_HEADER = struct.Struct("<QI")  # the payload's length, and the checksum of that length
_LARGEST_RECORD = 1 << 30
_CHUNK = 1 << 16

Example = dict[str, np.ndarray]


class Place(NamedTuple):
    """Where a record starts, for errors."""

    file: PathLike
    offset: int


def read_examples(path: PathLike) -> Iterator[Example]:
    """Each record's features, as flat arrays of int64, float32 or bytes objects. Every checksum is verified."""
    return (example for _, example in placed_examples(path))


def placed_examples(path: PathLike) -> Iterator[tuple[Place, Example]]:
    with opened(path) as file:
        stream = _decompressed(file)
        plain = stream is file
        label = path if plain else f"{path} (decompressed)"
        end = os.path.getsize(path) if plain and os.path.isfile(path) else None
        for offset, payload in _records(stream, label, end):
            entries = messages.parse("Example", payload, label, offset + _HEADER.size).features.entries
            yield Place(label, offset), {messages.text(entry.name): _values(entry.feature) for entry in entries}


def is_tfrecord(path: PathLike) -> bool:
    """Whether the file starts with a record's header. False for one that is empty or cannot be read."""
    try:
        with opened(path) as file:
            return _is_header(_decompressed(file).read(_HEADER.size))
    except (Error, zlib.error):
        return False


def _records(stream: BinaryIO, label: PathLike, end: int | None) -> Iterator[tuple[int, bytes]]:
    """Each payload with the offset of its record. `end` is the length of the stream, where that is known."""
    offset = 0
    try:
        while header := stream.read(_HEADER.size):
            if not _is_header(header):
                cause = "a record's header is cut short or fails its checksum." if offset else "not a TFRecord file."
                raise damaged(label, offset, cause)
            size, _ = _HEADER.unpack(header)
            start = offset + _HEADER.size
            if size > _LARGEST_RECORD:
                raise damaged(label, offset, f"a record claims {size} bytes; the limit is {_LARGEST_RECORD}.")
            body = _read_up_to(stream, size + 4) if end is None or start + size + 4 <= end else b""
            if len(body) < size + 4:
                raise damaged(label, offset, f"the file ends inside a record of {size} bytes. Is it truncated?")
            payload = body[:size]
            if masked_crc(payload) != int.from_bytes(body[size:], "little"):
                raise damaged(label, offset, "a record fails its checksum.")
            yield offset, payload
            offset = start + size + 4
    except zlib.error as error:
        raise damaged(label, offset, f"the compressed data is truncated or corrupt ({error}).") from None


def _read_up_to(stream: BinaryIO, size: int) -> bytes:
    """In pieces, so that a size that a compressed file only claims takes no memory."""
    pieces = []
    while size and (piece := stream.read(min(size, _CHUNK))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _is_header(data: bytes) -> bool:
    return len(data) == _HEADER.size and masked_crc(data[:8]) == _HEADER.unpack(data)[1]


def _values(feature: Any) -> np.ndarray:
    if feature.HasField("floats"):
        return np.array(feature.floats.values, np.float32)
    if feature.HasField("strings"):
        return np.array(list(feature.strings.values), object)
    return np.array(feature.integers.values, np.int64)


def _decompressed(file: Any) -> BinaryIO:
    head = file.peek(_HEADER.size)[: _HEADER.size]
    gzipped = head[:2] == b"\x1f\x8b"
    deflated = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    # A plain file's first length can look like either signature, so its checksum has the last word.
    if (gzipped or deflated) and not _is_header(head):
        return io.BufferedReader(_Inflater(file), _CHUNK)
    return file


class _Inflater(io.RawIOBase):
    """Reads gzip or zlib streams, one after another, in bounded memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start_stream(b"")

    def _start_stream(self, pending: bytes) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 accepts either header
        self._pending = pending

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._stream.eof:
                rest = self._stream.unused_data or self._file.read(_CHUNK)
                if not rest:
                    return 0
                self._start_stream(rest)
            compressed = self._pending or self._file.read(_CHUNK)
            data = self._stream.decompress(compressed, len(buffer))
            self._pending = self._stream.unconsumed_tail
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not self._stream.eof:
                raise zlib.error("it ends early")
