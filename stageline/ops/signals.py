"""Fourier transforms. A complex tensor has a last axis of two."""

import numpy as np

from stageline.ops.helpers import known
from stageline.ops.tables import decomposition, gradient
from stageline.ops.tensor import Tensor


def _fitted(x: Tensor, axis: int, size: int) -> Tensor:
    """Cut to `size` along the axis, or padded with zeros."""
    return x if x.shape[axis] == size else x.op.Pad(x, [0, size - x.shape[axis]], None, [axis])


@gradient("DFT")
def fourier(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    """The adjoint is the transform in the other direction."""
    axis = (-2 if along is None else known(along)[0]) % x.ndim
    size = known(length)[0] if length is not None else (y if inverse else x).shape[axis]
    dx = x.op.DFT(_fitted(dy, axis, size), None, axis, inverse=1 - inverse) * (1 / size if inverse else size)
    if inverse and onesided:  # each frequency stands for its mirror image too, if that is another
        frequencies = np.arange(size).reshape(-1, *[1] * (x.ndim - 1 - axis))
        dx = dx * np.where(2 * frequencies % size == 0, 1, 2 * (2 * frequencies < size))
    return _fitted(dx, axis, x.shape[axis])[..., : x.shape[-1]]


@decomposition("STFT")
def short_time_fourier(
    y: Tensor, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    size = window.shape[0] if window is not None else x.shape[1] if length is None else known(length)[0]
    frames = x.reshape(*x.shape[:2], -1)[:, np.add.outer(np.arange(y.shape[1]) * known(step)[0], np.arange(size))]
    return x.op.DFT(frames if window is None else frames * window[:, None], None, 2, onesided=onesided)
