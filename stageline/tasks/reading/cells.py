"""Labels, numbers and lists, as spreadsheets and people write them in a cell."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from stageline.ir.errors import Error

_SEPARATORS = "|;,"
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(([ ']\d{3})+([.,]\d+)?|(\.\d{3})+,\d+)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def as_label(cell: Any) -> str:
    """One spelling for 1, "1" and "1.0", and for True and "TRUE"."""
    text = str(cell).strip()
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def in_order(labels: Iterable[str]) -> list[str]:
    """Whole numbers by their value, so that the classes 0, 1, 2... are their own positions."""
    return sorted(set(labels), key=lambda x: (0, int(x), x) if re.fullmatch(r"-?\d{1,18}", x, re.ASCII) else (1, 0, x))


def as_list(cell: Any) -> list[Any] | None:
    """A list, or one that was written into a CSV as Python or JSON spells it."""
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple) else None


def separator_of(cells: Sequence[Any], surely: bool) -> str | None:
    """What parts several labels in a cell. A comma may be in a name, so each part must also occur in another cell."""
    distinct = {cell for cell in cells if isinstance(cell, str)}
    for mark in _SEPARATORS:
        lists = [{part.strip() for part in cell.split(mark)} for cell in distinct]
        counts = Counter(part for parts in lists for part in parts)
        joined = [parts for parts in lists if len(parts) > 1]
        if joined and (surely or sum(all(counts[x] > 1 for x in parts) for parts in joined) > len(joined) / 2):
            return mark
    return None


def as_numbers(cells: Sequence[Any], what: str) -> list[float | None]:
    """None where a cell holds no finite number. A comma means the same throughout a column."""
    texts = list(map(_plainly, cells))
    commas = [text for text in texts if _DECIMAL_COMMA.fullmatch(text) or _THOUSANDS.fullmatch(text)]
    is_decimal = any(not _THOUSANDS.fullmatch(text) for text in commas)
    groups = any("." in text or text.count(",") > 1 for text in commas)
    if commas and is_decimal == groups:
        raise Error(f"In {what}, the comma in {commas[0]!r} may mark decimals or thousands. Write it with a point.")
    return [_number(text.replace(",", "." if is_decimal else "") if commas else text) for text in texts]


def _plainly(cell: Any) -> str:
    """Without an accountant's ways to write a minus, or the marks between thousands that can mean nothing else."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
    text = re.sub(r"^\(([\d., ]+)\)$|^([\d., ]+)-$", r"-\1\2", text)
    return re.sub(r"[. ']" if "," in text else r"[ ']", "", text) if _GROUPED.fullmatch(text) else text


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    return None
