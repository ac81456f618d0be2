"""Labels beyond the classes, which an IPU takes for a class with no probability."""

import warnings
from collections.abc import Mapping

import numpy as np
import onnx

from stageline.compat.popart.building.inference import Types
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir import protos

_KEEPING = ("Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Cast", "Detach", "Nop")


class StrayLabels:
    """Lets the losses take such labels where they come straight from an input, as there they can be warned of."""

    def __init__(self, graph: onnx.GraphProto, types: Types) -> None:
        makers, inputs = {x: node for node in graph.node for x in node.output}, {x.name for x in graph.input}
        self._watched: list[tuple[str, int, int | None]] = []  # an input, its classes, and the label to ignore
        for node in graph.node:
            if protos.full_name(node) != f"{GRAPHCORE}.Nll" or not (scores := types.get(node.input[0])):
                continue
            origin = node.input[1]
            while origin in makers and makers[origin].op_type in _KEEPING:
                origin = makers[origin].input[0]
            if origin in inputs and scores.shape and isinstance(scores.shape[-1], int):
                ignored = next((x.i for x in node.attribute if x.name == "ignoreIndex"), None)
                self._watched.append((origin, scores.shape[-1], ignored))
                node.attribute.append(onnx.helper.make_attribute("takes_any_label", 1))

    def warn_of(self, feeds: Mapping[str, np.ndarray]) -> None:
        for name, classes, ignored in (each for each in self._watched if each[0] in feeds):
            labels = feeds[name].astype(np.int64).astype(np.int32)  # in which an unsigned label can equal -1
            if (stray := labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]).size:
                self._watched = []
                warnings.warn(
                    f"The input {name} has the label {stray[0]}, and its loss has {classes} classes. "
                    "As on an IPU, it has the loss of a class whose probability is 0. Nothing is learnt from it.",
                    stacklevel=5,
                )
                return
