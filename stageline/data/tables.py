"""Tables in Parquet, Arrow, CSV or JSON Lines: one column of text a few rows at a time, or all of their rows."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from stageline.data.binary import opened
from stageline.data.text import (
    Inputs,
    find_files,
    is_json_lines,
    is_text,
    read_json,
    read_json_lines,
    read_json_values,
    read_lines,
)
from stageline.ir.errors import Error, listed

_STARTS = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_ENDINGS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_BESIDE_TABLES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "README.md")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_DELIMITERS = ",;\t"
_ROWS, _BUFFER = 256, 1 << 20  # that are read at a time
_LOOKED_AT, _LONGEST_HEADER = 20, 1 << 16  # lines and characters
_COLUMN_NAME = re.compile(r"\s*(|[^\W\d][\w.:#()/-]*( [\w.:#()/-]+){0,2})\s*")


def find_corpus_files(inputs: Inputs) -> list[Path]:
    """Without the notes that a published data set keeps beside its tables."""
    files = find_files(inputs)
    if any(path.suffix.lower() in _ENDINGS for path in files):
        return [path for path in files if path.name not in _BESIDE_TABLES]
    return files


def columnar_format(path: Path) -> str | None:
    """The name counts too, so that a file with a damaged start is reported as that."""
    if path.is_file():
        with opened(path) as file:
            start = file.read(8)
        if found := next(
            (kind for mark, kind in _STARTS.items() if start.startswith(mark) and not is_text(path)), None
        ):
            return found
    return _ENDINGS.get(path.suffix.lower())


def read_documents(path: Path, field: str) -> Iterator[str] | None:
    """The text in each row, or None if the file is no table. Rows with no value are passed over."""
    if kind := columnar_format(path):
        return _columnar(path, kind, field)
    if is_json_lines(path):
        return read_json_lines(path, field)
    if delimiter := _delimiter(path, field):
        return _separated(path, delimiter, field)
    return None


def read_rows(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Each row's cells by column, with the number that a spreadsheet or an editor shows beside it.

    A file that is no table has the one column "text", with a row for each line.
    """
    if kind := columnar_format(path):
        return list(enumerate(_columnar_rows(path, kind), 1))
    if path.suffix.lower() in _WORKBOOKS:
        raise Error(f"{path} is a workbook. Save its sheet as CSV, in UTF-8.")
    if is_json_lines(path):
        return [(number, x if isinstance(x, dict) else {"text": x}) for number, x in _json_rows(path)]
    if not (delimiter := _delimiter(path, "text")):
        return [(number, {"text": line}) for number, line in read_lines(path) if line.strip()]
    rows = list(_separated_rows(path, delimiter))
    if not rows:
        return []
    if len(rows) > 2 and _names_groups(*(row.cells for row in rows[:3])):
        rows = rows[1:]
    names = [name.strip() or f"column {at + 1}" for at, name in enumerate(rows[0].cells)]
    if _is_data(rows[0].cells, [row.cells for row in rows[1:]]):
        names, rows = [f"column {at + 1}" for at in range(len(names))], [rows[0], *rows]
    if twice := [name for name in set(names) if names.count(name) > 1]:
        raise Error(f"{path} has more than one column named {twice[0]!r}. Rename one.")
    return [(row.number, dict(itertools.zip_longest(names, row.cells[: len(names)]))) for row in rows[1:]]


def _names_groups(first: list[str], second: list[str], third: list[str]) -> bool:
    """Whether the first row has merged cells above the real header, which has usual names or words above numbers."""
    if all(cell.strip() for cell in first[1:]) or not all(any(map(str.isalpha, cell)) for cell in second):
        return False
    is_named = any(cell.strip().lower() in ("text", "label") for cell in second)
    return is_named or any(re.fullmatch(r"[-\d.,]+", cell.strip()) for cell in third)


def _is_data(first: list[str], others: list[list[str]]) -> bool:
    """Whether there is no header: a cell of the first row is a fraction, or one of a few that fill its column."""
    if any(re.fullmatch(r"\s*-?\d+[.,]\d+\s*", cell) for cell in first):
        return True
    columns = ([row[at] for row in others if at < len(row)] for at in range(len(first)))
    repeating = ((cell, column) for cell, column in zip(first, columns, strict=True) if len(set(column)) < len(column))
    is_named = any(cell.strip().lower() in ("text", "label") for cell in first)
    return len(first) > 1 and not is_named and any(cell.strip() and cell in column for cell, column in repeating)


def _json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """One value on each line, or one list of them all."""
    first = next((line for _, line in read_lines(path, _LONGEST_HEADER) if line.strip()), "")
    return enumerate(read_json(path), 1) if first.lstrip().startswith("[") else read_json_values(path)


def _columnar_rows(path: Path, kind: str) -> list[dict[str, Any]]:
    from pyarrow import parquet

    rows: list[dict[str, Any]] = []
    with _blaming(path, kind, lambda: len(rows)), path.open("rb") as file:
        if kind == "Parquet":
            table = parquet.ParquetFile(file, page_checksum_verification=True)
            schema, batches = table.schema_arrow, table.iter_batches(_ROWS)
        else:
            schema, batches = _open_arrow(file)
        for batch in batches:
            batch.validate(full=True)
            rows += batch.to_pylist()
    for column, names in _class_names(schema.metadata or {}).items():
        for row in (row for row in rows if column in row):
            cell = row[column]
            row[column] = [names.get(x) for x in cell] if isinstance(cell, list) else names.get(cell)
    return rows


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """The datasets library stores classes as numbers, and their names beside the table."""
    found = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                found[column] = dict(enumerate(inner["names"]))
    return found


def _column(path: Path, names: Sequence[str], field: str) -> int:
    alike = [at for at, name in enumerate(names) if name.strip().lower() == field.strip().lower()]
    found = [at for at in alike if names[at] == field] or alike
    if len(found) != 1:
        problem = f"{'more than one' if found else 'no'} column {field!r}"
        raise Error(f"{path} is a table with {problem} among {listed(names) or 'none'}. Name one as --text-field.")
    return found[0]


def _columnar(path: Path, kind: str, field: str) -> Iterator[str]:
    row = 0
    with _blaming(path, kind, lambda: row):
        for column in _parquet_batches(path, field) if kind == "Parquet" else _arrow_batches(path, field):
            column.validate(full=True)
            for value in column.to_pylist():
                if not isinstance(value, str | None):
                    raise Error(f"{path}, row {row + 1}: expected text in the column {field!r}, not {value!r:.40}.")
                row += 1
                if value is not None:
                    yield value


@contextmanager
def _blaming(path: Path, kind: str, rows_read: Callable[[], int]) -> Iterator[None]:
    import pyarrow  # a run that reads no table can do without

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = "".join(filter(str.isprintable, str(error).strip().partition("\n")[0])).rstrip(".: ")
        raise Error(f"{path}, row {rows_read() + 1}: the {kind} file is truncated or corrupt ({cause}).") from None


def _parquet_batches(path: Path, field: str) -> Iterator[Any]:
    from pyarrow import parquet

    options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as file, parquet.ParquetFile(file, **options) as table:
        names = table.schema_arrow.names
        name = names[_column(path, names, field)]
        for group in range(table.num_row_groups):  # across groups, the library keeps what it has read
            yield from (batch.column(0) for batch in table.iter_batches(_ROWS, [group], [name], use_threads=False))


def _arrow_batches(path: Path, field: str) -> Iterator[Any]:
    with path.open("rb") as file:
        schema, batches = _open_arrow(file)
        at = _column(path, schema.names, field)
        for batch in batches:
            yield from (batch.column(at).slice(start, _ROWS) for start in range(0, batch.num_rows, _ROWS))


def _open_arrow(file: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches, of either of the two forms."""
    from pyarrow import ipc

    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = ipc.open_file(file) if indexed else ipc.open_stream(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader


def _delimiter(path: Path, field: str) -> str | None:
    """Of a file that is named as a table of separated values, or that starts as one does."""
    numbered = itertools.islice(read_lines(path, _LONGEST_HEADER), _LOOKED_AT)
    lines = [f"{line}\n" for _, line in numbered if line.strip()]
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', "".join(lines[:1])):  # as Excel reads it
        return declared[1]
    headers = {each: next(csv.reader(lines[:1], delimiter=each), []) for each in _DELIMITERS}
    delimiter = max(headers, key=lambda each: len(headers[each]))
    header = [name.strip().lower() for name in headers[delimiter]]
    if named := {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return delimiter if len(header) > 1 else "\t" if ".tsv" in named else ","
    if len(header) < 2 or not all(map(_COLUMN_NAME.fullmatch, header)) or f"{delimiter} " in lines[0]:
        return None
    widths = [len(row) for row in csv.reader(lines[1:], delimiter=delimiter)]
    alike = len(widths) > 2 and set(widths[:-1]) == {len(header)}  # the last may be cut short
    return delimiter if alike or field.lower() in header else None


class _Row(NamedTuple):
    number: int
    line: int  # that it starts on
    cells: list[str]


def _separated(path: Path, delimiter: str, field: str) -> Iterator[str]:
    rows = _separated_rows(path, delimiter)
    if header := next(rows, None):
        at = _column(path, header.cells, field)
        for row in rows:
            if len(row.cells) <= at:
                raise _misshapen(path, delimiter, header.cells, row)
            yield row.cells[at]


def _separated_rows(path: Path, delimiter: str) -> Iterator[_Row]:
    """The header, and then the rows that are neither blank nor the header again."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    reader = csv.reader((f"{line}\n" for _, line in read_lines(path)), delimiter=delimiter, strict=True)
    header: list[str] = []
    line, titles = 1, _titles(path, delimiter)
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)) and cells != header and number > titles:
                header, row = header or cells, _Row(number, line, cells)
                if any(map(str.strip, cells[len(header) :])):
                    raise _misshapen(path, delimiter, header, row)
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{path}, line {line}: the quotes in this row do not pair up ({error}).") from None


def _titles(path: Path, delimiter: str) -> int:
    """The rows before the header: Excel's "sep=", or titles of one cell above a table of several columns."""
    lines = (f"{line}\n" for _, line in itertools.islice(read_lines(path, _LONGEST_HEADER), _LOOKED_AT))
    rows = list(csv.reader(lines, delimiter=delimiter))
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    first = next((number for number, cells in enumerate(filled) if len(cells) > 1), 0)
    if first and all(map(_COLUMN_NAME.fullmatch, filled[first])):
        widths = [len(row) for row in rows[first:-1] if row]  # the last may be cut short
        is_set_apart = not filled[first - 1] or len(rows[0]) == 1
        if is_set_apart and len(widths) > 2 and len(set(widths)) == 1:
            return first
    return int(bool(rows) and "".join(rows[0][:1]).startswith("sep="))


def _misshapen(path: Path, delimiter: str, header: list[str], row: _Row) -> Error:
    advice = f"A text with {delimiter!r} in it needs quotes."
    return Error(f"{path}, line {row.line}: expected {len(header)} columns, not {len(row.cells)}. {advice}")
