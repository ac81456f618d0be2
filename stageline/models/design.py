"""How a family's layers are made, and the weights that follow from that."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stageline.builder.layers import Activation

Shapes = dict[str, tuple[int, ...]]

PROJECTIONS = ("query", "key", "value")
ALL_BIASES = (*PROJECTIONS, "output", "feed_forward", "norm")


class Names(NamedTuple):
    """The scopes of a layer's parts."""

    projections: str = "attention"
    output: str = "attention/output"
    attention_norm: str = "attention_norm"
    gate: str = "gate"
    up: str = "up"
    down: str = "down"
    feed_forward_norm: str = "feed_forward_norm"

    def under(self, scope: str) -> "Names":
        return Names(*(f"{scope}/{name}" for name in self))


CROSS_ATTENTION = Names("cross_attention", "cross_attention/output", "cross_attention_norm")


class LayerAttention(NamedTuple):
    """What may differ from layer to layer."""

    scale: float | None = None  # of the scores
    window: int | None = None  # keys so many places away are hidden
    frequencies: np.ndarray | None = None  # of rotary positions


def rotary_frequencies(head_size: int, base: float) -> np.ndarray:
    """In float32, as when the weights were trained: at far positions the last digits matter."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)  # NumPy's float32 powers are a digit off


@dataclass(frozen=True, kw_only=True)
class Design:
    width: int
    inner: int  # of the feed-forward layers
    heads: int
    key_heads: int | None = None  # if groups of heads share their keys and values
    head_size: int | None = None
    activation: Activation
    gated: bool = False
    norm_first: bool = False  # or else after each residual sum
    rms: bool = False
    norm_epsilon: float
    biases: Collection[str] = ALL_BIASES
    attention_dropout: float = 0.0  # of attention's weights
    output_dropout: float = 0.0  # of its result
    inner_dropout: float = 0.0
    feed_forward_dropout: float = 0.0
    names: Names = Names()
    gain: str = "gain"  # a norm's two weights
    shift: str = "bias"

    def layer_shapes(self, scope: str, cross_attention: bool = False) -> Shapes:
        names = self.names.under(scope)
        shapes = self._attention_shapes(names)
        if cross_attention:
            shapes |= self._attention_shapes(CROSS_ATTENTION.under(scope))
        bias = "feed_forward" in self.biases
        for name in (names.gate, names.up) if self.gated else (names.up,):
            shapes |= dense_shapes(name, self.width, self.inner, bias)
        return (
            shapes | dense_shapes(names.down, self.inner, self.width, bias) | self.norm_shapes(names.feed_forward_norm)
        )

    def norm_shapes(self, scope: str) -> Shapes:
        weights = (self.gain, self.shift) if "norm" in self.biases else (self.gain,)
        return {f"{scope}/{name}": (self.width,) for name in weights}

    def _attention_shapes(self, names: Names) -> Shapes:
        size, shapes = self.head_size or self.width // self.heads, Shapes()
        for part in PROJECTIONS:
            heads = self.heads if part == "query" else self.key_heads or self.heads
            shapes |= dense_shapes(f"{names.projections}/{part}", self.width, heads * size, part in self.biases)
        shapes |= dense_shapes(names.output, self.heads * size, self.width, "output" in self.biases)
        return shapes | self.norm_shapes(names.attention_norm)


def dense_shapes(scope: str, inputs: int, outputs: int, bias: bool = True) -> Shapes:
    return {f"{scope}/kernel": (inputs, outputs)} | ({f"{scope}/bias": (outputs,)} if bias else {})


def gated_inner(width: int) -> int:
    """Three matrices of this size have about as many weights as the usual two of four times the width."""
    return -(-width // 12) * 32
