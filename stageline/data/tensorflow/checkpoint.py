"""Reads a checkpoint: an index, and the data shards beside it. TensorFlow 1 and 2 share this format."""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stageline.data.binary import damaged, masked_crc, read_span, varint
from stageline.data.formats import messages
from stageline.data.formats.tensors import Stored, Tensors
from stageline.data.tensorflow.dtypes import dtype_of, shape_of
from stageline.data.tensorflow.table import read_table
from stageline.ir.limits import check_memory

_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"


def read_checkpoint(index: Path) -> Tensors:
    bundle = _Bundle(index)
    names = bundle.variable_names()
    stored = {
        messages.text(key): Stored(shape_of(bundle.entry(key)), partial(bundle.read, key), names.get(key, ""))
        for key in bundle.rows
        if key and key[0]  # the header has the empty key, and a slice's key starts with a zero
    }
    return Tensors(index, stored)


class _Bundle:
    def __init__(self, index: Path) -> None:
        self.index = index
        self.rows = read_table(index)
        if b"" not in self.rows:
            raise damaged(index, 0, "this table has no checkpoint header.")
        self.header = self._parse("BundleHeader", b"")

    def entry(self, key: bytes) -> Any:
        return self._parse("BundleEntry", key)

    def read(self, key: bytes) -> np.ndarray:
        entry, name = self.entry(key), repr(messages.text(key))
        try:
            return self._assemble(key, entry, name) if entry.slices else self._read_whole(entry, name)
        except ValueError as error:
            raise damaged(self.index, self.rows[key].offset, f"{name} {error}.") from None

    def variable_names(self) -> dict[bytes, str]:
        """Each variable's name by its key, in an object-based checkpoint. An index on its own has none."""
        if _OBJECT_GRAPH not in self.rows:
            return {}
        entry = self.entry(_OBJECT_GRAPH)
        if entry.slices or shape_of(entry) or not self._shard(entry).exists():
            return {}
        content = self.read(_OBJECT_GRAPH).item()
        if not isinstance(content, bytes):
            return {}
        graph = messages.parse("ObjectGraph", content, self._shard(entry), entry.offset)
        return {variable.key: messages.text(variable.name) for node in graph.objects for variable in node.variables}

    def _parse(self, kind: str, key: bytes) -> Any:
        return messages.parse(kind, self.rows[key].value, self.index, self.rows[key].offset)

    def _shard(self, entry: Any) -> Path:
        return self.index.with_suffix(f".data-{entry.shard:05}-of-{self.header.shards:05}")

    def _read_whole(self, entry: Any, name: str) -> np.ndarray:
        dtype, shape, shard = dtype_of(entry), shape_of(entry), self._shard(entry)
        if not dtype.hasobject and entry.size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"has {entry.size} bytes, which is not {dtype}{list(shape)}")
        data = read_span(shard, entry.offset, entry.size, name)
        if dtype.hasobject:
            values, checked = _strings(data, math.prod(shape))
        else:
            values, checked = np.frombuffer(data, dtype), data
        if masked_crc(checked) != entry.crc:
            raise damaged(shard, entry.offset, f"{name} fails its checksum.")
        return (values.byteswap() if self.header.big_endian and not dtype.hasobject else values).reshape(shape)

    def _assemble(self, key: bytes, entry: Any, name: str) -> np.ndarray:
        """A partitioned variable, from its slices."""
        shape = shape_of(entry)
        pieces = {}
        for part in entry.slices:
            bounds = tuple((axis.start, axis.length if axis.HasField("length") else -1) for axis in part.extents)
            part_key = _slice_key(key, bounds)
            if len(bounds) != len(shape) or part_key not in self.rows:
                raise ValueError(f"lacks its slice {list(bounds)}")
            pieces[bounds] = self.entry(part_key)
        # Slices may all point at the same bytes, so their sizes are added up before any is read.
        if sum(abs(math.prod(shape_of(piece))) for piece in pieces.values()) != math.prod(shape):
            raise ValueError(f"has slices that do not add up to {list(shape)}")
        check_memory(f"{self.index}: {name}", 2 * math.prod(shape) * dtype_of(entry).itemsize)
        # Their own bytes come first, so that the whole is allocated only if the files hold that much.
        values = {bounds: self._read_whole(piece, name) for bounds, piece in pieces.items()}
        whole, filled = np.empty(shape, dtype_of(entry)), np.zeros(shape, bool)
        for bounds, piece in values.items():
            region = tuple(slice(start, None if length < 0 else start + length) for start, length in bounds)
            if np.shape(whole[region]) != piece.shape or piece.dtype != whole.dtype or filled[region].any():
                raise ValueError(f"has a slice {list(bounds)} that overlaps another or does not fit")
            whole[region], filled[region] = piece, True
        return whole


def _strings(data: bytes, count: int) -> tuple[np.ndarray, bytes]:
    """The strings, and the bytes that their checksum covers. There the lengths are 32-bit words, not varints."""
    lengths, at = [], 0
    try:
        for _ in range(count):
            length, at = varint(data, at)
            lengths.append(length & 0xFFFFFFFF)
    except ValueError:
        return np.array([], object), data  # cannot match the checksum, whose error names the right file
    ends = np.cumsum([at + 4, *lengths])  # four bytes check the lengths alone
    values = np.array([data[start:end] for start, end in pairwise(ends)], object)
    return values, np.array(lengths, "<u4").tobytes() + data[at:]


def _slice_key(name: bytes, bounds: tuple[tuple[int, int], ...]) -> bytes:
    """Zero, the name, the rank, and each start and length, in TensorFlow's order-preserving code."""
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    numbers = b"".join(_signed(number) for pair in bounds for number in pair)
    return _unsigned(0) + escaped + b"\0\1" + _unsigned(len(bounds)) + numbers


def _unsigned(number: int) -> bytes:
    size = (number.bit_length() + 7) // 8
    return bytes([size]) + number.to_bytes(size)


def _signed(number: int) -> bytes:
    """Two's complement in the fewest n bytes that leave n bits spare at the top, with those bits inverted."""
    size = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << size) - 1) << 7 * size
    return ((number % (1 << 8 * size)) ^ marker).to_bytes(size)
