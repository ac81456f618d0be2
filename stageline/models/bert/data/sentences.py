"""Finding the sentences and documents in a corpus.

A corpus is one stream of sentences, in which an empty string ends a document, so that no document is ever held whole.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from stageline.data.tables import find_corpus_files, read_documents
from stageline.data.text import Inputs, read_lines
from stageline.ir.errors import Error

END_OF_DOCUMENT = ""

_LONGEST = 1 << 16  # characters; longer lines are read in pieces
_LONGEST_HEADING = 120
_STOP = r"""(?:[.!?]["'”’)\]]*|[。！？।؟][”」』）]*)"""
# A stop after an initial or a title, or before a small letter, is taken for an abbreviation's.
_SENTENCE_END = re.compile(rf"(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bMrs)(?<!\bSt){_STOP}(?:\s+(?![\sa-z])|(?<=[。！？」』]))")
_ENDS_SENTENCE = re.compile(rf"{_STOP}$")


def read_sentences(inputs: Inputs, field: str = "text") -> Iterator[str]:
    """The sentences of text files, where blank lines part documents, and of tables, with a document a row."""
    for path in find_corpus_files(inputs):
        if (documents := read_documents(path, field)) is not None:
            yield from split_documents(text.splitlines() for text in documents)
        else:
            yield from _plain_sentences(path)


def split_documents(documents: Iterable[str | Iterable[str]]) -> Iterator[str]:
    """The sentences of documents. Each is its paragraphs, or one string with blank lines between wrapped paragraphs."""
    for document in documents:
        if not isinstance(document, Iterable):
            raise Error(f"A document must be a string or a list of strings, not {type(document).__name__}.")
        for paragraph in re.split(r"\n\s*\n", document) if isinstance(document, str) else document:
            if not isinstance(paragraph, str):
                raise Error(f"A paragraph must be a string, not {type(paragraph).__name__}.")
            yield from _split(paragraph)
        yield END_OF_DOCUMENT


def _plain_sentences(path: Path) -> Iterator[str]:
    lines, heading = 0, False
    for _, line in read_lines(path, _LONGEST):
        if line := line.strip():
            lines += 1
            heading = lines == 1 and len(line) <= _LONGEST_HEADING and not _ENDS_SENTENCE.search(line)
            yield from _split(line)
        elif lines:
            # A heading that stands between blank lines is no document: it opens the next one.
            if not heading:
                yield END_OF_DOCUMENT
            lines = 0
    yield END_OF_DOCUMENT


def _split(paragraph: str) -> Iterator[str]:
    paragraph = unicodedata.normalize("NFC", paragraph)  # a cased vocabulary has "é", and not "e" with an accent after
    start = 0
    for stop in [*(match.end() for match in _SENTENCE_END.finditer(paragraph)), len(paragraph)]:
        if sentence := paragraph[start:stop].strip():
            yield sentence
        start = stop
