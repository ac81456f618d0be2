"""The sizes and settings that define one BERT, and the weights that they call for."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from stageline.builder.initializers import Initializer, truncated_normal
from stageline.builder.layers import Activation
from stageline.ir.errors import Error, listed
from stageline.models.architecture import Architecture, Token
from stageline.models.design import Design, Names, Shapes, dense_shapes

Shape = tuple[int, ...]

# Each optional part, and the scope that its weights share. Every other weight belongs to the encoder.
HEADS = {"pooler": "bert/pooler/", "mlm": "cls/predictions/", "nsp": "cls/seq_relationship/", "squad": "cls/squad/"}
WORDS, POSITIONS, TYPES = (f"bert/embeddings/{kind}_embeddings" for kind in ("word", "position", "token_type"))
LAYER, FINAL_NORM = "bert/encoder/layer_{}", "bert/encoder/LayerNorm"
DECODER = "cls/predictions/decoder/output_weights"  # the masked-word head's matrix, unless that is the word embeddings
LEAVES = {
    "_embeddings$": "_embeddings/weight",
    "(kernel|gamma|output_weights)$": "weight",
    "(beta|output_bias)$": "bias",
}

_NAMES = Names(
    projections="attention/self",
    output="attention/output/dense",
    attention_norm="attention/output/LayerNorm",
    gate="intermediate/gate",
    up="intermediate/dense",
    down="output/dense",
    feed_forward_norm="output/LayerNorm",
)
# The first whose heads are all there is the class of transformers to name.
_CLASSES = {
    "ForQuestionAnswering": {"squad"},
    "ForPreTraining": {"mlm", "nsp"},
    "ForMaskedLM": {"mlm"},
    "ForNextSentencePrediction": {"nsp"},
    "Model": set(),
}


@dataclass(frozen=True)
class Config(Architecture):
    """A BERT architecture. The defaults are BERT-Base.

    `intermediate_size` is four times `hidden_size` unless given. Among the activations, "gelu" is the erf form,
    "quick_gelu" is x * sigmoid(1.702 x), and "leaky_relu" has the slope `relu_leak`.
    """

    family, model_type = "BERT", "bert"
    offsets, gains = ("*bias", "*/beta"), ("*/gamma",)
    tables = ("*_embeddings", "*/output_weights")
    offered_heads: ClassVar[tuple[str, ...]] = tuple(HEADS)
    has_types = learnt_positions = tied = True
    takes_types = True  # whether a token's segment is an input. If not, all are in the first.

    vocab_size: int = 30522
    hidden_size: int = 768
    layers: int = 12
    heads: int = 12
    intermediate_size: int = None  # type: ignore[assignment]
    max_positions: int = 512
    type_vocab_size: int = 2
    activation: str = "gelu"
    relu_leak: float = 0.1
    norm_epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_heads()

    @property
    def first_position(self) -> int:
        """The row of the position table."""
        return 0

    @property
    def first_dropout(self) -> float:
        """That of the embeddings."""
        return self.dropout

    @property
    def head_activation(self) -> Activation:
        return self.design.activation

    @property
    def fixed_weights(self) -> tuple[str, ...]:
        return ()

    @property
    def design(self) -> Design:
        leaky = self.activation == "leaky_relu"
        return Design(
            width=self.hidden_size,
            inner=self.intermediate_size,
            heads=self.heads,
            activation=(lambda x: x.op.LeakyRelu(x, alpha=self.relu_leak)) if leaky else self.activation,
            norm_epsilon=self.norm_epsilon,
            attention_dropout=self.attention_dropout,
            output_dropout=self.dropout,
            feed_forward_dropout=self.dropout,
            names=_NAMES,
            gain="gamma",
            shift="beta",
        )

    def weight_shapes(self) -> Shapes:
        """Named and laid out as in Google's TensorFlow 1 checkpoints."""
        design, width = self.design, self.hidden_size
        shapes: Shapes = {WORDS: (self.vocab_size, width)}
        if self.learnt_positions:
            shapes[POSITIONS] = (self.first_position + self.max_positions, width)
        if self.has_types:
            shapes[TYPES] = (self.type_vocab_size, width)
        shapes |= design.norm_shapes("bert/embeddings/LayerNorm")
        for index in range(self.layers):
            shapes |= design.layer_shapes(LAYER.format(index))
        shapes |= dense_shapes("bert/pooler/dense", width, width)
        shapes |= dense_shapes("cls/predictions/transform/dense", width, width)
        shapes |= design.norm_shapes("cls/predictions/transform/LayerNorm")
        if not self.tied:
            shapes[DECODER] = shapes[WORDS]
        shapes["cls/predictions/output_bias"] = (self.vocab_size,)
        for scope in ("cls/seq_relationship", "cls/squad"):
            shapes |= {f"{scope}/output_weights": (2, width), f"{scope}/output_bias": (2,)}
        return {name: shape for name, shape in shapes.items() if head_of(name) in (None, *self.offered_heads)}

    def shapes_with(self, names: Collection[str]) -> Shapes:
        """Always the whole encoder, and each head whole or not at all."""
        heads = heads_among(names)
        if "nsp" in heads:
            heads |= {"pooler"}
        return {name: shape for name, shape in self.weight_shapes().items() if head_of(name) in {None, *heads}}

    def matrix_initializer(self, name: str) -> Initializer:
        return truncated_normal(self.initializer_range)

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return self.class_for(weights, "Bert", "bert.")

    @staticmethod
    def class_for(weights: Collection[str], family: str, prefix: str) -> tuple[str, str]:
        """An encoder with no head leaves its `prefix` out."""
        kind = next(name for name, heads in _CLASSES.items() if heads <= heads_among(weights))
        return family + kind, prefix if kind == "Model" else ""


@dataclass(frozen=True)
class Relative(Config):
    """What BERT's relatives share: they read single texts, and have no next-sentence head."""

    offered_heads: ClassVar[tuple[str, ...]] = ("mlm", "squad")
    takes_types = False

    tied: bool = True  # the masked-word head's matrix is the word embeddings
    start_token: Token = None
    end_token: Token = None
    pad_token: Token = None


PRESETS = {
    "tiny": Config(layers=2, hidden_size=128, heads=2),
    "mini": Config(layers=4, hidden_size=256, heads=4),
    "small": Config(layers=4, hidden_size=512, heads=8),
    "medium": Config(layers=8, hidden_size=512, heads=8),
    "base": Config(),
    "large": Config(layers=24, hidden_size=1024, heads=16),
}


def head_of(name: str) -> str | None:
    """The head that a weight belongs to, or None for the encoder's."""
    return next((head for head, scope in HEADS.items() if name.startswith(scope)), None)


def heads_among(names: Collection[str]) -> frozenset[str]:
    """The heads that have at least one weight here."""
    return frozenset(head for name in names if (head := head_of(name)))


def present_shapes(config: Config, names: Collection[str]) -> Shapes:
    """The shapes of the encoder's weights and of the heads among `names`, none of which may be missing."""
    shapes = config.shapes_with(names)
    for head in (None, *HEADS):
        if missing := [name for name in shapes if head_of(name) == head and name not in names]:
            raise Error(f"The {head + ' head' if head else 'encoder'} is missing {listed(missing)}.")
    return shapes


def weight_shapes(config: Config) -> Shapes:
    return config.weight_shapes()
