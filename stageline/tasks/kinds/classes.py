"""What the tasks that choose among classes share: their head, their labels in config.json, and their scores."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from stageline.builder.builder import Builder
from stageline.ir.errors import Error, listed, printable
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.task import Task
from stageline.tasks.reading.cells import in_order
from stageline.tasks.reading.table import Table

_SHOWN = 15  # confusions


class Classes(Task):
    @property
    def labels(self) -> list[str]:
        return self.record["labels"]

    def assume(self, classes: Sequence[str]) -> None:
        labels = list(classes) or own_labels(self.model.config)
        if len(set(labels)) < max(len(labels), 2):
            raise Error(f"The task {self.s.task} needs two different labels or more. Give --classes, or some data.")
        self.record |= {"labels": labels, "multi_label": bool(self.s.multi_label)}

    def choose_labels(self, table: Table, found: Sequence[str]) -> None:
        """In the model's own order, if it has just these."""
        labels, own = in_order(found), own_labels(self.model.config)
        if len(labels) < 2:
            raise Error(f"{table.name} needs at least two different labels, and has {listed(labels) or 'none'}.")
        if len(labels) > max(0.9 * len(found), 50):
            column = self.record["targets"][0]
            raise Error(f"Nearly every row has a {column!r} of its own, so those are no classes. Is the task regress?")
        spellings = Counter(label.casefold() for label in labels)
        if alike := [label for label in labels if spellings[label.casefold()] > 1]:
            message = f"{table.name}: these labels differ only in case, and are separate classes: {listed(alike)}."
            warnings.warn(printable(message), stacklevel=2)
        self.record["labels"] = own if sorted(own) == sorted(labels) else labels

    def logits(self, b: Builder, tensors: heads.Tensors, features: Tensor, ends: heads.Ends) -> Tensor:
        """The model's own head stays if it has these classes, by name or by number."""
        count = len(self.labels)
        is_own = self.labels in (own_labels(self.model.config), [str(n) for n in range(count)])
        if is_own and ends.logits and (old := tensors[ends.logits]).shape[-1] == count and old.ndim == features.ndim:
            return old
        return self.dense(b, features, count)

    def config(self) -> dict[str, Any]:
        numbered = list(enumerate(self.labels))
        return {"id2label": {str(n): label for n, label in numbered}, "label2id": {label: n for n, label in numbered}}

    def compare(self, logits: np.ndarray, right: np.ndarray) -> dict[str, float]:
        """The loss and the accuracy. It also keeps the worst confusions."""
        guessed = logits.argmax(1)
        wrong = Counter(zip(right[right != guessed].tolist(), guessed[right != guessed].tolist(), strict=True))
        self.confusions = [(self.labels[a], self.labels[b], count) for (a, b), count in wrong.most_common(_SHOWN)]
        loss = -log_softmax(logits, 1)[np.arange(len(right)), right].mean()
        return {"loss": float(loss), "accuracy": float((guessed == right).mean())}


def own_labels(config: dict[str, Any]) -> list[str]:
    names = config.get("id2label") or {}
    return [str(names.get(str(number))) for number in range(len(names))]


def f1(both: Any, guessed: Any, right: Any) -> float:
    """From counts. With one for each class, it is the mean over the classes that occur."""
    total = np.atleast_1d(guessed + right)
    return float((2 * np.atleast_1d(both)[total > 0] / total[total > 0]).mean()) if total.any() else 0.0
