"""One label, or several, for a text, a pair of texts or an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.data.values import TRUTHS
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.classes import Classes, f1
from stageline.tasks.kinds.task import LABELS, LOGITS, LOSS, Example, Examples, joined
from stageline.tasks.reading import columns
from stageline.tasks.reading.cells import as_label, as_list, separator_of
from stageline.tasks.reading.table import Table
from stageline.train.session import Session

_USUAL = ["label_text", "label", "labels", "category", "class", "intent", "sentiment", "target", "topic", "categories"]
_USUAL += ["tags", "tag", "y"]


class Classify(Classes):
    suffix, takes_images = "ForSequenceClassification", True

    @property
    def several(self) -> bool:
        return self.record["multi_label"]

    def learn(self, table: Table) -> None:
        targets = self._targets(table)
        self.record |= {"inputs": self.input_columns(table, targets), "targets": targets}
        cells, asked = table.cells(targets[0]), self.s.multi_label
        if asked is False and len(targets) > 1:
            raise Error("Several columns of labels mean several labels for an example, and --multi-label is false.")
        mark = None if asked is False else separator_of(cells, surely=bool(asked))
        has_lists = asked is not False and any(as_list(cell) is not None for cell in cells)
        self.record |= {"multi_label": bool(asked or mark or has_lists or len(targets) > 1), "separator": mark}
        if len(targets) > 1:
            self.record["labels"] = targets
        else:
            self.choose_labels(table, [label for labels in self._named(table) for label in labels or ()])

    def _targets(self, table: Table) -> list[str]:
        """With no usual name, several columns of 0 and 1 are a label each."""
        if not (self.record.get("targets") or self.s.label_column or columns.by_name(table, _USUAL)):
            ticked = [
                name for name in table.columns if {*map(as_label, table.cells(name))} in ({"0", "1"}, {"true", "false"})
            ]
            if len(ticked) > 1:
                return ticked
        return self.label_columns(table, _USUAL)

    def _named(self, table: Table) -> list[list[str] | None]:
        """Each row's labels."""
        targets = self._targets(table)
        if len(targets) > 1:
            rows = (
                [TRUTHS.get(as_label(x or 0).lower()) for x in row]
                for row in zip(*map(table.cells, targets), strict=True)
            )
            return [None if None in row else [x for x, on in zip(self.labels, row, strict=True) if on] for row in rows]
        return [None if cell is None else self._parts(cell) for cell in table.cells(targets[0])]

    def _parts(self, cell: Any) -> list[str]:
        parts, mark = as_list(cell) if self.several else None, self.record["separator"]
        if parts is None:
            parts = str(cell).split(mark) if mark else [cell]
        return [label for label in map(as_label, parts) if label]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        taken = self._targets(table) if labelled else columns.by_name(table, _USUAL)
        inputs = self.inputs.read(table, self.input_columns(table, taken))
        numbers = {label: number for number, label in enumerate(self.labels)}
        targets: list[Any] = []
        for at, labels in enumerate(self._named(table) if labelled else ()):
            unknown = [label for label in labels or () if label not in numbers]
            if labels is None or unknown:
                fault = "a label that the training data lacks" if unknown else "no label"
                table.note(at, fault, value=next(iter(unknown), None))
                targets.append(None)
            else:
                targets.append(np.isin(self.labels, labels).astype(np.float32) if self.several else numbers[labels[0]])
        return joined(inputs, targets if labelled else None)

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        ends = heads.find_ends(self.source)
        logits = self.logits(b, tensors, self.pooled(tensors, ends.features), ends)
        if self.several:
            labels = b.input(LABELS, "float32", [logits.shape[0], len(self.labels)])
            return {LOGITS: logits, LOSS: losses.binary_cross_entropy(logits, labels)}
        return {LOGITS: logits, LOSS: losses.cross_entropy(logits, b.input(LABELS, "int64", logits.shape[:1]))}

    def score(self, session: Session, data: Examples, size: int) -> dict[str, float]:
        logits, right = self.results(session, data, size), self.targets(data.examples)
        if self.several:
            guessed, right = logits > 0, right > 0
            loss = float((np.logaddexp(0, logits) - logits * right).mean())
            scores = {"loss": loss, "accuracy": float((guessed == right).all(1).mean())}
        else:
            scores, classes = self.compare(logits, right), np.arange(len(self.labels))
            guessed, right = logits.argmax(1)[:, None] == classes, right[:, None] == classes
        return scores | {"f1": f1((guessed & right).sum(0), guessed.sum(0), right.sum(0))}

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        if not self.several:
            return {
                "prediction": [self.labels[n] for n in results.argmax(1)],
                "confidence": softmax(results, 1).max(1).tolist(),
            }
        chosen = [np.flatnonzero(row > 0) for row in results]
        return {
            "prediction": [[self.labels[n] for n in row] for row in chosen],
            "confidence": [expit(row[at]).tolist() for row, at in zip(results, chosen, strict=True)],
        }

    def config(self) -> dict[str, Any]:
        return super().config() | {"problem_type": f"{'multi' if self.several else 'single'}_label_classification"}
