"""Finding a table's columns: as they are named, by their usual names, or where there is no doubt by their content."""

import re
import statistics
from collections.abc import Callable, Collection, Sequence
from typing import Any

from stageline.ir.errors import Error, listed
from stageline.tasks.reading.table import Table, spelling

Usual = Sequence[str]  # each is a name, or several with spaces between them that go together. The first found wins.
Test = Callable[[list[Any]], bool]  # of a column's cells that are not empty

TEXTS = ["text", "sentence", "content", "review", "comment", "comment_text", "message", "tweet", "utterance", "body"]
TEXTS += ["document", "description", "query", "question", "input"]
PAIRS = ["sentence1 sentence2", "premise hypothesis", "text1 text2", "text_a text_b", "sentence_a sentence_b"]
PAIRS += ["text text_pair", "question1 question2", "question sentence", "query passage", "question passage"]

_NUMBERING = re.compile(r"|id|idx|index|uid|guid|row|no\.?|#|unnamed:\d+|indexlevel\d+")
_LOOKED_AT = 2000  # rows


def named(table: Table, name: str) -> str | None:
    alike = [column for column in table.columns if spelling(column) == spelling(name)]
    if name not in alike and len(alike) > 1:
        raise Error(f"{table.name} has the columns {listed(alike)}, and either could be {name!r}. Rename one.")
    return name if name in alike else next(iter(alike), None)


def by_name(table: Table, usual: Usual, taken: Collection[str] = ()) -> list[str]:
    for names in usual:
        found = [named(table, name) for name in names.split()]
        if all(column is not None and column not in taken for column in found):
            return [column for column in found if column is not None]
    return []


def find(
    table: Table,
    flag: str,
    given: Sequence[str],
    usual: Usual,
    tests: Sequence[Test],
    taken: Collection[str] = (),
    count: int = 1,
) -> list[str]:
    """The `given` columns, or usual ones, or else the `count` that are left when the `tests` are applied in turn."""
    if missing := [name for name in given if named(table, name) is None]:
        raise Error(f"{table.name} has no column {missing[0]!r}. Its columns are {listed(table.columns, 20)}.")
    if found := [named(table, name) or name for name in given] or by_name(table, usual, taken):
        return found
    left = [name for name in table.columns if name not in taken and not _NUMBERING.fullmatch(spelling(name))]
    cells = {name: [x for x in table.cells(name)[:_LOOKED_AT] if x is not None] for name in left}
    for test in tests:
        left = [name for name in left if cells[name] and test(cells[name])]
        if len(left) == count:
            return left
    role = flag.removeprefix("--").removesuffix("-column")
    raise Error(f"Which of {table.name}'s columns {listed(table.columns, 20)} is the {role}? Say so with {flag}.")


def as_before(table: Table, before: Sequence[str]) -> list[str]:
    """The columns that have the names of those in the training data, if all are there."""
    found = [named(table, name) for name in before]
    return [] if None in found else [name for name in found if name is not None]


def is_anything(cells: list[Any]) -> bool:
    return True


def has_words(cells: list[Any]) -> bool:
    return statistics.fmean(isinstance(x, str) and any(map(str.isalpha, x)) for x in cells) > 0.5


def is_varied(cells: list[Any]) -> bool:
    return len(set(map(str, cells))) > len(cells) / 2


def is_prose(cells: list[Any]) -> bool:
    """Several words, or a long run of a script that has no spaces."""
    return statistics.fmean(len(x.split()) > 2 or (len(x) > 10 and not x.isascii()) for x in map(str, cells)) > 0.5


def repeats(cells: list[Any]) -> bool:
    return not is_varied(cells) and len(set(map(str, cells))) > 1


TEXT_TESTS = (has_words, is_varied, is_prose)
