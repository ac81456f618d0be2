"""Reading SQuAD's JSON."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from stageline.data.text import read_json
from stageline.data.values import truth
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike


class Answer(NamedTuple):
    """The characters `start` to `stop` of a context, and the text that a prediction is scored against."""

    text: str
    start: int
    stop: int


class Example(NamedTuple):
    """A question. Its `answers` are empty if it is `unanswerable`, and also in a file that gives none."""

    id: str
    question: str
    context: str
    answers: tuple[Answer, ...] = ()
    unanswerable: bool = False


def read_examples(path: PathLike) -> list[Example]:
    """The questions of a file in the format of SQuAD 1.1 or 2.0. Their texts are in NFC, as a corpus's are."""
    examples: dict[str, Example] = {}
    for article, where in _items(read_json(path), "data", f"{path}: $"):
        for paragraph, paragraph_at in _items(article, "paragraphs", where):
            context = _field(paragraph, "context", str, paragraph_at)
            for question, question_at in _items(paragraph, "qas", paragraph_at):
                example = _example(question, context, question_at)
                if examples.setdefault(example.id, example) is not example:
                    raise Error(f"{question_at} has the id {example.id!r}, which an earlier question has too.")
    if not examples:
        raise Error(f"{path} holds no questions.")
    return list(examples.values())


def _example(entry: Any, context: str, where: str) -> Example:
    question = _composed(_field(entry, "question", str, where))
    name = str(_field(entry, "id", str | int, where))
    if truth(f"{where}.is_impossible", entry.get("is_impossible") or False):
        return Example(name, question, _composed(context), unanswerable=True)
    answers = _items(entry, "answers", where) if entry.get("answers") is not None else ()
    return Example(name, question, _composed(context), tuple(_answer(answer, context, at) for answer, at in answers))


def _answer(entry: Any, context: str, where: str) -> Answer:
    text = _composed(_field(entry, "text", str, where))
    stated = _field(entry, "answer_start", int | float | str, where)
    if not re.fullmatch(r"\s*-?\d{1,12}(\.0*)?\s*", str(stated)):
        raise Error(f"{where}.answer_start must be a whole number, not {stated!r}.")
    start = int(float(stated))
    if (composed := _composed(context)) != context:
        start, context = len(_composed(context[: max(start, 0)])), composed

    # Offsets drift when a context is edited or was counted in other units, so the nearest occurrence is taken.
    pattern = re.compile(r"\s+".join(map(re.escape, text.split())), re.IGNORECASE)
    exact = pattern.match(context, start) if start >= 0 else None
    match = exact or min(pattern.finditer(context), key=lambda found: abs(found.start() - start), default=None)
    if match and match.group():
        return Answer(text, *match.span())
    raise Error(f"{where}: the answer {text!r} is {'not in its context' if text.strip() else 'empty'}.")


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _items(parent: Any, name: str, where: str) -> Iterator[tuple[Any, str]]:
    """The items of a list, each with its place in the file."""
    return ((item, f"{where}.{name}[{index}]") for index, item in enumerate(_field(parent, name, list, where)))


def _field(parent: Any, name: str, kind: Any, where: str) -> Any:
    if not isinstance(parent, dict):
        raise Error(f"{where} must be an object with the field {name!r}, not {json.dumps(parent):.40}. Is this SQuAD?")
    if name not in parent:
        raise Error(f"{where} has no field {name!r}, only {listed(parent) or 'none'}. Is this SQuAD?")
    if not isinstance(parent[name], kind):
        wanted = {list: "a list", str: "a string"}.get(kind, "a string or a whole number")
        raise Error(f"{where}.{name} must be {wanted}, not {json.dumps(parent[name]):.40}.")
    return parent[name]
