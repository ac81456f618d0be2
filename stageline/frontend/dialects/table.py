"""All that the importer knows of vendors: their operators, and how the writer of a file departs from ONNX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stageline.frontend.dialects import graphcore
from stageline.frontend.dialects.microsoft import FUSED
from stageline.frontend.dialects.microsoft_decoders import FOR_DECODERS
from stageline.frontend.dialects.microsoft_quantised import QUANTISED
from stageline.frontend.dialects.old_forms import OLD_FORMS
from stageline.frontend.dialects.usual_forms import USUAL_FORMS
from stageline.ir.operators import MICROSOFT, ML

EXPANSIONS = FUSED | FOR_DECODERS | QUANTISED | OLD_FORMS | USUAL_FORMS | graphcore.OPERATORS
IN_CONTEXT = graphcore.IN_CONTEXT  # each takes a `Context` before its inputs
RUNTIME_DOMAINS = (MICROSOFT, ML)  # ONNX Runtime runs any of their operators that we do not expand


@dataclass(frozen=True)
class Dialect:
    conformed: Callable[[str, list[Any], int], list[Any]] = lambda op, inputs, opset: inputs
    strictly_typed: bool = True  # whether ONNX's tools and ONNX Runtime accept its nodes as they are
    unbiased_variance: bool = False  # in a batch norm's running statistics


def dialect_of(from_popart: bool, from_pytorch: bool) -> Dialect:
    if from_popart:
        return Dialect(graphcore.conformed, strictly_typed=False, unbiased_variance=from_pytorch)
    return Dialect(unbiased_variance=from_pytorch)
