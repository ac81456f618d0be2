"""What the configs of all families have in common: their main sizes, their checks and their stored form."""

import json
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, Self

from stageline.builder.initializers import Initializer, ones, zeros
from stageline.data.values import truth
from stageline.ir.errors import Error, unknown, whole_number
from stageline.models.design import Design, LayerAttention, Shapes

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "tanh", "linear", "silu", "quick_gelu", "leaky_relu")

Token = int | None  # the id of a special token, if the model has it

_FORMAT_VERSION = 1
_MOST_LAYERS = 10_000
_RELATIVES: dict[str, type] = {}


class Architecture:
    """The base of a frozen dataclass that has at least these attributes."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    family: ClassVar[str]  # of the command that it belongs to
    model_type: ClassVar[str]  # as transformers has it. In a relative it is a field.
    # Globs of the weights that do not decay: those that are added, and the factors of norms.
    offsets: ClassVar[tuple[str, ...]] = ("*bias",)
    gains: ClassVar[tuple[str, ...]] = ("*/gain",)
    tables: ClassVar[tuple[str, ...]] = ("*/table", "*/position_bias")  # matrices that are not those of a layer

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    intermediate_size: int
    max_positions: int
    activation: str
    norm_epsilon: float

    def __init_subclass__(cls, model_types: Sequence[str] = ()) -> None:
        """A relative says which model types it is the config of."""
        _RELATIVES.update(dict.fromkeys(model_types, cls))

    @property
    def design(self) -> Design:
        raise NotImplementedError

    def weight_shapes(self) -> Shapes:
        """Of every weight that it may have, in all its heads."""
        raise NotImplementedError

    def shapes_with(self, names: Collection[str]) -> Shapes:
        """Of the weights that a model must have, if it has these."""
        return self.weight_shapes()

    def attention_in(self, layer: int) -> LayerAttention:
        return LayerAttention()

    def initializer(self, name: str, shape: Sequence[int]) -> Initializer:
        if len(shape) > 1:
            return self.matrix_initializer(name)
        return ones if name.endswith(("/gain", "/gamma")) else zeros

    def matrix_initializer(self, name: str) -> Initializer:
        raise NotImplementedError

    def transformers_class(self, weights: Collection[str]) -> tuple[str, str]:
        """The one that has these weights, and a prefix that it leaves out of their names."""
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """The layers that devices share out."""
        return self.layers

    @property
    def matrix_weights(self) -> int:
        """Those of the tables and the layers' matrices, which are nearly all."""
        return sum(math.prod(shape) for shape in self.weight_shapes().values() if len(shape) > 1)

    def __post_init__(self) -> None:
        if self.intermediate_size is None:
            object.__setattr__(self, "intermediate_size", 4 * whole_number("hidden_size", self.hidden_size))
        # Plain Python numbers, so that a config made from NumPy's can be written as JSON.
        for field in fields(self):
            if checked := _CHECKS.get(field.type):
                object.__setattr__(self, field.name, checked(field.name, getattr(self, field.name)))
        if self.depth > _MOST_LAYERS:
            raise Error(f"layers must be at most {_MOST_LAYERS}, not {self.depth}.")
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        if self.norm_epsilon == 0:
            raise Error("norm_epsilon must be above 0.")
        for name, value in vars(self).items():
            if name.endswith("dropout") and value >= 1:
                raise Error(f"{name} must be below 1, not {value}.")

    @staticmethod
    def usual_inner(width: int) -> int:
        """The feed-forward layers' size, for a model of that width."""
        return 4 * width

    def check_heads(self) -> None:
        if self.hidden_size % self.heads:
            raise Error(f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads}).")

    def check_rotary(self, head_size: int, *positive: float) -> None:
        if head_size % 2 or not all(positive):
            raise Error(f"Rotary positions need a base above 0 and heads of an even size, not {head_size}.")

    def describe(self) -> str:
        sizes = f"width {self.hidden_size}, {self.heads} heads and {self.vocab_size:,} tokens"
        name = self.model_type if self.model_type in _RELATIVES else self.family
        return f"{name} with {self.depth} layer{'s' * (self.depth > 1)}, {sizes}"

    def without_dropout(self) -> Self:
        none: dict[str, Any] = {name: 0 for name in vars(self) if name.endswith("dropout")}
        return replace(self, **none)

    def to_json(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The config that `to_json` wrote."""
        try:
            settings = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"The {cls.family} config is not JSON: {error}.") from None
        if not isinstance(settings, dict):
            raise Error(f"The {cls.family} config is not a JSON object.")
        if (version := settings.pop("format_version", 1)) != _FORMAT_VERSION:
            raise Error(
                f"The {cls.family} config has format version {version!r}, and this Stageline reads version "
                f"{_FORMAT_VERSION}. Upgrade Stageline."
            )
        kind: Any = _RELATIVES.get(str(settings.get("model_type")), cls)
        if not issubclass(kind, cls):
            raise Error(f"The {cls.family} config is that of a {settings['model_type']}.")
        known = [field.name for field in fields(kind)]
        for name in settings:
            if name not in known:
                raise unknown(f"{cls.family} setting", name, known)
        return kind(**settings)


def checkpoint_key(kind: type[Architecture]) -> str:
    """Under which a checkpoint holds the config."""
    return f"{kind.family.lower()}_config"


def onnx_key(kind: type[Architecture]) -> str:
    return f"stageline.{kind.family.lower()}.config"


def _real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < 0 or not value < 1e38:
        raise Error(f"{name} must be a finite number, at least 0, not {value!r}.")
    return float(value)


def _listed(name: str, values: object) -> Sequence[object]:
    if not isinstance(values, list | tuple):
        raise Error(f"{name} must be a list of numbers, not {values!r}.")
    return values


_CHECKS: dict[Any, Callable[[str, Any], Any]] = {
    int: whole_number,
    float: _real_number,
    bool: truth,
    tuple[int, ...]: lambda name, values: tuple(whole_number(name, x, least=0) for x in _listed(name, values)),
    tuple[float, ...]: lambda name, values: tuple(_real_number(name, x) for x in _listed(name, values)),
    Token: lambda name, value: None if value is None else whole_number(name, value, least=0),
}
