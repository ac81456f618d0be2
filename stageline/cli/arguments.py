"""The arguments that the commands for any ONNX file share."""

import argparse
import os
from pathlib import Path

from stageline.data.hub import could_name_a_model

_FOR_TASKS = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".xlsx"}
_FOR_TASKS |= {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}

_SHAPES = "a typical shape, such as ids=8,128 (default: 1 for a dynamic first axis, and 64 for any other)"

PUBLISHED = "an .onnx file, or a folder or hub name with one or with the weights of a family of ours"


def model_parser(command: str, about: str, model: str = "an .onnx file") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"stageline {command}", description=about, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help=model)
    return parser


def add_data(parser: argparse.ArgumentParser) -> None:
    about = "CSV, TSV, JSON Lines, Parquet or a folder of images; "
    about += "or an .npz file whose arrays are named as the inputs, INPUT.npy, or INPUT=FILE.npy"
    parser.add_argument("data", nargs="+", metavar="DATA", help=about)


def model_file(model: str) -> str:
    """For arrays: the ONNX file in a folder or on the hub, or else the name as it is."""
    if not os.path.isdir(model) and (os.path.lexists(model) or "/" not in model or not could_name_a_model(model)):
        return model
    from stageline.tasks.reading.published import Published  # a plain file need not wait for the families

    return str(Published(model).file or model)


def is_arrays(data: str) -> bool:
    """Any file that is not plainly a table, a text or an image is left to the reader of arrays."""
    path = Path(data)
    endings = {ending.lower() for ending in path.suffixes[-2:]}
    return path.suffix.lower() in (".npy", ".npz") or not (path.is_dir() or endings & _FOR_TASKS)


def add_shapes(parser: argparse.ArgumentParser, about: str = _SHAPES) -> None:
    parser.add_argument("--shape", type=_shape, action="append", default=[], metavar="INPUT=SIZES", help=about)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    parts = sizes.split(",") if sizes else []
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected an input and its sizes, such as ids=8,128, not {text!r}")
    return name, list(map(int, parts))
