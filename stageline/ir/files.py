"""Checking paths, and writing files so that a reader sees the old content or the new, never a part."""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stageline.ir.errors import Error

PathLike = str | os.PathLike[str]
RUN_MARK = ".stageline-run"  # a folder that has this file holds a run's outputs
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise Error(f"Expected a path, not {path!r}.")
    return Path(path)


def check_not_a_pointer(path: PathLike, start: bytes | None = None) -> None:
    """`start` is what the file starts with, if that has been read. Other faults are left to the file's reader."""
    if start is None and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(len(_LFS_POINTER))
    if start and start.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def check_destination(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Refuses, before any work is done, a file that cannot be written or that would replace an input."""
    target = Path(os.path.abspath(as_path(path)))
    if os.path.isdir(target):
        raise Error(f"{path} is a folder. Name a file to write.")
    _check_is_ordinary(target)
    if os.path.exists(target) and any(os.path.exists(each) and target.samefile(each) for each in inputs):
        raise Error(f"Writing {path} would replace one of the inputs. Choose another name.")
    folder = next(parent for parent in target.parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Error(f"Cannot write {path}: {folder} is not a folder that you may write in.")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path to make a file or folder at. It takes the name `path` once it is whole and on disk.

    A file replaces an existing file. A folder replaces only an empty folder.
    """
    path = Path(os.path.abspath(as_path(path)))
    _check_is_ordinary(path)
    scratch = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            _flush(written)
        os.replace(scratch, path)
        _flush(path.parent)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            scratch.unlink()


def try_lock(file: IO[str]) -> bool:
    """False if someone else holds the lock. It lasts until the file is closed or the process ends, however it does."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network file systems have no locks
        pass
    return True


def _check_is_ordinary(path: Path) -> None:
    """Renaming onto a device or a pipe would replace it."""
    if os.path.exists(path) and not (path.is_file() or path.is_dir()):
        raise Error(f"{path} is not the name of an ordinary file. Name a file to write.")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
