"""Tokenising a corpus into shards, once, for any sequence length.

A shard has three columns: `tokens`, and the offset in it at which each of its `sentences` and `documents` ends.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stageline.data.tables import find_corpus_files
from stageline.data.text import Inputs
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.bert.data.sentences import END_OF_DOCUMENT, read_sentences, split_documents
from stageline.models.bert.data.shards import ShardWriter
from stageline.models.bert.data.tokenizer_options import TOKENS
from stageline.models.bert.data.vocabulary import Vocabulary

CORPUS = "BERT corpus"
SHORTEST = 2  # tokens in a sentence or a document, so that any of them can be cut into an A and a B

_SHARD_TOKENS = 1 << 26
_BATCH_CHARACTERS = 1 << 17


@dataclass
class Summary:
    """What a corpus held. Many `unknown` tokens mean that the vocabulary does not suit it."""

    documents: int = 0
    sentences: int = 0
    tokens: int = 0
    unknown: int = 0


def prepare(inputs: Inputs, folder: PathLike, vocabulary: Vocabulary, *, field: str = "text") -> Summary:
    """Writes text files, or the `field` of tables, to a new `folder` as token shards and a vocabulary."""
    files = find_corpus_files(inputs)
    origin = f"{files[0]} and the other inputs" if files[1:] else str(files[0])
    return _write(read_sentences(files, field), origin, folder, vocabulary)


def prepare_documents(documents: Iterable[str | Iterable[str]], folder: PathLike, vocabulary: Vocabulary) -> Summary:
    """As `prepare`. A document is a list of paragraphs, or a string with blank lines between wrapped paragraphs."""
    sentences = split_documents([documents] if isinstance(documents, str) else documents)
    return _write(sentences, "the documents", folder, vocabulary)


def check_unused(folder: PathLike) -> None:
    if os.path.exists(path := as_path(folder)) and (not path.is_dir() or any(path.glob("*"))):
        raise Error(f"{folder} already exists. Remove it, or prepare into another folder.")


def _write(sentences: Iterable[str], origin: str, folder: PathLike, vocabulary: Vocabulary) -> Summary:
    check_unused(folder)
    types = {"tokens": "<u2" if len(vocabulary) <= 1 << 16 else "<i4", "sentences": "<i8", "documents": "<i8"}
    summary = Summary()
    with atomic(folder) as scratch:
        writer = ShardWriter(scratch, CORPUS, types)
        tokens: list[int] = []
        sentence_ends: list[int] = []
        document_ends: list[int] = []

        def flush() -> None:
            writer.append(tokens=tokens, sentences=sentence_ends, documents=document_ends)
            summary.documents += len(document_ends)
            summary.sentences += len(sentence_ends)
            summary.tokens += len(tokens)
            summary.unknown += tokens.count(vocabulary.unk)
            del tokens[:], sentence_ends[:], document_ends[:]

        for ids, ends_document in _without_scraps(_encoded(sentences, vocabulary)):
            tokens += ids
            end = writer.sizes["tokens"] + len(tokens)
            sentence_ends.append(end)
            if ends_document or end >= _SHARD_TOKENS:
                document_ends.append(end)
            if len(tokens) >= _BATCH_CHARACTERS or end >= _SHARD_TOKENS:
                flush()
            if end >= _SHARD_TOKENS:
                writer.end_shard()
        if tokens or writer.sizes["tokens"]:
            flush()
            writer.end_shard()
        if not summary.tokens:
            raise Error(f"There is no text in {origin}, or only a single token.")
        if vocabulary.is_a_list:
            vocabulary.save(scratch / TOKENS)
        else:
            vocabulary.save_tokenizer(scratch)
        writer.finish(lower_case=vocabulary.lower_case, vocabulary=vocabulary.fingerprint, **vars(summary))
    return summary


def _encoded(sentences: Iterable[str], vocabulary: Vocabulary) -> Iterator[list[int] | None]:
    """Each sentence's ids, and None at the end of a document."""
    for batch in _batches(_spaced(sentences) if vocabulary.keeps_spaces else sentences):
        for sentence, encoding in zip(batch, vocabulary.encode_plain(batch), strict=True):
            yield None if sentence == END_OF_DOCUMENT else encoding.ids


def _spaced(sentences: Iterable[str]) -> Iterator[str]:
    """With the space that parted each from the one before it in its document."""
    for before, sentence in itertools.pairwise(itertools.chain([END_OF_DOCUMENT], sentences)):
        yield sentence if END_OF_DOCUMENT in (before, sentence) else f" {sentence}"


def _batches(sentences: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for sentence in sentences:
        batch.append(sentence)
        characters += len(sentence) + 20  # even an empty one costs memory
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _without_scraps(encoded: Iterable[list[int] | None]) -> Iterator[tuple[list[int], bool]]:
    """Each sentence, and whether it ends a document. One too short joins a neighbour, in its document if it has one."""
    held: list[int] = []  # the last whole sentence, which waits to learn what follows it
    scrap: list[int] = []
    ended = False
    for ids in encoded:
        if ids is None:
            if held and not ended:
                held, scrap, ended = held + scrap, [], True
        elif len(scrap := scrap + ids) >= SHORTEST:
            if held:
                yield held, ended
            held, scrap, ended = scrap, [], False
    if held:
        yield held + scrap, True
