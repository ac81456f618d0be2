"""Reads a LevelDB table, the format of a checkpoint's index."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stageline.data.binary import damaged, masked_crc, read_bytes, varint

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER = 48
_TRAILER = 5  # after each block: how it is compressed, and a checksum
_LONGEST_KEY = 4096  # keys share prefixes, so without a limit a small file could fill memory
_SNAPPY_RATIO = 22  # the most that it can compress by: 3 bytes stand for 64


class Row(NamedTuple):
    value: bytes
    offset: int  # of the row's block, for errors


def read_table(path: Path) -> dict[bytes, Row]:
    """Every row by its key, with every block's checksum verified."""
    data = read_bytes(path)
    offset = max(len(data) - _FOOTER, 0)
    if len(data) < _FOOTER or not data.endswith(MAGIC):
        raise damaged(path, offset, "the footer of a checkpoint index is missing: truncated, or another format.")
    rows: dict[bytes, Row] = {}
    try:
        *_, after_metaindex = _handle(data, offset)
        offset, size, _ = _handle(data, after_metaindex)
        handles = [_handle(value, 0) for _, value in _rows(_block(data, offset, size))]
        end = 0
        for offset, size, _ in handles:
            if offset < end:
                raise ValueError("it overlaps the block before it")
            rows |= {key: Row(value, offset) for key, value in _rows(_block(data, offset, size))}
            end = offset + size + _TRAILER
    except ValueError as error:
        raise damaged(path, offset, f"a block of the index is corrupt: {error}.") from None
    return rows


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    """A block's offset and size, and the position after them."""
    offset, at = varint(data, at)
    size, at = varint(data, at)
    return offset, size, at


def _block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + _TRAILER > len(data):
        raise ValueError(f"it claims {size} bytes, beyond the end of the file")
    if masked_crc(data[offset : end + 1]) != int.from_bytes(data[end + 1 : end + _TRAILER], "little"):
        raise ValueError("it fails its checksum")
    if data[end] > 1:
        raise ValueError(f"it has the unknown compression {data[end]}")
    return _decompress(data[offset:end]) if data[end] else data[offset:end]


def _decompress(block: bytes) -> bytes:
    """Early checkpoints have their index in Snappy."""
    import cramjam  # newer checkpoints can do without

    size, _ = varint(block, 0)
    if size > _SNAPPY_RATIO * len(block):
        raise ValueError(f"its Snappy data claims to hold {size} bytes")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


def _rows(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    # The block ends with counted restart points, which only serve a search.
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise ValueError("its restart points do not fit")
    key, at = b"", 0
    while at < end:
        shared, at = varint(block, at)
        fresh, at = varint(block, at)
        size, at = varint(block, at)
        if shared > len(key) or at + fresh + size > end:
            raise ValueError("a row does not fit")
        if shared + fresh > _LONGEST_KEY:
            raise ValueError(f"a name is longer than the limit of {_LONGEST_KEY} bytes")
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        yield key, block[at - size : at]
