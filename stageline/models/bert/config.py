"""The sizes and settings that define one BERT, and the weights that they call for."""

import json
import numbers
from dataclasses import asdict, dataclass, fields
from typing import Self

from stageline.ir.errors import Error, unknown, whole_number

Shape = tuple[int, ...]

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "tanh", "linear", "silu", "quick_gelu", "leaky_relu")

# Each optional part, and the scope that its weights share. Every other weight belongs to the encoder.
HEADS = {"pooler": "bert/pooler/", "mlm": "cls/predictions/", "nsp": "cls/seq_relationship/", "squad": "cls/squad/"}

_FORMAT_VERSION = 1
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Config:
    """A BERT architecture. The defaults are BERT-Base.

    `intermediate_size` is four times `hidden_size` unless given. Among the activations, "gelu" is the erf form,
    "quick_gelu" is x * sigmoid(1.702 x), and "leaky_relu" has the slope `relu_leak`.
    """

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
        if self.intermediate_size is None:
            object.__setattr__(self, "intermediate_size", 4 * whole_number("hidden_size", self.hidden_size))
        # Plain Python numbers, so that a config made from NumPy's can be written as JSON.
        for field in fields(self):
            if field.type in (int, float):
                checked = whole_number if field.type is int else _real_number
                object.__setattr__(self, field.name, checked(field.name, getattr(self, field.name)))
        if self.layers > _MOST_LAYERS:
            raise Error(f"layers must be at most {_MOST_LAYERS}, not {self.layers}.")
        if self.hidden_size % self.heads:
            raise Error(f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads}).")
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        if self.norm_epsilon == 0:
            raise Error("norm_epsilon must be above 0.")
        for name in ("dropout", "attention_dropout"):
            if getattr(self, name) >= 1:
                raise Error(f"{name} must be below 1, not {getattr(self, name)}.")

    def to_json(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The config that `to_json` wrote."""
        try:
            settings = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"The BERT config is not JSON: {error}.") from None
        if not isinstance(settings, dict) or "format_version" not in settings:
            raise Error("The BERT config has no format_version, so Stageline did not write it.")
        if (version := settings.pop("format_version")) != _FORMAT_VERSION:
            raise Error(
                f"The BERT config has format version {version!r}, and this Stageline reads version {_FORMAT_VERSION}. "
                "Upgrade Stageline."
            )
        known = [field.name for field in fields(cls)]
        for name in settings:
            if name not in known:
                raise unknown("BERT setting", name, known)
        return cls(**settings)


def _real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < 0 or not value < 1e38:
        raise Error(f"{name} must be a finite number, at least 0, not {value!r}.")
    return float(value)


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
