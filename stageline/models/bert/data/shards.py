"""A folder of shards, each a few flat arrays, and the manifest that describes and checks them.

Column `tokens` of shard 3 is the file 00003.tokens: raw little-endian integers, mapped into memory to be read.
"""

import hashlib
import json
import mmap
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stageline.data.binary import opened
from stageline.data.text import read_json
from stageline.ir.errors import Error

MANIFEST = "shards.json"
VERSION = 1

_TYPES = ("|u1", "<u2", "<i4", "<i8")
_CHECKED_BYTES = 1 << 20  # one checksum for each such span, so that damage is reported with its offset


class ShardWriter:
    """Appends to the columns of one shard after another. `sizes` counts the items in the current shard's columns."""

    def __init__(self, folder: Path, kind: str, types: dict[str, str]) -> None:
        folder.mkdir()
        self._folder, self._kind, self._types = folder, kind, types
        self._shards: list[dict[str, Any]] = []
        self.sizes: Counter[str] = Counter()

    def append(self, **columns: ArrayLike) -> None:
        for name, values in columns.items():
            array = np.asarray(values, self._types[name])
            with _file(self._folder, len(self._shards), name).open("ab") as file:
                file.write(array.tobytes())
            self.sizes[name] += array.size

    def end_shard(self) -> None:
        files = {name: _file(self._folder, len(self._shards), name) for name in self._types}
        self._shards.append({name: {"size": self.sizes[name], "crc32": [*_checksums(files[name])]} for name in files})
        self.sizes.clear()

    def finish(self, **facts: object) -> None:
        manifest = {"kind": self._kind, "version": VERSION, "facts": facts, "types": self._types}
        (self._folder / MANIFEST).write_text(json.dumps(manifest | {"shards": self._shards}) + "\n")


class Shards:
    """A folder of shards whose files have all been found whole. `facts` is what its writer noted about it."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder.absolute()
        manifest = read_json(folder / MANIFEST)
        try:
            if (version := manifest.get("version", 1)) != VERSION:
                raise Error(
                    f"{folder} is in format version {version!r}, and this Stageline reads version "
                    f"{VERSION}. Upgrade Stageline, or prepare the text again."
                )
            if manifest["kind"] != kind:
                raise Error(f"{folder} holds {manifest['kind']!r}, not {kind!r}.")
            self.facts: dict[str, Any] = dict(manifest["facts"])
            self.types = {name: np.dtype(_TYPES[_TYPES.index(code)]) for name, code in manifest["types"].items()}
            self.count = len(manifest["shards"])
            if not self.count:
                raise ValueError("it lists none")
            for shard, columns in enumerate(manifest["shards"]):
                for name, dtype in self.types.items():
                    size = int(columns[name]["size"]) * dtype.itemsize
                    _verify(_file(folder, shard, name), size, columns[name]["crc32"])
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise Error(f"{folder / MANIFEST} is damaged: it does not describe the shards ({error!r}).") from error
        self.fingerprint = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()

    def column(self, shard: int, name: str) -> np.ndarray:
        """Mapped anew at each call, so that a thousand shards hold neither file descriptors nor pages."""
        path = _file(self.folder, shard, name)
        try:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(mapped, self.types[name])
        except (KeyError, OSError, ValueError) as error:
            raise Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _file(folder: Path, shard: int, name: str) -> Path:
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot name a column")
    return folder / f"{shard:05}.{name}"


def _checksums(path: Path) -> Iterator[int]:
    with path.open("rb") as file:
        while span := file.read(_CHECKED_BYTES):
            yield zlib.crc32(span)


def _verify(path: Path, size: int, checksums: list[int]) -> None:
    if not os.path.isfile(path):
        raise Error(f"Cannot read {path}: there is no such file. Prepare the text again.")
    with opened(path) as file:
        if (found := os.fstat(file.fileno()).st_size) != size:
            raise Error(f"{path} ends at offset {found}, but should hold {size} bytes. Prepare the text again.")
        for span, (actual, expected) in enumerate(zip(_checksums(path), checksums, strict=True)):
            if actual != expected:
                offset = span * _CHECKED_BYTES
                raise Error(f"{path} fails its checksum in the megabyte at offset {offset}. Prepare the text again.")
