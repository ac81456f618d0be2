"""The sizes and settings that define one BERT, and the weights that they call for."""

from dataclasses import dataclass

from stageline.models.architecture import Architecture

__all__ = ["PRESETS", "Config", "weight_shapes"]

Shape = tuple[int, ...]

# Each optional part, and the scope that its weights share. Every other weight belongs to the encoder.
HEADS = {"pooler": "bert/pooler/", "mlm": "cls/predictions/", "nsp": "cls/seq_relationship/", "squad": "cls/squad/"}


@dataclass(frozen=True)
class Config(Architecture):
    """A BERT architecture. The defaults are BERT-Base.

    `intermediate_size` is four times `hidden_size` unless given. Among the activations, "gelu" is the erf form,
    "quick_gelu" is x * sigmoid(1.702 x), and "leaky_relu" has the slope `relu_leak`.
    """

    family = "BERT"
    offsets, gains = ("*bias", "*/beta"), ("*/gamma",)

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


def weight_shapes(config: Config) -> dict[str, Shape]:
    """Every weight of the encoder and of all heads, named and laid out as in Google's TensorFlow 1 checkpoints."""
    hidden, intermediate = config.hidden_size, config.intermediate_size

    def dense(scope: str, inputs: int = hidden, outputs: int = hidden) -> dict[str, Shape]:
        return {f"{scope}/kernel": (inputs, outputs), f"{scope}/bias": (outputs,)}

    def norm(scope: str) -> dict[str, Shape]:
        return {f"{scope}/LayerNorm/gamma": (hidden,), f"{scope}/LayerNorm/beta": (hidden,)}

    shapes: dict[str, Shape] = {
        "bert/embeddings/word_embeddings": (config.vocab_size, hidden),
        "bert/embeddings/position_embeddings": (config.max_positions, hidden),
        "bert/embeddings/token_type_embeddings": (config.type_vocab_size, hidden),
        **norm("bert/embeddings"),
    }
    for index in range(config.layers):
        layer = f"bert/encoder/layer_{index}"
        for projection in ("query", "key", "value"):
            shapes |= dense(f"{layer}/attention/self/{projection}")
        shapes |= dense(f"{layer}/attention/output/dense") | norm(f"{layer}/attention/output")
        shapes |= dense(f"{layer}/intermediate/dense", outputs=intermediate)
        shapes |= dense(f"{layer}/output/dense", inputs=intermediate) | norm(f"{layer}/output")
    shapes |= dense("bert/pooler/dense")
    # The masked-word head has no matrix of its own: it uses the word embeddings.
    shapes |= dense("cls/predictions/transform/dense") | norm("cls/predictions/transform")
    shapes["cls/predictions/output_bias"] = (config.vocab_size,)
    for scope in ("cls/seq_relationship", "cls/squad"):
        shapes |= {f"{scope}/output_weights": (2, hidden), f"{scope}/output_bias": (2,)}
    return shapes
