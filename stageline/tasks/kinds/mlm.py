"""Masked-word prediction, which fits an encoder to a domain's text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.data.datasets import Arrays
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.task import LABELS, LOGITS, LOSS, Example, Examples, Randoms, Task
from stageline.tasks.reading.inputs import Text
from stageline.tasks.reading.table import Table
from stageline.train.session import Session


class OfTokens(Task):
    """A task whose logits are over the vocabulary, and so are scored where they are made."""

    def with_loss(self, b: Builder, logits: Tensor) -> dict[str, Tensor]:
        loss = losses.cross_entropy(logits, b.input(LABELS, "int64", [logits.shape[0], None]))
        return {LOSS: loss} if LOGITS in self.source.outputs else {LOGITS: logits, LOSS: loss}

    def own_logits(self, tensors: heads.Tensors) -> Tensor | None:
        x = tensors[heads.main_output(self.source)]
        return x if x.ndim == 3 and x.shape[2] >= self.inputs.tokens.backend.get_vocab_size(False) else None

    def score(self, session: Session, data: Examples, size: int) -> dict[str, float]:
        loss = session.evaluate(data, batch_size=size)[LOSS]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


class Mlm(OfTokens):
    """A long text is several examples. Each one's target says which of its tokens may be masked."""

    suffix = "ForMaskedLM"

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        tokens = self.inputs.tokens
        if "mask_token" not in tokens.special:
            raise Error(f"The tokenizer of {self.model.name} has no mask token. For a decoder, the task is lm.")
        self.mask, self.words = tokens.id_of("mask_token"), tokens.backend.get_vocab_size(False)
        texts = table.texts(self.input_columns(table)[0])
        if not labelled:
            return [Example(at, Text.of(x)) for at, x in enumerate(self.inputs.encode(table, texts)) if x is not None]
        rows = [at for at, text in enumerate(texts) if text]
        encodings = zip(rows, tokens.encode([texts[at] for at in rows], self.inputs.longest), strict=True)
        parts = ((at, part) for at, whole in encodings for part in (whole, *whole.overflowing))
        return [
            Example(at, Text.of(x), free) for at, x in parts if (free := np.array(x.special_tokens_mask) == 0).any()
        ]

    def batch(self, examples: Sequence[Example], randoms: Randoms, training: bool) -> Arrays:
        if examples[0].target is None:
            return super().batch(examples, randoms, training)
        texts, labels = zip(*map(self._masked, examples, randoms), strict=True)
        return self.inputs.feeds(texts) | {LABELS: self.inputs.padded(labels, losses.IGNORED)}

    def _masked(self, example: Example, random: np.random.Generator) -> tuple[Text, np.ndarray]:
        """As in BERT: of the chosen tokens, a tenth become random ones and a tenth stay."""
        ids, free = example.input.ids, np.flatnonzero(example.target)
        count = max(int(len(free) * self.s.masking_rate + random.random()), 1)
        chosen, fate = random.choice(free, count, replace=False), random.random(count)
        shown, labels = ids.copy(), np.full(len(ids), losses.IGNORED)
        others = np.where(fate < 0.9, random.integers(self.words, size=count), ids[chosen])
        shown[chosen], labels[chosen] = np.where(fate < 0.8, self.mask, others), ids[chosen]
        return Text(shown), labels

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        if (logits := self.own_logits(tensors)) is not None:
            return self.with_loss(b, logits)
        x = tensors[heads.find_ends(self.source, heads.OF_TOKENS).features]
        looked_up = [node.input[0] for node in self.source.nodes if node.op_type == "Gather"]
        tables = [self.source.weights[name] for name in looked_up if name in self.source.weights]
        if x.ndim != 3 or not (tables := [table for table in tables if table.shape[0] >= self.words]):
            raise Error(f"{self.model.name} does not have both a table of words and a result for each token.")
        (words, width), scope = tables[0].shape, self.new_scope("words")
        x = b.op.Gelu(self.dense(b, x, width, "transform"))
        x = b.op.LayerNormalization(x, b.weight(f"{scope}/gain", np.ones(width, np.float32)))
        bias = b.weight(f"{scope}/bias", np.zeros(words, np.float32))
        return self.with_loss(b, x @ tensors[tables[0].name].T + bias)

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        """The likeliest word for each mask token."""
        best = (
            row[: len(x.input.ids)][x.input.ids == self.mask].argmax(1)
            for row, x in zip(results, examples, strict=True)
        )
        return {
            "prediction": [[self.inputs.tokens.backend.decode([int(n)], False).strip() for n in row] for row in best]
        }
