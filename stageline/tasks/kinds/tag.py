"""A label for each word of a text, such as the kind of name that it is part of."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.data.text import encodable
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.classes import Classes, f1
from stageline.tasks.kinds.task import LABELS, LOGITS, LOSS, Example, Examples, joined
from stageline.tasks.reading import columns
from stageline.tasks.reading.cells import as_label, as_list
from stageline.tasks.reading.table import Table
from stageline.train.session import Session

_USUAL = ("tags", "ner_tags", "labels", "label", "tag", "ner", "pos_tags", "upos")


class Words(NamedTuple):
    ids: np.ndarray
    owners: np.ndarray  # each token's word, or -1
    count_of_words: int
    types: int = 0

    @property
    def firsts(self) -> np.ndarray:
        """Whether each token starts a word."""
        return (self.owners >= 0) & (np.diff(self.owners, prepend=-1) != 0)


class Tag(Classes):
    """Every piece of a word trains on its label, with I- for B- after the first. A word is scored by its first."""

    suffix = "ForTokenClassification"

    def learn(self, table: Table) -> None:
        targets = self.label_columns(table, _USUAL)
        self.record |= {"inputs": self.input_columns(table, targets), "targets": targets}
        rows = [_items(cell) for cell in table.cells(targets[0])]
        if max(map(len, rows)) < 2:
            raise Error(
                f"{table.name} has one tag in each row. It needs a row for each text, with all its words' tags."
            )
        self.choose_labels(table, [as_label(tag) for tags in rows for tag in tags])

    def find_inputs(self, table: Table, taken: Sequence[str]) -> list[str]:
        usual = ("tokens", "words", *columns.TEXTS)
        return columns.find(table, "--text-column", self.s.text_column, usual, [columns.is_varied], taken)[:1]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        taken = self.label_columns(table, _USUAL) if labelled else columns.by_name(table, _USUAL)
        rows = [_items(cell) for cell in table.cells(self.input_columns(table, taken)[0])]
        encodings = self.inputs.encode(table, [encodable(" ".join(words)) or None for words in rows])
        inputs = [None if x is None else _aligned(x, words) for x, words in zip(encodings, rows, strict=True)]
        for at in (at for at, words in enumerate(inputs) if words is None):
            table.note(at, "no words")
        if not labelled:
            return joined(inputs, None)
        pairs = enumerate(zip(inputs, table.cells(taken[0]), strict=True))
        return joined(inputs, [words and self._pieces(table, at, words, cell) for at, (words, cell) in pairs])

    def _pieces(self, table: Table, at: int, words: Words, cell: Any) -> np.ndarray | None:
        tags, numbers = [as_label(tag) for tag in _items(cell)], {label: n for n, label in enumerate(self.labels)}
        if len(tags) != words.count_of_words:
            table.note(at, "another number of tags than of words")
            return None
        if unknown := [tag for tag in tags if tag not in numbers]:
            table.note(at, "a label that the training data lacks", value=unknown[0])
            return None
        first = np.array([numbers[tag] for tag in tags])
        later = np.array([numbers.get(f"I-{tag[2:]}" if tag[:2] == "B-" else tag, numbers[tag]) for tag in tags])
        return np.where(
            words.owners < 0, losses.IGNORED, np.where(words.firsts, first[words.owners], later[words.owners])
        )

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return self.inputs.padded([x.target for x in examples], losses.IGNORED)

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        ends = heads.find_ends(self.source, heads.OF_TOKENS)
        if (features := tensors[ends.features]).ndim != 3:
            raise Error(f"{self.model.name} gives one result for a text, and the task tag needs one for each token.")
        logits = self.logits(b, tensors, features, ends)
        return {LOGITS: logits, LOSS: losses.cross_entropy(logits, b.input(LABELS, "int64", [logits.shape[0], None]))}

    def score(self, session: Session, data: Examples, size: int) -> dict[str, float]:
        logits = _by_word(self.results(session, data, size), data.examples)
        right = [x.target[x.input.firsts] for x in data.examples]
        scores = self.compare(np.concatenate(logits), np.concatenate(right))
        if not any(label.startswith(("B-", "I-")) for label in self.labels):
            return scores
        guessed, wanted = self._entities([row.argmax(1) for row in logits]), self._entities(right)
        return scores | {"f1": f1(len(guessed & wanted), len(guessed), len(wanted))}

    def _entities(self, rows: Sequence[np.ndarray]) -> set[tuple[int, int, int, str]]:
        """Each has its row, its first and last word, and its kind."""
        found: list[tuple[int, int, int, str]] = []
        for row, numbers in enumerate(rows):
            for at, (mark, _, kind) in enumerate(self.labels[number].partition("-") for number in numbers):
                if mark in ("I", "E", "L") and found and (found[-1][0], *found[-1][2:]) == (row, at - 1, kind):
                    found[-1] = (*found[-1][:2], at, kind)
                elif kind:
                    found.append((row, at, at, kind))
        return set(found)

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        """A word that was cut off, or that the tokenizer drops, has None."""
        rows = []
        for logits, (_, words, _) in zip(_by_word(results, examples), examples, strict=True):
            tags = dict(zip(words.owners[words.firsts].tolist(), logits.argmax(1), strict=True))
            rows.append([self.labels[tags[at]] if at in tags else None for at in range(words.count_of_words)])
        return {"prediction": rows}


def _items(cell: Any) -> list[str]:
    """A list, or what spaces part."""
    items = as_list(cell)
    return [] if cell is None else str(cell).split() if items is None else list(map(str, items))


def _aligned(encoding: Encoding, words: Sequence[str]) -> Words:
    """The words were joined by spaces, so they are tokenised as in a running text. A token's end shows its word."""
    ends = list(itertools.accumulate(len(word) + 1 for word in words))
    owners = np.minimum(np.searchsorted(ends, [end for _, end in encoding.offsets], "right"), len(words) - 1)
    return Words(np.array(encoding.ids, np.int32), np.where(encoding.special_tokens_mask, -1, owners), len(words))


def _by_word(results: Any, examples: Sequence[Example]) -> list[np.ndarray]:
    return [row[: len(x.input.ids)][x.input.firsts] for row, x in zip(results, examples, strict=True)]
