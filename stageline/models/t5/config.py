"""The sizes and settings that define one T5."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace

from stageline.builder.initializers import Initializer, normal
from stageline.ir.errors import Error, unknown
from stageline.models.architecture import Architecture, Token
from stageline.models.design import Design, Shapes

MODEL_TYPES = ("t5", "mt5")

_FARTHEST = 1 << 20


@dataclass(frozen=True)
class Config(Architecture):
    """The defaults are T5-Small. `layers` are the encoder's, and the decoder has as many unless it is given its own."""

    family = "T5"
    max_positions = sys.maxsize  # positions are relative

    vocab_size: int = 32128
    hidden_size: int = 512
    layers: int = 6
    decoder_layers: int = None  # type: ignore[assignment]
    heads: int = 8
    head_size: int = 64
    intermediate_size: int = 2048
    activation: str = "relu"
    gated: bool = False
    tied: bool = True  # the head is the embedding table
    scale_outputs: bool = True  # by hidden_size ** -0.5, before the head
    buckets: int = 32
    max_distance: int = 128
    norm_epsilon: float = 1e-6
    dropout: float = 0.1
    attention_dropout: float = 0.1
    initializer_factor: float = 1.0
    start_token: Token = 0
    end_token: Token = 1
    pad_token: Token = 0
    model_type: str = "t5"  # type: ignore[misc]

    @property
    def depth(self) -> int:
        return self.layers + self.decoder_layers

    @property
    def design(self) -> Design:
        return Design(
            width=self.hidden_size,
            inner=self.intermediate_size,
            heads=self.heads,
            head_size=self.head_size,
            activation=self.activation,
            gated=self.gated,
            norm_first=True,
            rms=True,
            norm_epsilon=self.norm_epsilon,
            biases=(),
            attention_dropout=self.attention_dropout,
            output_dropout=self.dropout,
            inner_dropout=self.dropout,
            feed_forward_dropout=self.dropout,
        )

    def weight_shapes(self) -> Shapes:
        design, table = self.design, (self.vocab_size, self.hidden_size)
        shapes: Shapes = {"tokens/table": table}
        for stack, layers in (("encoder", self.layers), ("decoder", self.decoder_layers)):
            for index in range(layers):
                shapes |= design.layer_shapes(f"{stack}/layer{index}", cross_attention=stack == "decoder")
            shapes |= {f"{stack}/position_bias": (self.buckets, self.heads)} | design.norm_shapes(f"{stack}/final_norm")
        return shapes if self.tied else shapes | {"head/table": table}

    def matrix_initializer(self, name: str) -> Initializer:
        """Scores are not scaled: the queries start that much smaller instead."""
        fans = {
            "tokens/table": 1,
            "head/table": 1 if self.scale_outputs else self.hidden_size,
            "query/kernel": self.hidden_size * self.head_size,
            "output/kernel": self.heads * self.head_size,
            "down/kernel": self.intermediate_size,
        }
        fan_in = next((fan for ending, fan in fans.items() if name.endswith(ending)), self.hidden_size)
        return normal(self.initializer_factor * fan_in**-0.5)

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return f"{self.model_type.upper()}ForConditionalGeneration", ""

    def __post_init__(self) -> None:
        if self.decoder_layers is None:
            object.__setattr__(self, "decoder_layers", self.layers)
        super().__post_init__()
        if self.buckets < 4 or not self.buckets // 2 < self.max_distance <= _FARTHEST:
            raise Error(
                f"There must be at least 4 buckets, and max_distance must be above half their number and at most "
                f"{_FARTHEST}, not {self.buckets} and {self.max_distance}."
            )
        if self.model_type not in MODEL_TYPES:
            raise unknown("model_type", self.model_type, MODEL_TYPES)
        if self.model_type == "mt5" and self.scale_outputs:
            raise Error("An mT5 does not scale its outputs.")


_GATED = Config(activation="gelu_tanh", gated=True, tied=False, scale_outputs=False)


def _sized(form: Config, layers: int, width: int, heads: int, inner: int) -> Config:
    return replace(form, layers=layers, decoder_layers=layers, hidden_size=width, heads=heads, intermediate_size=inner)


PRESETS = {
    "tiny": _sized(Config(), 2, 128, 2, 512),
    "small": Config(),
    "base": _sized(Config(), 12, 768, 12, 3072),
    "large": _sized(Config(), 24, 1024, 16, 4096),
    "tiny-1.1": _sized(_GATED, 2, 128, 2, 256),
    "small-1.1": _sized(_GATED, 8, 512, 6, 1024),
    "base-1.1": _sized(_GATED, 12, 768, 12, 2048),
    "large-1.1": _sized(_GATED, 24, 1024, 16, 2816),
}
