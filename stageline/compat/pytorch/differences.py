"""How far apart two results are, and how far is too little to look into."""

import numpy as np

from stageline.compat.pytorch.probing import Results

TOLERANCE = 1e-3  # of a tensor's length
_NEGLIGIBLE = 1e-6  # of the longest gradient. One that should be zero, as that of attention's key bias, stays below


def length(x: np.ndarray) -> float:
    """The Euclidean norm of the finite elements."""
    return _norm(x if (finite := np.isfinite(x)).all() else x[finite])


def _norm(x: np.ndarray) -> float:
    """Summed in doubles, with no copy of x in that type."""
    flat = np.ravel(x)
    return float(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64, casting="unsafe")))


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Only where PyTorch's result is finite: a mean over no labels is NaN there, and 0 here."""
    if np.shape(found) != expected.shape:
        return np.inf
    if not (finite := np.isfinite(expected)).all():
        found, expected = np.asarray(found)[finite], expected[finite]
    with np.errstate(over="ignore"):
        size = _norm(np.subtract(found, expected, dtype=np.result_type(expected, np.float32), casting="unsafe"))
    return size if np.isfinite(size) else np.inf


def tolerated(expected: Results) -> dict[tuple[str, str], float]:
    """The distance up to which each tensor and each gradient counts as equal."""
    lengths = {name: length(x) for name, x in expected.gradients.items()}
    least = _NEGLIGIBLE * max(lengths.values(), default=0)
    allowed = {("tensors", name): TOLERANCE * length(x) for name, x in expected.tensors.items()}
    return allowed | {("gradients", name): max(TOLERANCE * x, least) for name, x in lengths.items()}
