"""BERT, as in the paper, with the names of Google's checkpoints."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from stageline.builder.builder import Builder
from stageline.builder.tensor import Tensor
from stageline.ir.errors import Error, whole_number
from stageline.models.bert.config import Config, weight_shapes

Weights = Mapping[str, np.ndarray]

_HIDDEN = -10000.0  # added to the scores of padding


class Bert:
    """Writes BERT's parts with a builder. Weights that are not given are drawn from `seed`.

    `layout` is the number of layers on each device. The embeddings open the first stage, each device's layers are
    a stage, and the heads are a last stage back on device 0, where the word embeddings already are.
    """

    def __init__(
        self, b: Builder, config: Config, weights: Weights | None = None, layout: Sequence[int] = (), seed: int = 0
    ) -> None:
        self.b, self.config, self.given, self.seed = b, config, weights or {}, seed
        self.shapes = weight_shapes(config)
        self.layout = list(layout) or [config.layers]
        self.devices = [device for device, count in enumerate(self.layout) for _ in range(count)]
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
        with self.stage(0, device=0):
            positions = op.Range(0, op.Shape(ids)[1], 1) if positions is None else positions
            words = self.look_up("word", ids)
            if spare_padding and mask is not None:
                words = op.Where(mask[..., None] == 0, self.b.detach(words), words)
            x = words + self.look_up("token_type", types) + self.look_up("position", positions)
            x = self.drop(self.norm(x, "bert/embeddings"))
            bias = None if mask is None else op.Where(mask == 0, _HIDDEN, 0.0)[:, None, None, :]
        for index, device in enumerate(self.devices):
            with self.stage(device, device):
                x = self.layer(x, f"bert/encoder/layer_{index}", bias, sequences)
        return x

    def layer(self, x: Tensor, scope: str, bias: Tensor | None, sequences: Tensor | None) -> Tensor:
        q, k, v = (self.dense(x, f"{scope}/attention/self/{part}") for part in ("query", "key", "value"))
        with self.b.scope(f"{scope}/attention/self"):
            heads, dropout = self.config.heads, self.config.attention_dropout
            context = self.b.attention(q, k, v, heads=heads, bias=bias, segments=sequences, dropout=dropout)
        x = self.add_and_norm(x, context, f"{scope}/attention/output")
        return self.add_and_norm(x, self.activate(self.dense(x, f"{scope}/intermediate/dense")), f"{scope}/output")

    def heads(self) -> AbstractContextManager[None]:
        """The place for the heads and losses."""
        return self.stage(len(self.layout), device=0)

    def pool(self, first_tokens: Tensor) -> Tensor:
        return self.b.op.Tanh(self.dense(first_tokens, "bert/pooler/dense"))

    def predict_words(self, x: Tensor) -> Tensor:
        x = self.norm(self.activate(self.dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform")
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
        return self.b.op.Dropout(x, self.config.dropout, True) if self.config.dropout else x

    def activate(self, x: Tensor) -> Tensor:
        op = self.b.op
        activations: dict[str, Callable[[Tensor], Tensor]] = {
            "gelu": op.Gelu,
            "gelu_tanh": lambda x: op.Gelu(x, approximate="tanh"),
            "quick_gelu": lambda x: x * op.Sigmoid(1.702 * x),
            "silu": lambda x: x * op.Sigmoid(x),
            "relu": op.Relu,
            "leaky_relu": lambda x: op.LeakyRelu(x, alpha=self.config.relu_leak),
            "tanh": op.Tanh,
            "linear": lambda x: x,
        }
        return activations[self.config.activation](x)

    def stage(self, stage: int, device: int) -> AbstractContextManager[None]:
        return self.b.place(stage=stage, device=device) if len(self.layout) > 1 else nullcontext()

    def weight(self, name: str) -> Tensor:
        if name not in self.weights:
            array = np.asarray(self.given[name], np.float32) if name in self.given else self.initial(name)
            if array.shape != self.shapes[name]:
                raise Error(
                    f"The weight {name} has shape {list(array.shape)}, and the config needs {list(self.shapes[name])}."
                )
            self.weights[name] = self.b.weight(name, array)
        return self.weights[name]

    def initial(self, name: str) -> np.ndarray:
        """Ones for gains, zeros for biases, and for matrices a normal distribution cut at two deviations."""
        shape = self.shapes[name]
        if len(shape) == 1:
            return np.full(shape, name.endswith("gamma"), np.float32)
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        values = generator.standard_normal(shape, np.float32).reshape(-1)
        outliers = np.flatnonzero(abs(values) > 2)
        while outliers.size:
            values[outliers] = generator.standard_normal(outliers.size, np.float32)
            outliers = outliers[abs(values[outliers]) > 2]
        return values.reshape(shape) * np.float32(self.config.initializer_range)


def plan_layout(config: Config, devices: int | Sequence[int], head_rows: float) -> list[int]:
    """The layers on each device: `devices` itself if it is a list, else as even as the vocabulary head allows.

    `head_rows` is the share of the tokens that the vocabulary head is applied to.
    """
    if isinstance(devices, Sequence):
        counts = [whole_number("The layers on a device", count, least=0) for count in devices]
        if sum(counts) != config.layers or 0 in counts[1:]:
            raise Error(
                f"{counts} must share out {config.layers} layers, with at least one on each device but the first."
            )
        return counts
    if whole_number("devices", devices) > config.layers + 1:
        raise Error(
            f"A BERT of {config.layers} layers has work for {config.layers + 1} devices at most, not {devices}."
        )
    head = head_rows * config.vocab_size / (4 * config.hidden_size + 2 * config.intermediate_size)
    counts = [0] + [1] * (devices - 1)
    while sum(counts) < config.layers:
        counts[min(range(devices), key=lambda device: counts[device] + (head if device == 0 else 0))] += 1
    return counts
