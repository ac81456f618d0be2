"""How far apart two results are, and how far is too little to look into."""

import numpy as np

from stageline.compat.pytorch.probing import Results

TOLERANCE = 1e-3  # of a tensor's length
_NEGLIGIBLE = 1e-6  # of the longest gradient. One that should be zero, as that of attention's key bias, stays below


def length(x: np.ndarray) -> float:
    """The Euclidean norm of the finite elements."""
    x = np.asarray(x, np.float64)
    return float(np.linalg.norm(x[np.isfinite(x)]))


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Only where PyTorch's result is finite: a mean over no labels is NaN there, and 0 here."""
    if np.shape(found) != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    difference = np.asarray(found)[finite].astype(np.float64) - expected[finite]
    return float(np.linalg.norm(difference)) if np.isfinite(difference).all() else np.inf


def tolerated(expected: Results) -> dict[tuple[str, str], float]:
    """The distance up to which each tensor and each gradient counts as equal."""
    lengths = {name: length(x) for name, x in expected.gradients.items()}
    least = _NEGLIGIBLE * max(lengths.values(), default=0)
    allowed = {("tensors", name): TOLERANCE * length(x) for name, x in expected.tensors.items()}
    return allowed | {("gradients", name): max(TOLERANCE * x, least) for name, x in lengths.items()}
