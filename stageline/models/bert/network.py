"""BERT's embeddings and heads, around the transformer, with the names of Google's checkpoints."""

import zlib

import numpy as np

from stageline.builder.attending import Visibility
from stageline.builder.builder import Builder
from stageline.ir.errors import Error
from stageline.models.bert.config import DECODER, FINAL_NORM, LAYER, WORDS, Config
from stageline.models.graphs import Devices, Weights
from stageline.models.transformer import Transformer
from stageline.ops.tensor import Tensor

_HIDDEN = -10000.0  # added to the scores of padding


class Bert(Transformer):
    """Weights that are not given are drawn from `seed`."""

    config: Config

    def __init__(
        self,
        b: Builder,
        config: Config,
        weights: Weights | None = None,
        devices: Devices = 1,
        head_rows: float = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(b, config, devices, head_rows)
        self.given, self.seed = weights or {}, seed
        self.weights: dict[str, Tensor] = {}

    def encode(
        self,
        ids: Tensor,
        types: Tensor | None,
        *,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        sequences: Tensor | None = None,
        spare_padding: bool = False,
    ) -> Tensor:
        """The last hidden state. Padded rows have a `mask`, and packed ones have `positions` and `sequences`.

        With `spare_padding`, a loss that scores padded places does not train [PAD]'s embedding, as in transformers.
        """
        op, c = self.b.op, self.config
        with self.stages.embeddings():
            positions = self.positions(ids, positions)
            words = self.look_up("word", ids)
            if spare_padding and mask is not None:
                words = op.Where(mask[..., None] == 0, self.b.detach(words), words)
            x = self.embed(words, types, positions)
            hidden = _HIDDEN if c.learnt_positions else -np.inf  # a window may hold nothing but padding
            bias = None if mask is None else op.Where(mask == 0, hidden, 0.0)[:, None, None, :]
        x = self.stack(x, LAYER, positions, Visibility(segments=sequences, score_bias=bias))
        with self.stages.layer(c.layers - 1):
            return self.norm(x, FINAL_NORM)

    def positions(self, ids: Tensor, given: Tensor | None) -> Tensor:
        """RoBERTa counts the tokens that are not padding, from the row after that of its padding token."""
        op, first = self.b.op, self.config.first_position
        if given is not None:
            return given + first if first else given
        if first:
            real = (ids != first - 1).astype("int64")
            return op.CumSum(real, 1) * real + (first - 1)
        places = op.Range(0, op.Shape(ids)[1], 1)
        return places if self.config.learnt_positions else places[None]

    def embed(self, words: Tensor, types: Tensor | None, positions: Tensor) -> Tensor:
        c, x = self.config, words
        if c.has_types:
            x += self.look_up("token_type", types if types is not None and c.takes_types else self.b.constant(0))
        if c.learnt_positions:
            x += self.look_up("position", positions)
        return self.drop(self.norm(x, "bert/embeddings/LayerNorm"), c.first_dropout)

    def pool(self, first_tokens: Tensor) -> Tensor:
        return self.dense(first_tokens, "bert/pooler/dense", "tanh")

    def predict_words(self, x: Tensor) -> Tensor:
        return self.score_words(self.transform(x))

    def transform(self, x: Tensor) -> Tensor:
        x = self.dense(x, "cls/predictions/transform/dense", self.config.head_activation)
        return self.norm(x, "cls/predictions/transform/LayerNorm")

    def score_words(self, x: Tensor) -> Tensor:
        scores = x @ self.weight(WORDS if self.config.tied else DECODER).T
        bias = self.optional("cls/predictions/output_bias")
        return scores if bias is None else scores + bias

    def classify(self, x: Tensor, scope: str) -> Tensor:
        """The two-way heads: "cls/seq_relationship" and "cls/squad"."""
        return x @ self.weight(f"{scope}/output_weights").T + self.weight(f"{scope}/output_bias")

    def look_up(self, scope: str, ids: Tensor) -> Tensor:
        table = self.weight(f"bert/embeddings/{scope}_embeddings")
        return self.b.op.Gather(table, ids, name=f"bert/embeddings/{scope}_lookup")

    def weight(self, name: str) -> Tensor:
        if name not in self.weights:
            self.weights[name] = self.b.parameter(name, self.shapes[name], lambda *_: self.content(name))
        return self.weights[name]

    def content(self, name: str) -> np.ndarray:
        array = np.asarray(self.given[name], np.float32) if name in self.given else self.initial(name)
        if array.shape != self.shapes[name]:
            raise Error(
                f"The weight {name} has shape {list(array.shape)}, and the config needs {list(self.shapes[name])}."
            )
        return array

    def initial(self, name: str) -> np.ndarray:
        shape, generator = self.shapes[name], np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return np.asarray(self.config.initializer(name, shape)(shape, generator), np.float32)
