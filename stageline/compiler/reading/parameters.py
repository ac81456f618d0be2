"""Which of a model's initializers are its parameters."""

from collections.abc import Sequence

import numpy as np
import onnx

from stageline.compiler.reading.provenance import Provenance
from stageline.ir import protos
from stageline.ir.dtypes import is_float

# Inputs that configure an operator, and so are never parameters.
_SETTINGS = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "BatchNormalization": (3, 4),
    "OneHot": (1, 2),
    "Dropout": (1,),
    "Clip": (1, 2),
    "Pad": (2,),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "STFT": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Expand": (1,),
    "Slice": (1, 2, 3, 4),
    "ConstantOfShape": (0,),
    "SoftmaxCrossEntropyLoss": (2,),
    "NegativeLogLikelihoodLoss": (2,),
}
_LEARNABLE = ("Pow", "Clip")  # modules may learn these settings, and TorchScript keeps fixed ones as nodes


def parameter_names(
    nodes: Sequence[onnx.NodeProto], feeds: Sequence[str], arrays: dict[str, np.ndarray], provenance: Provenance
) -> list[str]:
    """The float initializers that are not settings or fixed tables, nor scalars unless their exporter says so."""
    fed = protos.fed_names(nodes, feeds)
    settings: set[str] = set()
    scripted = provenance.from_pytorch and not provenance.origins
    for node in reversed(nodes):  # what a setting is computed from is a setting too
        if node.op_type not in ("Shape", "Size") and not settings.isdisjoint(node.output):
            settings.update(name for name in node.input if name and name not in fed)
        for position in () if scripted and node.op_type in _LEARNABLE else _SETTINGS.get(node.op_type, ()):
            settings.update(name for name in node.input[position : position + 1] if name and name not in fed)
    # Exporters store the zero state that a recurrence starts from.
    states = (name for node in nodes if node.op_type in ("RNN", "GRU", "LSTM") for name in node.input[5:7])
    settings.update(name for name in states if name in arrays and not arrays[name].any())

    def is_parameter(name: str, array: np.ndarray) -> bool:
        if name in provenance.parameters:
            return not _is_sinusoid(array)  # a module may hold such a table as a parameter that it never trains
        known = provenance.parameters_behind(name)
        return known != [] and array.ndim > 0 and name not in settings and not is_table(array)

    return [name for name, array in arrays.items() if is_float(array.dtype) and is_parameter(name, array)]


def is_table(array: np.ndarray) -> bool:
    return _is_mask(array) or _is_sinusoid(array) or _is_geometric(array)


def _is_geometric(array: np.ndarray) -> bool:
    """Whether a vector starts by falling from at most 1 at a fixed ratio, as rotary frequencies do."""
    start = array.reshape(-1)[:4].astype(np.float64)
    if len(start) < 4 or array.size != max(array.shape) or not 0 < start.min() <= start.max() <= 1:
        return False
    ratios = start[1:] / start[:-1]
    return bool(ratios[0] < 0.99 and np.allclose(ratios, ratios[0], rtol=1e-5, atol=0))


def _is_sinusoid(array: np.ndarray) -> bool:
    """Whether each column is a wave over the positions, as in rotary and fixed position tables.

    In a wave, the two neighbours of any value add up to the same multiple of it.
    """
    sizes = [size for size in array.shape if size != 1]
    if len(sizes) < 2 or sizes[-2] < 4:
        return False
    rows = array.reshape(-1, *sizes[-2:])[0, :32].astype(np.float64)
    inner, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    with np.errstate(all="ignore"):
        multiples = (inner * neighbours).sum(0) / np.maximum((inner * inner).sum(0), 1e-30)
        return bool(np.ptp(rows, axis=0).max(initial=0) > 0.5 and abs(neighbours - multiples * inner).max() < 5e-3)


def _is_mask(array: np.ndarray) -> bool:
    """Whether the array holds only zeros and a number low enough to hide a score from a softmax."""
    lowest = array.min(initial=0)
    return bool(lowest <= -1e4 and ((array == lowest) | (array == 0)).all())
