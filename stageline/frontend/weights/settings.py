"""The stored tensors that configure an operator, such as the scales of a Resize."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from stageline.frontend.weights.provenance import Provenance
from stageline.frontend.weights.uses import RECURRENT
from stageline.ir import protos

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
    "MatMulNBits": (2, 3),
    "DynamicQuantizeMatMul": (2,),
    "MatMulIntegerToFloat": (2, 3),
    "GatherBlockQuantized": (2,),
    "STFT": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Expand": (1,),
    "Slice": (1, 2, 3, 4),
    "ConstantOfShape": (0,),
    "SoftmaxCrossEntropyLoss": (2,),
    "NegativeLogLikelihoodLoss": (2,),
    "GroupQueryAttention": (7, 8),
    "RotaryEmbedding": (1, 2, 3),
}
_LEARNABLE = ("Pow", "Clip")  # modules may learn these settings, and TorchScript keeps fixed ones as nodes


def setting_names(
    nodes: Sequence[onnx.NodeProto], feeds: Sequence[str], arrays: Mapping[str, np.ndarray], provenance: Provenance
) -> set[str]:
    fed = protos.fed_names(nodes, feeds)
    settings: set[str] = set()
    for node in reversed(nodes):  # what a setting is computed from is a setting too
        if node.op_type not in ("Shape", "Size") and not settings.isdisjoint(node.output):
            settings.update(name for name in node.input if name and name not in fed)
        for position in () if provenance.scripted and node.op_type in _LEARNABLE else _SETTINGS.get(node.op_type, ()):
            settings.update(name for name in node.input[position : position + 1] if name and name not in fed)
    ranges = {name for node in nodes if node.op_type == "DynamicQuantizeLinear" for name in node.output[1:2]}
    scaling = (node for node in nodes if node.op_type == "Mul" and not ranges.isdisjoint(node.input))
    settings.update(name for node in scaling for name in node.input if name in arrays)
    # Exporters store the zero state that a recurrence starts from.
    states = (name for node in nodes if node.op_type in RECURRENT for name in node.input[5:7])
    return settings.union(name for name in states if name in arrays and not arrays[name].any())
