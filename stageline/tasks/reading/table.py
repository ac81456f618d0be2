"""A job's data as rows, whatever it came in, and a count of the rows that have something wrong."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stageline.data.images import ENDINGS
from stageline.data.tables import find_corpus_files, read_rows
from stageline.data.text import encodable, find_files
from stageline.ir.errors import Error, listed, printable

IMAGE, LABEL = "image", "label"
LEFT_OUT = "left out"

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_SHOWN = 5  # rows, for each kind of fault


class Table:
    """From files, globs or a folder of images by class, or from columns, rows or a data frame in Python."""

    def __init__(self, given: Any) -> None:
        self.rows: list[Mapping[str, Any]] = []
        self.origins: list[tuple[Path | None, int | None]] = []  # each row's file, and its number there
        self._faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        paths = [given] if isinstance(given, str | os.PathLike) else given
        if isinstance(paths, list | tuple) and paths and all(isinstance(x, str | os.PathLike) for x in paths):
            self.name = ", ".join(map(os.fspath, paths))
            for path in paths:
                self._read(path)
        else:
            self.name, self.rows = "The data", _rows_of(given)
            self.origins = [(None, number + 1) for number in range(len(self.rows))]
        if not self.rows:
            raise Error(f"{self.name} has no rows.")
        self.columns = list(dict.fromkeys(name for row in self.rows for name in row))
        self.files = list(dict.fromkeys(file for file, _ in self.origins if file))

    def _read(self, path: Any) -> None:
        images = [file for file in find_files(path) if file.suffix.lower() in ENDINGS]
        if images:
            self.rows += _image_rows(Path(os.path.expanduser(path)), images)
            self.origins += [(file, None) for file in images]
        for file in () if images else find_corpus_files(path):
            for number, row in read_rows(file):
                self.rows.append(row)
                self.origins.append((file, number))

    def __len__(self) -> int:
        return len(self.rows)

    def cells(self, column: str) -> list[Any]:
        """None stands for an empty one."""
        return [None if _is_empty(cell := row.get(column)) else cell for row in self.rows]

    def texts(self, column: str) -> list[str | None]:
        texts: list[str | None] = []
        for at, cell in enumerate(self.cells(column)):
            if isinstance(cell, list | dict | bytes):
                raise Error(f"{self.place(at)}: expected text in the column {column!r}, not {cell!r:.40}.")
            if cell is None:
                self.note(at, f"an empty {column!r}")
            texts.append(None if cell is None else encodable(str(cell)))
        return texts

    def place(self, at: int) -> str:
        file, number = self.origins[at]
        return str(file) if number is None else f"{file}, row {number}" if file else f"Row {number}"

    def note(self, at: int, fault: str, outcome: str = LEFT_OUT, value: object = None) -> None:
        file, number = self.origins[at]
        place = str(file) if number is None else f"{file} row {number}" if len(self.files) > 1 else f"row {number}"
        self._faults[fault, outcome].append(place if value is None else f"{place} ({value!r:.40})")

    def report(self) -> list[str]:
        """Warns once of each kind of fault that has been noted, and returns the same lines."""
        lines = []
        for (fault, outcome), noted in self._faults.items():
            places = list(dict.fromkeys(noted))
            count = f"{len(places):,} of {len(self):,} {'has' if len(places) == 1 else 'have'} {fault}"
            shown = ", ".join(places[:_SHOWN]) + f" and {len(places) - _SHOWN:,} more" * (len(places) > _SHOWN)
            lines.append(f"{self.name}: {count}, and {'is' if len(places) == 1 else 'are'} {outcome}: {shown}.")
            warnings.warn(printable(lines[-1]), stacklevel=3)
        self._faults.clear()
        return lines


def _is_empty(cell: Any) -> bool:
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )


def _image_rows(folder: Path, images: Sequence[Path]) -> list[dict[str, Any]]:
    """An image's class is the first folder below the one that was named."""
    below = [file.relative_to(folder).parts[:-1] if folder.is_dir() else (file.parent.name,) for file in images]
    first = {parts[0] for parts in below if parts}
    if {name.lower() for name in first} <= _SPLITS and any(len(parts) > 1 for parts in below):
        raise Error(f"{folder} holds the parts {listed(sorted(first))}, and not classes. Name one of those folders.")
    return [{IMAGE: file, LABEL: parts[0] if parts else None} for file, parts in zip(images, below, strict=True)]


def _rows_of(given: Any) -> list[Mapping[str, Any]]:
    if hasattr(given, "__arrow_c_stream__"):  # as the frames of pandas, Polars and pyarrow have
        import pyarrow

        return pyarrow.table(given).to_pylist()
    if isinstance(given, Mapping):
        columns = [column.tolist() if hasattr(column, "tolist") else column for column in given.values()]
        if not all(isinstance(x, list | tuple) for x in columns) or len(set(map(len, columns))) > 1:
            raise Error("The data's columns must be lists of one length.")
        return [dict(zip(given, cells, strict=True)) for cells in zip(*columns, strict=True)]
    rows = list(given) if hasattr(given, "__iter__") else [given]
    if not all(isinstance(row, Mapping) for row in rows):
        raise Error(f"The data must be paths, a dict of columns, a list of dicts or a data frame, not {given!r:.60}.")
    return rows


def spelling(name: str) -> str:
    """Without what people vary in a column's name."""
    return re.sub(r"[\s_-]+", "", str(name)).casefold()
