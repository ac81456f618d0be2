"""Named arrays in NumPy's files. Pickles are never read."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.files import PathLike, atomic


def locate(argument: str) -> tuple[str, Path]:
    """The name and file in `NAME=FILE`. A file alone is named by its stem."""
    name, _, path = argument.partition("=")
    return (name, Path(path)) if path and not os.path.exists(argument) else (Path(argument).stem, Path(argument))


def read_arrays(arguments: Iterable[str]) -> dict[str, np.ndarray]:
    """All the arrays of .npz files, and of .npy files, which are mapped rather than read."""
    arrays: dict[str, np.ndarray] = {}
    for argument in arguments:
        for name, array in _read(*locate(argument)).items():
            if name in arrays:
                raise Error(f"The data has two arrays named {name!r}; the second is in {argument}.")
            arrays[name] = array
    return arrays


def _read(name: str, path: Path) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {name: content}
        with content:
            return {key: np.asarray(content[key]) for key in content}
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path} is not a whole .npz or .npy file of plain arrays. Pickled objects are not read.") from None


def write_arrays(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file. `np.savez` would take an array named "file" for its own argument."""
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(str) if array.dtype.hasobject else array)
