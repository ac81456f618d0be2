"""A number, or several, for a text, a pair of texts or an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.task import LABELS, LOGITS, LOSS, Example, Examples, Task, joined
from stageline.tasks.reading import columns
from stageline.tasks.reading.cells import as_numbers
from stageline.tasks.reading.table import Table
from stageline.train.session import Session

_USUAL = ("label", "score", "target", "rating", "value", "similarity", "labels", "y")


class Regress(Task):
    """The model gives the data's own units. The loss is in deviations, so that one rate suits prices and shares."""

    suffix, takes_images = "ForSequenceClassification", True

    def learn(self, table: Table) -> None:
        targets = self._targets(table)
        self.record |= {"inputs": self.input_columns(table, targets), "targets": targets}
        numbers = np.array([row for row in self._numbers(table) if row is not None])
        if not len(numbers):
            raise Error(f"{table.name} has no numbers in {targets[0]!r}. Is the task classify?")
        deviation = numbers.std(0)
        self.record |= {"mean": numbers.mean(0).tolist(), "deviation": np.where(deviation, deviation, 1).tolist()}

    def _targets(self, table: Table) -> list[str]:
        return self.label_columns(table, _USUAL, [lambda cells: not columns.has_words(cells)])

    def _numbers(self, table: Table) -> list[Any]:
        each = [as_numbers(table.cells(name), f"{table.name}'s {name!r}") for name in self._targets(table)]
        return [None if None in row else row for row in zip(*each, strict=True)]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        taken = self._targets(table) if labelled else columns.by_name(table, _USUAL)
        targets = self._numbers(table) if labelled else None
        for at in (at for at, row in enumerate(targets or ()) if row is None):
            table.note(at, "no number to predict", value=table.rows[at].get(taken[0]) or None)
        return joined(self.inputs.read(table, self.input_columns(table, taken)), targets)

    def assume(self, classes: Sequence[str]) -> None:
        super().assume(classes)
        targets = list(self.s.label_column) or ["value"]
        self.record |= {"targets": targets, "mean": [0.0] * len(targets), "deviation": [1.0] * len(targets)}

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        mean, deviation = (np.array(self.record[name], np.float32) for name in ("mean", "deviation"))
        standard = self.dense(b, self.pooled(tensors, heads.find_ends(self.source).features), len(mean))
        labels = b.input(LABELS, "float32", [standard.shape[0], len(mean)])
        return {LOGITS: standard * deviation + mean, LOSS: losses.mse(standard, (labels - mean) / deviation)}

    def score(self, session: Session, data: Examples, size: int) -> dict[str, float]:
        guessed, right = self.results(session, data, size), self.targets(data.examples)
        errors = guessed - right
        scores = {"loss": ((errors / self.record["deviation"]) ** 2).mean(), "rmse": np.sqrt((errors**2).mean())}
        scores["mae"] = abs(errors).mean()
        if (spread := guessed.std(0) * right.std(0)).all():
            scores["correlation"] = (((guessed - guessed.mean(0)) * (right - right.mean(0))).mean(0) / spread).mean()
        return {name: float(score) for name, score in scores.items()}

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        names = ["prediction"] if results.shape[1] == 1 else [f"predicted {x}" for x in self.record["targets"]]
        return dict(zip(names, results.T.tolist(), strict=True))

    def config(self) -> dict[str, Any]:
        numbered = list(enumerate(self.record["targets"]))
        names = {"id2label": {str(n): name for n, name in numbered}, "label2id": {name: n for n, name in numbered}}
        return names | {"problem_type": "regression"}
