"""Named arrays in NumPy's files. Pickles are never read."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from stageline.data.binary import opened
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, atomic
from stageline.ir.limits import check_memory

_ZIP = b"PK"
_DAMAGE = (ValueError, OverflowError, EOFError, RuntimeError, SyntaxError, TypeError, TokenError)


def locate(argument: str) -> tuple[str | None, Path]:
    """The name, if there is one, and the file in `NAME=FILE`."""
    name, _, path = argument.partition("=")
    named = name and path and not os.path.exists(argument)
    return (name, as_path(path)) if named else (None, as_path(argument))


def read_arrays(arguments: Iterable[str]) -> dict[str, np.ndarray]:
    """All the arrays of .npz files, and of .npy files, which are mapped rather than read and named by their stems."""
    arrays: dict[str, np.ndarray] = {}
    for argument in arguments:
        for name, array in _read(*locate(argument)).items():
            if name in arrays:
                raise Error(f"The data has two arrays named {name!r}; the second is in {argument}.")
            arrays[name] = array
    return arrays


def _read(name: str | None, path: Path) -> dict[str, np.ndarray]:
    with opened(path) as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        file.seek(0)
        try:
            if start == npy.MAGIC_PREFIX:
                _declared_bytes(file, os.fstat(file.fileno()).st_size, str(path))
                return {name or path.stem: np.load(path, mmap_mode="r", allow_pickle=False)}
            if not start.startswith(_ZIP):
                advice = "Write one with numpy.savez. Pickled objects are not read."
                raise Error(f"{path} is not an .npz or .npy file. {advice}" if start else f"{path} is empty.")
            with zipfile.ZipFile(file) as archive:
                return _unzipped(archive, name, path)
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise Error(f"{path} is truncated or corrupt: {str(error)[:200].rstrip('.')}.") from None


def _unzipped(archive: zipfile.ZipFile, name: str | None, path: Path) -> dict[str, np.ndarray]:
    """Every header is checked before any array is read."""
    members = {x.filename.removesuffix(".npy"): x for x in archive.infolist() if x.filename.endswith(".npy")}
    if not members:
        raise Error(f"{path} is an archive with no NumPy arrays in it. Write one with numpy.savez.")
    if name and len(members) > 1:
        raise Error(f"{path} has {len(members)} arrays, so it cannot be named {name!r}. Give the file alone.")
    total = 0
    for key, member in members.items():
        with archive.open(member) as stream:
            total += _declared_bytes(stream, member.file_size, f"The array {key!r} in {path}")
    check_memory(f"The arrays in {path}", total, "Save each as an .npy file, which is mapped rather than read.")
    arrays = {}
    for key, member in members.items():
        with archive.open(member) as stream:
            arrays[name or key] = npy.read_array(stream, allow_pickle=False)
    return arrays


def _declared_bytes(stream: IO[bytes], length: int, what: str) -> int:
    """Reads a header, and checks it against the `length` of the stream."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise Error(f"{what} holds Python objects. Pickled objects are not read: save numbers or strings of one shape.")
    if dtype.kind == "V":
        raise Error(f"{what} has the type {dtype}, which no input has. Save it as plain numbers, such as float32.")
    size, present = math.prod(shape) * dtype.itemsize, length - stream.tell()
    if min(shape, default=0) < 0 or size > present:
        raise Error(f"{what} claims to be {dtype} {list(shape)}, but has {present:,} bytes. Is it truncated?")
    return size


def plain_arrays(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """In types that NumPy's files have. A sequence gives `NAME/0`, `NAME/1`..., and maps an array for each key."""
    arrays: dict[str, np.ndarray] = {}
    for name, array in (pair for each in results.items() for pair in _plain(*each)):
        if name in arrays:
            raise Error(f"Two results would be named {name!r}. Fetch only one of them.")
        arrays[name] = array
    return arrays


def _plain(name: str, result: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(result, np.ndarray) and result.dtype.hasobject:
        result = result.astype(str) if all(isinstance(x, str) for x in result.flat) else result.tolist()
    if isinstance(result, list):
        rows = result and all(isinstance(x, dict) and x.keys() == result[0].keys() for x in result)
        result = {key: np.array([x[key] for x in result]) for key in result[0]} if rows else dict(enumerate(result))
    if isinstance(result, dict):
        for key, part in result.items():
            yield from _plain(f"{name}/{key}", part)
    elif result is not None:
        array = np.asarray(result)
        added_to_numpy = array.dtype.isbuiltin == 2  # as bfloat16 is, which a file would hold as raw bytes
        yield name, array.astype(np.float32) if added_to_numpy else array


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file. `np.savez` would take an array named "file" for its own argument."""
    for name in (name for name in arrays if "\0" in name):
        raise Error(f"An .npz file cannot hold an array named {name!r}.")
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
