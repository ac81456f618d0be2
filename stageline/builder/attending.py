"""What comes between attention's projections: masks, rotary positions and grouped heads."""

from typing import Any, NamedTuple

import numpy as np

from stageline.builder.builder import Builder
from stageline.ops.tensor import Tensor


class Visibility(NamedTuple):
    """Which keys a query sees. `layers.attention` describes each field."""

    mask: Tensor | None = None
    segments: Tensor | None = None
    memory_segments: Tensor | None = None
    score_bias: Tensor | None = None
    causal: bool = False
    window: int | None = None


def attend(
    b: Builder, q: Tensor, k: Tensor, v: Tensor, heads: int, seen: Visibility, scale: float | None, dropout: float
) -> Tensor:
    """If keys and values have fewer heads than the queries, each serves a group of neighbouring ones."""
    masks = [] if seen.mask is None else [seen.mask.astype("bool")[:, None, None, :]]
    segments, bias = seen.segments, seen.score_bias
    if segments is not None and seen.memory_segments is not None:
        masks.append(segments[:, None, :, None] == seen.memory_segments[:, None, None, :])
        segments = None
    for visible in masks:
        bias = b.op.Where(visible, b.constant(0, q.dtype) if bias is None else bias, -np.inf)
    if (group := q.shape[2] // k.shape[2]) > 1:
        k, v = (_repeated(x, heads // group, group) for x in (k, v))
    options: Any = {"bias": bias, "segments": segments, "causal": seen.causal, "window": seen.window}
    return b.attention(q, k, v, heads=heads, scale=scale, dropout=dropout, **options)


def _repeated(x: Tensor, heads: int, times: int) -> Tensor:
    by_head = x.reshape(0, 0, heads, 1, x.shape[2] // heads)
    return x.op.Expand(by_head, [1, 1, 1, times, 1]).reshape(0, 0, times * x.shape[2])


class Rotation(NamedTuple):
    """Rotary positions: a head's element i and the one half a head further on are a point, which its position turns."""

    cos: Tensor  # [batch, length, 1, head size / 2]
    sin: Tensor

    @classmethod
    def of(cls, positions: Tensor, frequencies: np.ndarray) -> "Rotation":
        angles = positions.astype("float32")[:, :, None, None] * frequencies.astype(np.float32)
        return cls(positions.op.Cos(angles), positions.op.Sin(angles))

    def apply(self, x: Tensor) -> Tensor:
        half = self.cos.shape[-1]
        by_head = x.reshape(0, 0, x.shape[2] // (2 * half), 2 * half)
        a, b = by_head[..., :half], by_head[..., half:]
        turned = x.op.Concat(a * self.cos - b * self.sin, a * self.sin + b * self.cos, axis=3)
        return turned.reshape(0, 0, x.shape[2])
