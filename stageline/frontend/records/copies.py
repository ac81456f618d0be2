"""Initializers that only repeat a weight, because an exporter folded a transpose or a lookup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Copy:
    """`weight[rows]` with its axes in `order`. Without `rows`, the whole weight."""

    weight: str
    order: Sequence[int]
    rows: Any = None  # nested lists

    def content(self, weight: np.ndarray) -> np.ndarray:
        return (weight if self.rows is None else weight[np.array(self.rows)]).transpose(self.order)

    def nodes(self, name: str) -> list[onnx.NodeProto]:
        if self.rows is None:
            return [helper.make_node("Transpose", [self.weight], [name], perm=self.order)]
        rows, picked = f"{name}/indices", f"{name}/picked"
        return [
            helper.make_node("Constant", [], [rows], value=numpy_helper.from_array(np.array(self.rows, np.int64))),
            helper.make_node("Gather", [self.weight, rows], [picked]),
            helper.make_node("Transpose", [picked], [name], perm=self.order),
        ]
