"""BERT, as in the paper, with the names of Google's checkpoints."""

import zlib

import numpy as np

from stageline.builder import layers
from stageline.builder.builder import Builder
from stageline.builder.initializers import truncated_normal
from stageline.ir.errors import Error
from stageline.models.bert.config import Config, weight_shapes
from stageline.models.graphs import Devices, Stages, Weights
from stageline.ops.tensor import Tensor

_HIDDEN = -10000.0  # added to the scores of padding


class Bert:
    """Writes BERT's parts with a builder. Weights that are not given are drawn from `seed`.

    `head_rows` is the share of the tokens that the vocabulary head is applied to.
    """

    def __init__(
        self,
        b: Builder,
        config: Config,
        weights: Weights | None = None,
        devices: Devices = 1,
        head_rows: float = 0,
        seed: int = 0,
    ) -> None:
        self.b, self.config, self.given, self.seed = b, config, weights or {}, seed
        self.shapes = weight_shapes(config)
        self.stages = Stages(b, config, devices, head_rows)
        self.weights: dict[str, Tensor] = {}

    def encode(
        self,
        ids: Tensor,
        types: Tensor,
        *,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        sequences: Tensor | None = None,
        spare_padding: bool = False,
    ) -> Tensor:
        """The last hidden state. Padded rows have a `mask`, and packed ones have `positions` and `sequences`.

        With `spare_padding`, a loss that scores padded places does not train [PAD]'s embedding, as in transformers.
        """
        op = self.b.op
        with self.stages.embeddings():
            positions = op.Range(0, op.Shape(ids)[1], 1) if positions is None else positions
            words = self.look_up("word", ids)
            if spare_padding and mask is not None:
                words = op.Where(mask[..., None] == 0, self.b.detach(words), words)
            x = self.embed(words, types, positions)
            bias = None if mask is None else op.Where(mask == 0, _HIDDEN, 0.0)[:, None, None, :]
        for index in range(self.config.layers):
            with self.stages.layer(index):
                x = self.layer(x, f"bert/encoder/layer_{index}", bias, sequences)
        return x

    def embed(self, words: Tensor, types: Tensor, positions: Tensor) -> Tensor:
        x = words + self.look_up("token_type", types) + self.look_up("position", positions)
        return self.drop(self.norm(x, "bert/embeddings"))

    def layer(self, x: Tensor, scope: str, bias: Tensor | None, sequences: Tensor | None) -> Tensor:
        q, k, v = self.project(x, f"{scope}/attention/self")
        with self.b.scope(f"{scope}/attention/self"):
            heads, dropout = self.config.heads, self.config.attention_dropout
            context = self.b.attention(q, k, v, heads=heads, bias=bias, segments=sequences, dropout=dropout)
        x = self.add_and_norm(x, context, f"{scope}/attention/output")
        return self.add_and_norm(x, self.activate(self.dense(x, f"{scope}/intermediate/dense")), f"{scope}/output")

    def project(self, x: Tensor, scope: str) -> list[Tensor]:
        return [self.dense(x, f"{scope}/{part}") for part in ("query", "key", "value")]

    def pool(self, first_tokens: Tensor) -> Tensor:
        return self.b.op.Tanh(self.dense(first_tokens, "bert/pooler/dense"))

    def predict_words(self, x: Tensor) -> Tensor:
        return self.score_words(self.transform(x))

    def transform(self, x: Tensor) -> Tensor:
        return self.norm(self.activate(self.dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform")

    def score_words(self, x: Tensor) -> Tensor:
        return x @ self.weight("bert/embeddings/word_embeddings").T + self.weight("cls/predictions/output_bias")

    def classify(self, x: Tensor, scope: str) -> Tensor:
        """The two-way heads: "cls/seq_relationship" and "cls/squad"."""
        return x @ self.weight(f"{scope}/output_weights").T + self.weight(f"{scope}/output_bias")

    def look_up(self, kind: str, indices: Tensor) -> Tensor:
        table = self.weight(f"bert/embeddings/{kind}_embeddings")
        return self.b.op.Gather(table, indices, name=f"bert/embeddings/{kind}_lookup")

    def add_and_norm(self, x: Tensor, branch: Tensor, scope: str) -> Tensor:
        return self.norm(x + self.drop(self.dense(branch, f"{scope}/dense")), scope)

    def dense(self, x: Tensor, scope: str) -> Tensor:
        kernel, bias = self.weight(f"{scope}/kernel"), self.weight(f"{scope}/bias")
        with self.b.scope(scope):
            return x @ kernel + bias

    def norm(self, x: Tensor, scope: str) -> Tensor:
        gamma, beta = self.weight(f"{scope}/LayerNorm/gamma"), self.weight(f"{scope}/LayerNorm/beta")
        return self.b.op.LayerNormalization(x, gamma, beta, epsilon=self.config.norm_epsilon, name=f"{scope}/LayerNorm")

    def drop(self, x: Tensor) -> Tensor:
        return layers.dropout(x, self.config.dropout)

    def activate(self, x: Tensor) -> Tensor:
        if self.config.activation == "leaky_relu":
            return self.b.op.LeakyRelu(x, alpha=self.config.relu_leak)
        return layers.activate(x, self.config.activation)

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
        """Ones for gains, zeros for biases, and for matrices a normal distribution cut at two deviations."""
        shape = self.shapes[name]
        if len(shape) == 1:
            return np.full(shape, name.endswith("gamma"), np.float32)
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return truncated_normal(self.config.initializer_range)(shape, generator)
