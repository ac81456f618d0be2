"""What the readers of binary files share: opening, checksums, varints and the wording of damage."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from stageline.ir.errors import Error
from stageline.ir.files import PathLike, check_not_a_pointer


@contextmanager
def opened(path: PathLike) -> Iterator[BinaryIO]:
    """The file, open for reading. Failures of the system, and a Git LFS pointer in its place, are Errors."""
    try:
        with open(path, "rb") as file:
            check_not_a_pointer(path, file.peek(64))
            yield file
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error


def read_bytes(path: PathLike) -> bytes:
    with opened(path) as file:
        return file.read()


def read_span(path: PathLike, offset: int, size: int, what: str) -> bytes:
    """The `size` bytes at `offset`. The claim is checked against the file before any memory is taken."""
    with opened(path) as file:
        end = os.fstat(file.fileno()).st_size
        if offset < 0 or size < 0 or offset + size > end:
            raise damaged(path, offset, f"{what} takes {size} bytes, but the file ends at {end}. Is it truncated?")
        file.seek(offset)
        return file.read(size)


def damaged(path: PathLike, offset: int, cause: str) -> Error:
    """The error for a file that is truncated, corrupt or of another format."""
    return Error(f"{path}, offset {offset}: {cause}")


def masked_crc(data: bytes) -> int:
    """CRC32C, rotated and shifted as TensorFlow and LevelDB store it."""
    import google_crc32c  # a model that reads no such file can do without

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The base-128 number that starts at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")
