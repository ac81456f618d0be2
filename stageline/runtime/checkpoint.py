"""Checkpoints: a folder with one safetensors file, so that replacing one is a single rename.

The file holds every weight under its own name, optimizer state as `stageline/<slot>/<weight>`, and each adapter's
`alpha / rank` as `stageline/lora_scale/<weight>`. Its metadata key `stageline` is JSON: the format's version, the
counters, the caller's extras, and CRC-32Cs of all of these.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, atomic, check_not_a_pointer

FILE = "checkpoint.safetensors"
FORMAT = 1


@dataclass
class Progress:
    """All that a checkpoint holds besides tensors."""

    step: int = 0
    skipped: int = 0
    seed: int = 0
    optimizer: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    loss_scale: float = 2.0**16  # if it is dynamic
    steady: int = 0  # updates since that changed


def save_checkpoint(folder: PathLike, tensors: Mapping[str, np.ndarray], progress: Progress) -> None:
    try:
        body = {"progress": asdict(progress), "checksums": {name: _checksum(array) for name, array in tensors.items()}}
        text = json.dumps({"format": FORMAT, **body, "checksum": _json_checksum(body)})
    except (TypeError, ValueError) as error:
        raise Error(f"A checkpoint's extras must be plain JSON data: {error}") from None
    if "__metadata__" in tensors:
        raise Error("A checkpoint cannot hold a weight named '__metadata__', which safetensors reserves. Rename it.")
    folder = as_path(folder)
    replacing = folder.is_dir()
    with atomic(folder / FILE if replacing else folder) as scratch:
        if not replacing:
            scratch.mkdir()
        file = scratch if replacing else scratch / FILE
        file.touch()
        mode = file.stat().st_mode  # what the user's umask gives; the library would make the file private
        try:
            save_file(dict(tensors), file, {"stageline": text})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        file.chmod(mode)


def read_progress(folder: PathLike) -> Progress:
    return _read(folder, lambda name: False)[1]


def read_checkpoint(folder: PathLike, *, state: bool = True) -> tuple[dict[str, np.ndarray], Progress]:
    """The weights, with the optimizer's `state` unless that is not wanted."""
    return _read(folder, lambda name: state or not name.startswith("stageline/"))


def _read(folder: PathLike, wanted: Callable[[str], bool]) -> tuple[dict[str, np.ndarray], Progress]:
    path = Path(folder) if as_path(folder).is_file() else Path(folder) / FILE
    if not path.is_file():
        raise Error(f"{folder} is not a checkpoint: it has no {FILE}.")
    check_not_a_pointer(path)
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["stageline"])
            if header["format"] != FORMAT:
                raise Error(
                    f"{path} is in checkpoint format {header['format']}, and this release reads {FORMAT}. Upgrade."
                )
            body = {key: header[key] for key in ("progress", "checksums")}
            if _json_checksum(body) != header["checksum"]:
                raise Error(f"{path} is damaged: the checksum of its header, at offset 8, does not match.")
            progress = Progress(**header["progress"])
            arrays = {name: file.get_tensor(name) for name in header["checksums"] if wanted(name)}
    except (SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        raise Error(
            f"{path} is cut short, damaged or not a checkpoint. Its header, at offset 8, gave: {error}"
        ) from None
    for name, array in arrays.items():
        if _checksum(array) != header["checksums"][name]:
            raise Error(
                f"{path} is damaged: the checksum of {name!r}, at offset {_offset(path, name)}, does not match."
            )
    return arrays, progress


def _checksum(array: np.ndarray) -> int:
    import google_crc32c  # a session that never saves can do without

    data, checksum = array.reshape(-1).view(np.uint8), google_crc32c.Checksum()
    for start in range(0, data.size, 2**20):
        checksum.update(data[start : start + 2**20].tobytes())
    return int.from_bytes(checksum.digest(), "big")


def _json_checksum(body: Any) -> int:
    return _checksum(np.frombuffer(json.dumps(json.loads(json.dumps(body)), sort_keys=True).encode(), np.uint8))


def _offset(path: Path, name: str) -> int:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size + json.loads(file.read(size))[name]["data_offsets"][0]
