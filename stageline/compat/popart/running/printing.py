"""PrintTensor. Each such node is an anchor, which the host prints after the run."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stageline.compiler.plan import GRADIENT
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir import protos
from stageline.ir.errors import printable
from stageline.runtime.reports.text import one_line

_NUMPY_NAMES = {
    "summariseThreshold": "threshold",
    "edgeItems": "edgeitems",
    "maxLineWidth": "max_line_width",
    "digits": "precision",
    "separator": "separator",
}
_FLOAT_FORMATS = {1: "f", 2: "e"}


@dataclass(frozen=True)
class Printer:
    title: str
    attrs: Mapping[str, Any]

    def show(self, rows: np.ndarray) -> None:
        """`rows` are shaped [micro-batches, replicas, ...]."""
        attrs = self.attrs
        how: dict[str, Any] = {"separator": " "}
        how |= {ours: attrs[name] for name, ours in _NUMPY_NAMES.items() if attrs.get(name)}
        if kind := _FLOAT_FORMATS.get(attrs.get("floatFormat", 0)):
            how["formatter"] = {"float_kind": f"{{:.{attrs.get('digits', 8)}{kind}}}".format}
        brackets = {ord("["): attrs.get("openBracket", "["), ord("]"): attrs.get("closeBracket", "]")}
        for row in (row for replicas in rows for row in replicas):
            text = np.array2string(np.asarray(row), **how).translate(brackets)
            print(f"{one_line(self.title)}: {printable(text)}", file=sys.stderr)


def printers(model: onnx.ModelProto, training: bool) -> dict[str, Printer]:
    """By the anchor that each needs."""
    found = {}
    for node in (node for node in model.graph.node if protos.full_name(node) == f"{GRAPHCORE}.PrintTensor"):
        attrs = {x.name: protos.attribute_value(x) for x in node.attribute}
        title = attrs.get("title") or node.input[0]
        found[node.output[0]] = Printer(title, attrs)
        if training and attrs.get("print_gradient", 1):
            label = f"{title}_gradient" if attrs.get("title") else GRADIENT + title
            found[GRADIENT + node.output[0]] = Printer(label, attrs)
    return found
