"""Nodes whose shapes ONNX cannot infer as they stand, in forms where it can. A rule gives None to decline."""

from typing import Any

import numpy as np

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.ir import protos
from stageline.ir.dtypes import INT64, OBJECT

rule = USUAL_FORMS = Rules()


def _rank(x: Tensor) -> int:
    """Of a box too, where it is 0 if unknown."""
    return len(protos.type_proto(x.value).tensor_type.shape.dim)


@rule("STFT")
def real_signal(x: Tensor, *rest: Any, **attrs: Any) -> Tensor | None:
    return x.op.STFT(x.op.Unsqueeze(x, [2]), *rest, **attrs) if _rank(x) == 2 else None


@rule("Range")
def scalar_range(*ends: Tensor, **_: Any) -> Tensor | None:
    return ends[0].op.Range(*(x.reshape([]) for x in ends)) if any(map(_rank, ends)) else None


@rule("Pad")
def pad_on_axes(*inputs: Any, **attrs: Any) -> Tensor | None:
    if len(inputs) < 4 or inputs[3] is None or inputs[3].dtype in (INT64, OBJECT):
        return None
    return inputs[0].op.Pad(*inputs[:3], inputs[3].astype(INT64), **attrs)


@rule("Compress")
def fixed_compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor | None:
    if condition.value.const is None:
        return None
    return x.op.Gather(x.reshape(-1) if axis is None else x, np.flatnonzero(condition.value.const), axis=axis or 0)
