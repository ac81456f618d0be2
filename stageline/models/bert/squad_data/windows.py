"""Cutting each context into windows that fit the model: `[CLS] question [SEP] window [SEP]`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stageline.ir.errors import Error, whole_number
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.data.objectives import FRAME
from stageline.models.bert.data.sequences import row_length
from stageline.models.bert.squad_data.examples import Example

_INPUTS = ("input_ids", "token_type_ids", "attention_mask")


class Window(NamedTuple):
    """What leads from a row's positions back to the text."""

    example: int
    first: int  # the position of the window's first token in the row
    offsets: np.ndarray  # [tokens, 2]: the characters of each token in the context
    central: np.ndarray  # [tokens]: whether no other window shows the token with more context


@dataclass(frozen=True)
class Features:
    """One row for each window. `arrays` holds the int64 inputs, [N, S], and `start_labels` and `end_labels`, [N]."""

    arrays: dict[str, np.ndarray]
    windows: list[Window]
    examples: list[Example]

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The arrays without the labels."""
        return {name: self.arrays[name] for name in _INPUTS}


def features(
    examples: Iterable[Example],
    vocabulary: Vocabulary,
    sequence_length: int = 384,
    stride: int | None = None,
    max_question: int = 64,
) -> Features:
    """Windows that start `stride` tokens apart (128, or 64 in rows under 384) and together show the whole context.

    The labels are the positions of the first answer's first and last tokens, or 0 in a window that lacks any of it.
    """
    examples = list(examples)
    length = row_length(sequence_length)
    stride = whole_number("stride", (128 if length >= 384 else 64) if stride is None else stride)
    longest_question = whole_number("max_question", max_question)
    if longest_question >= length - FRAME - len(
        vocabulary.between_texts[1:]
    ):  # or a long question would leave no room for the context
        longest_question = (length - FRAME) // 2
    if not examples:
        raise Error("There are no questions to make windows of.")

    windows, rows, labels = [], [], []
    context = None
    for number, example in enumerate(examples):
        if example.context != context:
            context, (encoding,) = example.context, vocabulary.encode_plain([example.context])
            ids, offsets = np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2)
        question = [
            vocabulary.cls,
            *vocabulary.encode_plain([example.question])[0].ids[:longest_question],
            *vocabulary.between_texts,
        ]
        answer = _answer_tokens(example, offsets)
        for start, stop, central in _slide(len(ids), length - len(question) - 1, stride):
            windows.append(Window(number, len(question), offsets[start:stop], central))
            rows.append(np.concatenate([question, ids[start:stop], [vocabulary.sep]], dtype=np.int32))
            shown = answer and start <= answer[0] and answer[-1] < stop
            labels.append([answer[end] - start + len(question) if shown else 0 for end in (0, -1)])

    real = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    in_window = real & (np.arange(length) >= np.array([window.first for window in windows])[:, None])
    input_ids = np.full(real.shape, vocabulary.pad, np.int64)
    input_ids[real] = np.concatenate(rows)
    arrays = dict(zip(_INPUTS, (input_ids, in_window.astype(np.int64), real.astype(np.int64)), strict=True))
    arrays["start_labels"], arrays["end_labels"] = np.array(labels, np.int64).T.copy()
    return Features(arrays, windows, examples)


def _answer_tokens(example: Example, offsets: np.ndarray) -> range:
    """The context's tokens that overlap the first answer."""
    if not example.answers:
        return range(0)
    _, start, stop = example.answers[0]
    return range(offsets[:, 1].searchsorted(start, "right"), offsets[:, 0].searchsorted(stop, "left"))


def _slide(tokens: int, room: int, stride: int) -> list[tuple[int, int, np.ndarray]]:
    """Each window's start and stop, and the tokens that it shows best: with most context on their poorer side."""
    step = min(stride, room)
    spans = [(start, min(start + room, tokens)) for start in range(0, max(tokens - room, 0) + step, step)]
    best, owners = np.full(tokens, -1.0), np.zeros(tokens, np.int64)
    for index, (start, stop) in enumerate(spans):
        before = np.arange(stop - start)
        context = np.minimum(before, before[::-1]) + 0.01 * (stop - start)
        owners[start:stop][context > best[start:stop]] = index
        best[start:stop] = np.maximum(best[start:stop], context)
    return [(start, stop, owners[start:stop] == index) for index, (start, stop) in enumerate(spans)]
