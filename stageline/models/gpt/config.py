"""The sizes and settings that define one GPT-2."""

from collections.abc import Collection
from dataclasses import dataclass

from stageline.builder.initializers import Initializer, normal
from stageline.models.architecture import Architecture, Token
from stageline.models.design import Design, LayerAttention, Shapes


@dataclass(frozen=True)
class Config(Architecture):
    """The defaults are the smallest GPT-2. `intermediate_size` is four times `hidden_size` unless given."""

    family, model_type = "GPT", "gpt2"
    learnt_positions = True

    vocab_size: int = 50257
    hidden_size: int = 768
    layers: int = 12
    heads: int = 12
    intermediate_size: int = None  # type: ignore[assignment]
    max_positions: int = 1024
    activation: str = "gelu_tanh"
    norm_epsilon: float = 1e-5
    dropout: float = 0.1
    attention_dropout: float = 0.1
    embedding_dropout: float = 0.1
    initializer_range: float = 0.02
    tied: bool = True  # the head is the embedding table
    scale_by_width: bool = True  # attention's scores are divided by the root of a head's size
    scale_by_layer: bool = False  # and by the layer's number, counted from 1
    start_token: Token = None
    end_token: Token = None
    pad_token: Token = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_heads()

    @property
    def design(self) -> Design:
        return Design(
            width=self.hidden_size,
            inner=self.intermediate_size,
            heads=self.heads,
            activation=self.activation,
            norm_first=True,
            norm_epsilon=self.norm_epsilon,
            attention_dropout=self.attention_dropout,
            output_dropout=self.dropout,
            feed_forward_dropout=self.dropout,
        )

    def weight_shapes(self) -> Shapes:
        design, table = self.design, (self.vocab_size, self.hidden_size)
        shapes: Shapes = {"tokens/table": table}
        if self.learnt_positions:
            shapes["positions/table"] = (self.max_positions, self.hidden_size)
        for index in range(self.layers):
            shapes |= design.layer_shapes(f"layer{index}")
        return shapes | design.norm_shapes("final_norm") | ({} if self.tied else {"head/table": table})

    def attention_in(self, layer: int) -> LayerAttention:
        scale = (self.heads / self.hidden_size) ** 0.5 if self.scale_by_width else 1
        return LayerAttention(scale / (layer + 1 if self.scale_by_layer else 1))

    def matrix_initializer(self, name: str) -> Initializer:
        """What is added to the residual stream starts smaller, the more layers add to it."""
        shrink = (2 * self.layers) ** 0.5 if name.endswith(("/output/kernel", "/down/kernel")) else 1
        return normal(self.initializer_range / shrink)

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        return "GPT2LMHeadModel", ""


PRESETS = {
    "tiny": Config(layers=2, hidden_size=128, heads=2),
    "mini": Config(layers=4, hidden_size=256, heads=4),
    "small": Config(),
    "medium": Config(layers=24, hidden_size=1024, heads=16),
    "large": Config(layers=36, hidden_size=1280, heads=20),
    "xl": Config(layers=48, hidden_size=1600, heads=25),
}
