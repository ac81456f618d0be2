"""Embeddings in which a text lies nearer to its own partner than to any other in the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.data.datasets import Arrays
from stageline.frontend.attaching.feeding import with_computed_feeds
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.task import LABELS, LOSS, Example, Examples, Randoms, Task, joined
from stageline.tasks.reading import columns
from stageline.tasks.reading.published import MODULES
from stageline.tasks.reading.table import Table
from stageline.train.session import Session

SCALE = 20.0  # on the cosines

_PAIRS = ["anchor positive", "query positive", "query pos", "query document", "question context", "query context"]
_PAIRS += ["question answer", "query answer", *columns.PAIRS]
_NEGATIVES = ("negative", "neg", "hard_negative")
_TOGETHER = "{}/together"  # a feed with all of an example's texts
_SCORED = 1024  # anchors at a time


class Embed(Task):
    """An example is an anchor, its positive and perhaps a negative. Its target numbers those two, by their text."""

    suffix, result = "Model", "sentence_embedding"

    def find_inputs(self, table: Table, taken: Sequence[str]) -> list[str]:
        tests = [columns.has_words, columns.is_prose]
        found = columns.find(table, "--text-column", self.s.text_column, _PAIRS, tests, count=2)
        if len(found) < 2:
            raise Error("The task embed needs an anchor and its positive. Give --text-column for each.")
        if not self.s.text_column and (scored := columns.by_name(table, ("label", "score"))):
            raise Error(
                f"The task embed takes every pair for a match, but {table.name} has a {scored[0]!r}. "
                "Use classify or regress, or keep only the matches and name both with --text-column."
            )
        return found if self.s.text_column else [*found, *columns.by_name(table, _NEGATIVES)]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        if not labelled:
            usual = (*columns.TEXTS, *self.record.get("inputs", ()))
            found = columns.find(table, "--text-column", self.s.text_column, usual, columns.TEXT_TESTS)
            return joined(self.inputs.read(table, found[:1]), None)
        rows = zip(*(self.inputs.read(table, [name]) for name in self.input_columns(table)), strict=True)
        inputs, numbers = [None if None in row else row for row in rows], dict[bytes, int]()
        targets = [row and [numbers.setdefault(x.ids.tobytes(), len(numbers)) for x in row[1:]] for row in inputs]
        return joined(inputs, targets)

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        features = heads.find_ends(self.source, (self.result, *heads.OF_TOKENS, *heads.OF_EXAMPLES)).features
        modules = self.model.folder / MODULES
        if not features.endswith(self.result) and modules.is_file() and b".Dense" in modules.read_bytes():
            raise Error(f"{self.model.name} has a Dense module outside its graph. Export it with {self.result}.")
        x, count = self.pooled(tensors, features), len(self.record.get("inputs", ())) or 2  # with no data, pairs
        self.record |= {"pooling": self.pooling, "width": x.shape[1]}
        unit = x / b.op.Sqrt(b.op.Max((x * x).sum(1, keepdims=True), 1e-24))
        together = unit.reshape(-1, count, x.shape[1])
        numbers = b.input(LABELS, "int64", [None, count - 1])
        cosines = together[:, 0] @ together[:, 1:].reshape(-1, x.shape[1]).T
        own = b.op.Range(0, b.op.Shape(numbers)[0], 1) * (count - 1)
        # Another copy of an anchor's own positive is no negative.
        is_copy = (numbers[:, :1] == numbers.reshape(1, -1)) & (own[:, None] != b.op.Range(0, b.op.Size(numbers), 1))
        return {self.result: unit, LOSS: losses.cross_entropy(b.op.Where(is_copy, -1e4, SCALE * cosines), own)}

    def fed(self, source: Source) -> Source:
        """In training the first axis counts examples, so that neither shuffling nor a micro-batch parts their texts."""
        source = super().fed(source)
        if LABELS not in source.feeds:
            return source
        names = self.inputs.names.values()
        if isinstance(source.feeds[self.inputs.names["ids"]].shape[0], int):
            raise Error(f"{self.model.name} fixes its batch size, and the task embed needs that to be dynamic.")

        def flattened(b: Builder) -> dict[str, Tensor]:
            shape = ["examples", "texts", "tokens"]
            return {x: b.op.Flatten(b.input(_TOGETHER.format(x), source.feeds[x].dtype, shape), axis=2) for x in names}

        return with_computed_feeds(source, flattened)

    def batch(self, examples: Sequence[Example], randoms: Randoms, training: bool) -> Arrays:
        if examples[0].target is None:
            return super().batch(examples, randoms, training)
        feeds = self.inputs.feeds([text for x in examples for text in x.input])
        together = {_TOGETHER.format(name): x.reshape(len(examples), -1, x.shape[1]) for name, x in feeds.items()}
        return together | {LABELS: self.targets(examples)}

    def score(self, session: Session, data: Examples, size: int) -> dict[str, float]:
        """Each anchor seeks its positive among all the held-out positives and negatives, each taken once."""
        candidates = {n: text for x in data.examples for n, text in zip(x.target, x.input[1:], strict=True)}
        places = {number: place for place, number in enumerate(candidates)}
        texts = [*(x.input[0] for x in data.examples), *candidates.values()]
        alone = Examples(self, [Example(0, [text], 0) for text in texts])
        anchors, others = np.split(self.results(session, alone, size), [len(data.examples)])
        right, ranks, loss = np.array([places[x.target[0]] for x in data.examples]), list[int](), 0.0
        for start in range(0, len(anchors), _SCORED):
            logs = log_softmax(SCALE * anchors[start : start + _SCORED] @ others.T, 1)
            own = np.take_along_axis(logs, right[start : start + _SCORED, None], 1)
            ranks += (logs >= own).sum(1).tolist()
            loss -= float(own.sum())
        recalls = {f"recall@{most}": float(np.mean(np.array(ranks) <= most)) for most in (1, 10)}
        return {"loss": loss / len(ranks), **recalls, "mrr": float(np.mean(1 / np.maximum(ranks, 1)))}

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        return {"embedding": results.tolist()}
