"""Pairs of texts, an input and its target, from JSON Lines or from tab-separated values."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageline.data.text import Inputs, find_files, is_json_lines, read_json_values, read_lines
from stageline.ir.errors import Error, listed

Pair = tuple[str, str]
Fields = tuple[str | None, str | None]

_ROLES = ("input", "target")
_USUAL_FIELDS = (
    ("input", "inputs", "source", "prompt", "input_text", "source_text", "question"),
    ("target", "targets", "output", "completion", "target_text", "answer"),
)


def read_pairs(inputs: Inputs, input_field: str | None = None, target_field: str | None = None) -> list[Pair]:
    """A field that is not named is the one with a usual name. A TSV file needs no header if it has just two columns."""
    pairs: list[Pair] = []
    for path in find_files(inputs):
        read = _json_pairs if is_json_lines(path) else _tsv_pairs
        for number, pair in read(path, (input_field, target_field)):
            if not pair[0].strip():
                raise Error(f"{path}, line {number}: the input is empty.")
            pairs.append(pair)
    return pairs


def _json_pairs(path: Path, fields: Fields) -> Iterator[tuple[int, Pair]]:
    for number, record in read_json_values(path):
        if not isinstance(record, dict):
            raise Error(f"{path}, line {number}: expected an object with an input and a target, in braces.")
        first, second = _chosen(record, fields, f"{path}, line {number}")
        for name in (first, second):
            if not isinstance(record[name], str):
                found = f"{json.dumps(record[name]):.40}"
                raise Error(f"{path}, line {number}: expected text in the field {name!r}, not {found}.")
        yield number, (record[first], record[second])


def _tsv_pairs(path: Path, fields: Fields) -> Iterator[tuple[int, Pair]]:
    rows = [(number, cells) for number, cells in _rows(path) if any(cell.strip() for cell in cells)]
    if not rows:
        return
    number, names = rows[0][0], _trimmed(rows[0][1], 1)
    if len(names) == 1:
        raise Error(f"{path}, line {number}: expected an input and a target with a tab between them, or JSON Lines.")
    has_header = any(fields) or len(names) > 2 or bool({*map(_folded, names)} & {*itertools.chain(*_USUAL_FIELDS)})
    first, second = map(names.index, _chosen(names, fields, f"{path}, line {number}")) if has_header else (0, 1)
    for number, cells in rows[has_header:]:
        if len(cells := _trimmed(cells, len(names))) != len(names):
            raise Error(f"{path}, line {number}: expected {len(names)} columns between tabs, not {len(cells)}.")
        if not has_header or cells != names:  # files that were joined repeat their header
            yield number, (cells[first].strip(), cells[second].strip())


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Quotes are part of the text, unless the whole file is quoted as a spreadsheet does it."""
    lines = [f"{line}\n" for _, line in read_lines(path)]
    csv.field_size_limit(max([csv.field_size_limit(), sum(map(len, lines))]))
    with suppress(csv.Error):
        rows = _parsed(lines, csv.QUOTE_MINIMAL)
        text = {number: "".join(lines[number - 1 : number + "".join(cells).count("\n")]) for number, cells in rows}
        cells = [(cell, _quoted(cell) in text[number]) for number, row in rows for cell in row if cell]
        need_quotes = [is_quoted for cell, is_quoted in cells if re.search('["\t\n]', cell)]
        if all(need_quotes or [is_quoted for _, is_quoted in cells]):
            return rows
    return _parsed(lines, csv.QUOTE_NONE)


def _parsed(lines: list[str], quoting: Any) -> list[tuple[int, list[str]]]:
    """Each row, with the number of the line that it starts on."""
    reader = csv.reader(lines, delimiter="\t", quoting=quoting, strict=True)
    return [(reader.line_num - "".join(cells).count("\n"), cells) for cells in reader]


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _trimmed(cells: list[str], least: int) -> list[str]:
    """Without the empty columns that a spreadsheet leaves at the end."""
    return cells[: max([least, *(place for place, cell in enumerate(cells, 1) if cell.strip())])]


def _chosen(names: Collection[str], fields: Fields, where: str) -> list[str]:
    chosen = []
    for role, field, usual in zip(_ROLES, fields, _USUAL_FIELDS, strict=True):
        found = [name for name in names if _folded(name) in ([_folded(field)] if field else usual)]
        if len(found) != 1:
            wanted = repr(field) if field else f"with a usual name for the {role}"
            problem = f"{'more than one' if found else 'no'} field {wanted}"
            raise Error(f"{where}: there is {problem} among {listed(names) or 'none'}. Name it as --{role}-field.")
        chosen += found
    return chosen


def _folded(name: str) -> str:
    return name.strip().lower()
