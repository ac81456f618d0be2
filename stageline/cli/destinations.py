"""The file that a command will write, checked and reserved before any work is done."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from stageline.data.formats.arrays import locate
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.external import stored_files
from stageline.ir.files import check_destination, try_lock
from stageline.ir.printing import format_bytes
from stageline.runtime.distributed.world import world


@contextmanager
def reserved(path: str, model: str | Source, data: Iterable[str] = (), copies_model: bool = False) -> Iterator[None]:
    """Inside, no other command may be given `path`. It is none of the files of the `model` or the `data`."""
    own = model.files if isinstance(model, Source) else _files_of(model) if os.path.exists(path) else []
    check_destination(path, [*own, *(locate(each)[1] for each in data)])
    if path.endswith(os.sep):
        raise Error(f"{path} is not the name of an ordinary file. Name a file to write.")
    target, size = Path(path).absolute(), sum(map(os.path.getsize, own)) if copies_model else 0
    with ExitStack() as stack:
        world().alone(lambda: stack.enter_context(_locked(target, size)))
        yield


def _files_of(model: str) -> list[Path]:
    """What is wrong with them is for the model's reader to say."""
    if os.path.isfile(model):
        with suppress(OSError, DecodeError):
            return stored_files(onnx.load(model, "protobuf", load_external_data=False), Path(model))
    return [Path(model)]


@contextmanager
def _locked(target: Path, size: int) -> Iterator[None]:
    """The lock goes with the process, however that ends. Folders that stay empty are removed again."""
    lock = target.with_name(f".{target.name}.lock")
    with ExitStack() as stack:
        try:
            for folder in (folder for folder in reversed(target.parents) if not folder.exists()):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove, folder)
            if size > (free := shutil.disk_usage(target.parent).free):
                raise Error(f"{target} will take {format_bytes(size)}, and its disk has {format_bytes(free)} free.")
            file = stack.enter_context(lock.open("a"))
        except OSError as error:
            raise Error(f"Cannot write {target}: {error.strerror}.") from None
        if not try_lock(file):
            raise Error(f"Another run is going to write {target}. Give this one a file of its own.")
        stack.callback(_remove, lock)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()
