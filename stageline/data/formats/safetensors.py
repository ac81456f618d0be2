"""Reads safetensors files, whole or sharded."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from stageline.data.binary import damaged, read_span
from stageline.data.formats.tensors import Stored, Tensors
from stageline.data.text import read_json_object
from stageline.ir.errors import Error

_HEADER_START = 8
_DTYPES: dict[str, Any] = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "BOOL": bool,
}


def read_safetensors(path: Path) -> Tensors:
    """The tensors of a .safetensors file, or of all the shards that a .safetensors.index.json lists."""
    stored: dict[str, Stored] = {}
    for file in _shards(path) if path.suffix == ".json" else [path]:
        start, header = _header(file)
        stored |= {
            name: Stored(tuple(entry["shape"]), partial(_read, file, start, name, entry))
            for name, entry in header.items()
            if name != "__metadata__"
        }
    return Tensors(path, stored)


def _shards(index: Path) -> list[Path]:
    places = read_json_object(index).get("weight_map")
    if not isinstance(places, dict):
        raise Error(f"{index} has no weight_map, so it is not an index of safetensors shards.")
    for name in places.values():
        if not isinstance(name, str) or "/" in name or name in ("", ".", "..") or not name.isprintable():
            raise Error(f"{index} names the shard {name!r}, which is not a file in its own folder.")
    return [index.parent / name for name in sorted(set(places.values()))]


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the header. The library judges it, but cannot give NumPy every float type."""
    lead = read_span(path, 0, _HEADER_START + 1, "the start of a safetensors file")
    if not lead.endswith(b"{"):
        raise damaged(path, 0, "not a safetensors file.")
    size = int.from_bytes(lead[:_HEADER_START], "little")
    text = read_span(path, _HEADER_START, size, "the header")
    try:
        with safetensors.safe_open(path, "numpy"):
            return _HEADER_START + size, json.loads(text)
    except (safetensors.SafetensorError, ValueError) as error:
        if "incomplete" in str(error).lower():
            cause = "the file does not end where its header says. Is it truncated?"
            raise damaged(path, path.stat().st_size, cause) from None
        raise damaged(path, _HEADER_START, f"the header is corrupt: {str(error)!r}.") from None


def _read(path: Path, start: int, name: str, entry: dict[str, Any]) -> np.ndarray:
    if entry["dtype"] not in _DTYPES:
        raise Error(f"{path}: {name!r} has the type {entry['dtype']}, which is not supported.")
    first, last = entry["data_offsets"]
    data = read_span(path, start + first, last - first, repr(name))
    return np.frombuffer(data, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
