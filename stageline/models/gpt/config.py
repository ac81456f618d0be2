"""The sizes and settings that define one GPT-2."""

from dataclasses import dataclass

from stageline.models.architecture import Architecture, Token


@dataclass(frozen=True)
class Config(Architecture):
    """The defaults are the smallest GPT-2. `intermediate_size` is four times `hidden_size` unless given."""

    family = "GPT"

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


PRESETS = {
    "tiny": Config(layers=2, hidden_size=128, heads=2),
    "mini": Config(layers=4, hidden_size=256, heads=4),
    "small": Config(),
    "medium": Config(layers=24, hidden_size=1024, heads=16),
    "large": Config(layers=36, hidden_size=1280, heads=20),
    "xl": Config(layers=48, hidden_size=1600, heads=25),
}
