"""Megatron's token files: PREFIX.bin holds the tokens of all sequences end to end, and PREFIX.idx says where they are.

After its header, the index has each sequence's length as int32, then each one's byte offset as int64, and then as
int64 the number of each document's first sequence, and the number of sequences. All is little-endian.
"""

import bisect
import hashlib
import mmap
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from stageline.data.binary import damaged, opened
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path, atomic

SUFFIXES = (".idx", ".bin")

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, entries in the document index
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 18  # entries of the index that are checked at a time
_SPANS, _SPAN = 512, 1 << 15  # a survey reads this many spans of this many tokens


class TokenFile:
    """A pair of files, mapped into memory. `path` is either of them, or their prefix. Opening checks the whole index.

    Places count tokens from the start of the file. A token must be below `vocab_size`, if that is given.
    """

    def __init__(self, path: PathLike, vocab_size: int | None = None) -> None:
        self.index_path, self.path = _pair(path)
        self._vocab_size = None if vocab_size is None else whole_number("vocab_size", vocab_size)
        self._index = _mapped(self.index_path)
        self.dtype, self.sequences, entries = self._header()
        offsets_at, firsts_at = (_HEADER.size + size * self.sequences for size in (4, 12))
        self._lengths = np.frombuffer(self._index, "<i4", self.sequences, _HEADER.size)
        self._offsets = np.frombuffer(self._index, "<i8", self.sequences, offsets_at)
        self._firsts = np.frombuffer(self._index, "<i8", entries, firsts_at)
        size = self._check_sequences(offsets_at)
        self._check_documents(firsts_at)
        content = _mapped(self.path)
        if len(content) != size:
            hint = "Is it truncated?" if len(content) < size else "Do the two belong together?"
            cause = f"the file has {len(content)} bytes, and {self.index_path.name} describes {size}. {hint}"
            raise damaged(self.path, min(size, len(content)), cause)
        self._tokens = np.frombuffer(content, self.dtype)
        self.tokens, self.documents = len(self._tokens), entries - 1

    def start_of(self, sequence: int) -> int:
        """The place of a sequence's first token, or the end of the file after the last sequence."""
        return self.tokens if sequence == self.sequences else int(self._offsets[sequence]) // self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens between two places, as int64."""
        tokens = self._tokens[start:stop].astype(np.int64)
        wrong = (tokens < 0) | (tokens >= (self._vocab_size or np.inf))
        if wrong.any():
            at = int(wrong.argmax())
            known = f"the vocabulary of {self._vocab_size:,} tokens" if self._vocab_size else "any vocabulary"
            cause = f"the token {tokens[at]} is beyond {known}. Was the file made with another tokenizer?"
            raise damaged(self.path, (start + at) * self.dtype.itemsize, cause)
        return tokens

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """The places after `start` and before `stop` at which a document begins."""
        # The arrays are not aligned, so NumPy's own search would copy them whole.
        first = bisect.bisect_right(self._firsts, start, key=self.start_of)
        last = bisect.bisect_left(self._firsts, stop, key=self.start_of)
        return np.unique(self._offsets[self._firsts[first:last]]) // self.dtype.itemsize

    def survey(self) -> str:
        """Checks up to 16 million tokens from all over the file. Returns a digest of those and of the whole index."""
        digest = hashlib.sha256(self._index)
        for start in range(0, self.tokens, max(_SPAN, -(-self.tokens // _SPANS))):
            digest.update(self.read(start, start + _SPAN).data)
        return digest.hexdigest()

    def _header(self) -> tuple[np.dtype, int, int]:
        path, size = self.index_path, len(self._index)
        if not _MAGIC.startswith(self._index[: len(_MAGIC)]):
            raise damaged(path, 0, "not the index of a Megatron token file, which starts with MMIDIDX.")
        if size < _HEADER.size:
            raise damaged(path, size, "the file ends inside its header. Is it truncated?")
        _, version, code, sequences, entries = _HEADER.unpack_from(self._index)
        if version != _VERSION:
            raise damaged(path, 9, f"the format's version is {version}, and only {_VERSION} is known.")
        if code not in _TYPES:
            raise damaged(path, 17, f"the type code {code} is not that of an integer type, so these are not tokens.")
        if size != (end := _HEADER.size + 12 * sequences + 8 * entries):
            hint = "Is it truncated?" if size < end else "It is corrupt, or holds more than text."
            raise damaged(path, min(size, end), f"the file has {size} bytes, and its header calls for {end}. {hint}")
        return np.dtype(_TYPES[code]), sequences, entries

    def _check_sequences(self, offsets_at: int) -> int:
        """Returns the bytes that they take."""
        end = 0
        for first in range(0, self.sequences, _CHUNK):
            sizes = self._lengths[first : first + _CHUNK].astype(np.int64) * self.dtype.itemsize
            if (sizes < 0).any():
                at = first + int((sizes < 0).argmax())
                raise damaged(self.index_path, _HEADER.size + 4 * at, f"sequence {at} has a negative length.")
            if (wrong := self._offsets[first : first + _CHUNK] != end + sizes.cumsum() - sizes).any():
                at = first + int(wrong.argmax())
                cause = f"sequence {at} does not start where those before it end. The index is corrupt."
                raise damaged(self.index_path, offsets_at + 8 * at, cause)
            end += int(sizes.sum())
        return end

    def _check_documents(self, firsts_at: int) -> None:
        def corrupt(entry: int) -> Error:
            cause = f"the document index must rise from 0 to the number of sequences, {self.sequences}. It is corrupt."
            return damaged(self.index_path, firsts_at + 8 * entry, cause)

        if self._firsts[:1].tolist() != [0]:
            raise corrupt(0)
        for first in range(1, len(self._firsts), _CHUNK):
            entries = self._firsts[first - 1 : first + _CHUNK]
            if (wrong := (entries[1:] < entries[:-1]) | (entries[1:] > self.sequences)).any():
                raise corrupt(first + int(wrong.argmax()))
        if self._firsts[-1] != self.sequences:
            raise corrupt(len(self._firsts) - 1)


class TokenWriter:
    """What `write_tokens` yields. The columns of the index wait in files of their own, so no memory grows."""

    def __init__(self, tokens: IO[bytes], columns: list[IO[bytes]], vocab_size: int) -> None:
        self._tokens, self._columns, self._vocab_size = tokens, columns, vocab_size
        self._code = 8 if vocab_size <= 1 << 16 else 4
        self.tokens = self.sequences = self.documents = 0

    def add(self, sequence: ArrayLike, *, continues: bool = False) -> None:
        """Adds a sequence of token ids. It opens a document, unless it `continues` the one before."""
        ids = np.asarray(sequence)
        if ids.ndim != 1 or ids.size >> 31 or (ids.size and ids.dtype.kind not in "iu"):
            raise Error(f"A sequence must be a flat list of token ids, not {ids.dtype} of shape {list(ids.shape)}.")
        if len(wrong := ids[(ids < 0) | (ids >= self._vocab_size)]):
            raise Error(f"The token {wrong[0]} is beyond the vocabulary of {self._vocab_size:,} tokens.")
        stored, (lengths, offsets, firsts) = ids.astype(_TYPES[self._code]), self._columns
        if not (continues and self.documents):
            firsts.write(struct.pack("<q", self.sequences))
            self.documents += 1
        lengths.write(struct.pack("<i", ids.size))
        offsets.write(struct.pack("<q", self.tokens * stored.itemsize))
        self._tokens.write(stored.tobytes())
        self.tokens, self.sequences = self.tokens + ids.size, self.sequences + 1

    def _write_index(self, file: IO[bytes]) -> None:
        file.write(_HEADER.pack(_MAGIC, _VERSION, self._code, self.sequences, self.documents + 1))
        for column in self._columns:
            column.seek(0)
            shutil.copyfileobj(column, file)
        file.write(struct.pack("<q", self.sequences))


@contextmanager
def write_tokens(prefix: PathLike, vocab_size: int) -> Iterator[TokenWriter]:
    """Writes PREFIX.bin and PREFIX.idx, which appear once the block ends well. Neither may exist."""
    if whole_number("vocab_size", vocab_size) > 1 << 31:
        raise Error(f"vocab_size must fit in 32 bits, unlike {vocab_size}.")
    index_path, path = _pair(prefix)
    if os.path.basename(prefix) in ("", ".", ".."):
        raise Error(f"{prefix} is a folder. Name a prefix for the two files, such as {os.path.join(prefix, 'corpus')}.")
    _check_free(index_path, path)
    with atomic(index_path) as index, atomic(path) as tokens, ExitStack() as files:
        columns: list[IO[bytes]] = [files.enter_context(tempfile.TemporaryFile(dir=tokens.parent)) for _ in range(3)]
        writer = TokenWriter(files.enter_context(tokens.open("wb")), columns, int(vocab_size))
        yield writer
        writer._write_index(files.enter_context(index.open("wb")))
        _check_free(index_path, path)  # another process may have been given the same prefix


def _check_free(*paths: Path) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise Error(f"{taken[0]} already exists. Remove it, or choose another name.")


def _pair(path: PathLike) -> tuple[Path, Path]:
    """A prefix may have dots of its own."""
    path = Path(os.path.expanduser(as_path(path)))
    prefix = path.with_suffix("") if path.suffix in SUFFIXES else path
    return Path(f"{prefix}.idx"), Path(f"{prefix}.bin")


def _mapped(path: Path) -> mmap.mmap | bytes:
    if os.path.exists(path) and not path.is_file():
        raise Error(f"{path} is not a plain file, so it cannot be mapped into memory.")
    with opened(path) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
