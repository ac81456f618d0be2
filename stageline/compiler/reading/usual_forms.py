"""Nodes whose shapes ONNX cannot infer as they stand, in forms where it can. A rule gives None to decline."""

from typing import Any

import numpy as np

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.ir.dtypes import INT64

rule = USUAL_FORMS = Rules()


@rule("Range")
def scalar_range(*ends: Tensor, **_: Any) -> Tensor | None:
    return ends[0].op.Range(*(x.reshape([]) for x in ends)) if any(x.ndim for x in ends) else None


@rule("Pad")
def pad_on_axes(*inputs: Any, **attrs: Any) -> Tensor | None:
    if len(inputs) < 4 or inputs[3] is None or inputs[3].dtype == INT64:
        return None
    return inputs[0].op.Pad(*inputs[:3], inputs[3].astype(INT64), **attrs)


@rule("Compress")
def fixed_compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor | None:
    if condition.value.const is None:
        return None
    return x.op.Gather(x.reshape(-1) if axis is None else x, np.flatnonzero(condition.value.const), axis=axis or 0)
