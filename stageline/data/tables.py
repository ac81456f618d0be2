"""One column of text from a table: Parquet, Arrow, CSV or JSON Lines, a few rows at a time."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stageline.data.binary import opened
from stageline.data.text import Inputs, find_files, is_json_lines, is_text, read_json_lines, read_lines
from stageline.ir.errors import Error, listed

_STARTS = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_ENDINGS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_BESIDE_TABLES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "README.md")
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


def _column(path: Path, names: Sequence[str], field: str) -> int:
    alike = [at for at, name in enumerate(names) if name.strip().lower() == field.strip().lower()]
    found = [at for at in alike if names[at] == field] or alike
    if len(found) != 1:
        problem = f"{'more than one' if found else 'no'} column {field!r}"
        raise Error(f"{path} is a table with {problem} among {listed(names) or 'none'}. Name one as --text-field.")
    return found[0]


def _columnar(path: Path, kind: str, field: str) -> Iterator[str]:
    import pyarrow  # a run that reads no table can do without

    row = 0
    try:
        for column in _parquet_batches(path, field) if kind == "Parquet" else _arrow_batches(path, field):
            column.validate(full=True)
            for value in column.to_pylist():
                if not isinstance(value, str | None):
                    raise Error(f"{path}, row {row + 1}: expected text in the column {field!r}, not {value!r:.40}.")
                row += 1
                if value is not None:
                    yield value
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = "".join(filter(str.isprintable, str(error).strip().partition("\n")[0])).rstrip(".: ")
        raise Error(f"{path}, row {row + 1}: the {kind} file is truncated or corrupt ({cause}).") from None


def _parquet_batches(path: Path, field: str) -> Iterator[Any]:
    from pyarrow import parquet

    options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as file, parquet.ParquetFile(file, **options) as table:
        names = table.schema_arrow.names
        name = names[_column(path, names, field)]
        for group in range(table.num_row_groups):  # across groups, the library keeps what it has read
            yield from (batch.column(0) for batch in table.iter_batches(_ROWS, [group], [name], use_threads=False))


def _arrow_batches(path: Path, field: str) -> Iterator[Any]:
    from pyarrow import ipc

    with path.open("rb") as file:
        indexed = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = ipc.open_file(file) if indexed else ipc.open_stream(file)
        at = _column(path, reader.schema.names, field)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader:
            yield from (batch.column(at).slice(start, _ROWS) for start in range(0, batch.num_rows, _ROWS))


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


def _separated(path: Path, delimiter: str, field: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    reader = csv.reader((f"{line}\n" for _, line in read_lines(path)), delimiter=delimiter, strict=True)
    header: list[str] = []
    at, line = 0, 1  # that the row starts on
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header and not (line == 1 and cells[0].startswith("sep=")):
                if not header:
                    header, at = cells, _column(path, cells, field)
                elif len(cells) <= at or any(map(str.strip, cells[len(header) :])):
                    advice = f"A text with {delimiter!r} in it needs quotes."
                    raise Error(f"{path}, line {line}: expected {len(header)} columns, not {len(cells)}. {advice}")
                else:
                    yield cells[at]
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{path}, line {line}: the quotes in this row do not pair up ({error}).") from None
