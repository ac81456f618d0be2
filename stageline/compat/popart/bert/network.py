"""Our BERT on weights that are stored as Graphcore stores them, with its token layout, masks and heads."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from stageline.builder.attending import Visibility
from stageline.builder.builder import Builder
from stageline.compat.popart.bert.config import BertConfig, architecture
from stageline.compat.popart.bert.names import WORD_BIAS, is_left_out, tensor_table
from stageline.compat.popart.bert.placement import Placement
from stageline.ir.dtypes import FLOAT32
from stageline.ir.errors import Error
from stageline.ir.graph import Place, Role
from stageline.models.bert import network
from stageline.models.bert.weights.names import WORD_EMBEDDINGS
from stageline.ops.tensor import Tensor

_PADDING, _OTHER_SEQUENCE = -1000.0, -10000.0  # added to the scores of hidden keys


class Network(network.Bert):
    """The weights of its graph have Graphcore's names and no content. Token tensors are [batch, length]."""

    def __init__(self, theirs: BertConfig, placement: Placement) -> None:
        super().__init__(Builder(), architecture(theirs))
        self.theirs, self.placement, self.table = theirs, placement, tensor_table(theirs)
        self.homes = {part: name for name, stored in self.table.items() for part in stored.parts}

    def logits(self, ids: Tensor, positions: Tensor, types: Tensor, masks: Sequence[Tensor]) -> list[Tensor]:
        theirs, placement = self.theirs, self.placement
        with self.at(placement.words):
            words = self.look_up("word", ids)
            words = words if theirs.update_embedding_dict else self.b.detach(words)
        with self.at(placement.embeddings):
            x = self.embed(words, types, positions)
        for index, place in enumerate(placement.layers):
            with self.at(place):  # each stage works out the mask itself, which is less to send
                x = self.layer(x, f"bert/encoder/layer_{index}", Visibility(score_bias=self.mask_bias(masks)))
                if theirs.recompute_checkpoint_every_layer and not theirs.inference:
                    x = self.b.checkpoint(x)
        if theirs.task == "SQUAD":
            return self.spans(x)
        return [self.words(x), self.order(x)] if theirs.task == "PRETRAINING" else [self.order(x)]

    def mask_bias(self, masks: Sequence[Tensor]) -> Tensor | None:
        if not masks:
            return None
        op, numbers = self.b.op, [mask.astype("int32") for mask in masks]
        if self.theirs.use_packed_sequence_format:
            return op.Where(numbers[0][:, None, :, None] == numbers[0][:, None, None, :], 0.0, _OTHER_SEQUENCE)
        slots = np.arange(self.theirs.sequence_length, dtype=np.int32)
        visible = numbers[-1] > slots
        if len(numbers) == 2:
            visible = visible & ((numbers[0] > slots) | (slots >= self.theirs.mask_tokens))
        return op.Where(visible, 0.0, _PADDING)[:, None, None, :]

    def words(self, x: Tensor) -> Tensor:
        with self.at(self.placement.pooler):
            x = self.slots(x, 0, self.theirs.max_lm_predictions, "mask_tokens")
            x = x if self.theirs.no_cls_layer else self.transform(x)
        with self.at(self.placement.loss):
            return self.score_words(x)

    def order(self, x: Tensor) -> Tensor:
        theirs = self.theirs
        with self.at(self.placement.pooler):
            if theirs.use_packed_sequence_format:
                count = theirs.max_sequences_per_pack
                firsts = self.slots(x, theirs.sequence_length - count, count, "max_sequences_per_pack")
            else:
                firsts = self.slots(x, theirs.mask_tokens, 1, "mask_tokens").reshape(x.shape[0], -1)
            return self.classify(self.pool(firsts), "cls/seq_relationship")

    def spans(self, x: Tensor) -> list[Tensor]:
        with self.at(self.placement.loss):
            both = self.classify(x, "cls/squad")
            if self.theirs.inference and self.theirs.squad_single_output:
                return [both.reshape(-1, 2)]
            return [both[..., edge : edge + 1].reshape(x.shape[:2]) for edge in (0, 1)]

    def slots(self, x: Tensor, start: int, count: int, setting: str) -> Tensor:
        if not 0 <= start < start + count <= x.shape[1]:
            raise Error(f"{setting} is {getattr(self.theirs, setting)}, and sequence_length {x.shape[1]}.")
        return x[:, start : start + count]

    def at(self, place: Place) -> AbstractContextManager[None]:
        return self.b.place(place.stage, place.device)

    def look_up(self, scope: str, ids: Tensor) -> Tensor:
        ids = ids if ids.dtype.kind == "i" else ids.astype("int32")
        if scope == "word" and self.table[self.homes[WORD_EMBEDDINGS]].transposed:  # columns, to spare turning it all
            return self.b.op.Gather(self.stored(WORD_EMBEDDINGS), ids, axis=1).transpose(1, 2, 0)
        return super().look_up(scope, ids)

    def project(self, x: Tensor, source: Tensor, scope: str) -> list[Tensor]:
        if self.theirs.split_qkv:
            return super().project(x, source, scope)
        joined, width = self.dense(x, f"{scope}/query"), self.config.hidden_size
        return [joined[..., start : start + width] for start in range(0, 3 * width, width)]

    def optional(self, name: str) -> Tensor | None:
        return None if is_left_out(self.theirs, name) else super().optional(name)

    def score_words(self, x: Tensor) -> Tensor:
        return x @ self.stored(WORD_EMBEDDINGS) if is_left_out(self.theirs, WORD_BIAS) else super().score_words(x)

    def weight(self, name: str) -> Tensor:
        """Of joined weights, any one stands for the whole."""
        return self.stored(name).T if self.table[self.homes[name]].transposed else self.stored(name)

    def stored(self, ours: str) -> Tensor:
        if (name := self.homes[ours]) not in self.weights:
            self.weights[name] = self.b.declare(name, FLOAT32, self.shape_of(name), Role.WEIGHT)
        return self.weights[name]

    def shape_of(self, name: str) -> tuple[Any, ...]:
        stored = self.table[name]
        *rows, width = self.shapes[stored.parts[0]]
        return (*rows, width * len(stored.parts))[:: -1 if stored.transposed else 1]
