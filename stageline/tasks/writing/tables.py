"""Writing predictions: as JSON Lines or Parquet for a program, or as CSV in which a spreadsheet runs nothing."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stageline.data.text import encodable
from stageline.ir.errors import Error, listed
from stageline.ir.files import atomic

Columns = Mapping[str, Sequence[Any]]

_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in _ENDINGS:
        raise Error(f"Predictions are a table, so the name {path} must end in one of {listed(_ENDINGS)}.")


def write_table(path: Path, columns: Columns) -> None:
    ending = path.suffix.lower()
    with atomic(path) as scratch:
        if ending == ".parquet":
            _write_parquet(scratch, columns)
        elif ending == ".jsonl":
            rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
            scratch.write_text("".join(json.dumps(row, default=_plain) + "\n" for row in rows))
        else:
            text = separated(columns, "\t" if ending == ".tsv" else ",")
            scratch.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig"))  # Excel needs the mark


def separated(columns: Columns, delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        map(_cell, row) for row in (columns, *zip(*columns.values(), strict=True))
    )
    return encodable(text.getvalue())


def _cell(value: Any) -> str:
    """An apostrophe goes before text that a spreadsheet would take for a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_plain)
    text = "" if value is None else _plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _plain(value: Any) -> str:
    return f"{len(value)} bytes" if isinstance(value, bytes) else str(value)


def _write_parquet(path: Path, columns: Columns) -> None:
    import pyarrow
    from pyarrow import parquet

    arrays = {}
    for name, cells in columns.items():
        try:
            arrays[name] = pyarrow.array(cells)
        except (pyarrow.ArrowException, UnicodeError, OverflowError):  # paths, or cells of several types
            arrays[name] = pyarrow.array([None if cell is None else encodable(_plain(cell)) for cell in cells])
    parquet.write_table(pyarrow.table(arrays), path)
