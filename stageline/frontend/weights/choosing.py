"""Which of a model's stored tensors are its parameters.

The exporter's record decides where there is one. Otherwise a tensor's use does, and then its numbers.
"""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from stageline.frontend.weights.ledger import Verdict
from stageline.frontend.weights.provenance import Provenance
from stageline.frontend.weights.uses import LAYER_KINDS, NORMS, RECURRENT, Kind, Use, Uses
from stageline.frontend.weights.values import (
    is_formula,
    is_round,
    is_sinusoid,
    is_table,
    is_uniform,
    is_zeros_and_ones,
)
from stageline.ir.dtypes import is_float

# What frameworks call the parameters of their own layers.
_USUAL_NAME = re.compile(r"(^|[._/])(weights?|bias|kernel|gamma|beta)(:0)?$")
_LARGEST_EPSILON = 1e-2
_USUAL_EXPONENTS = (2, 0.5, -0.5, -1)
# The numbers in activations that are spelt out, by the activation, each with the operator that takes it.
_GELU: list[tuple[str, float]] = [("Mul", x) for x in (0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 0.0356774)]
_GELU += [("Div", 2), ("Div", 2**0.5), ("Add", 1), ("Pow", 3)]
_HARD_SWISH = [("Add", 3), ("Div", 6), ("Mul", 1 / 6), ("Clip", 0), ("Clip", 6)]
_QUICK_GELU = [("Mul", 1.702)]


def could_be_parameter(name: str, array: np.ndarray, settings: Collection[str], provenance: Provenance) -> bool:
    """Float tensors could, but for settings and fixed tables, and scalars unless their exporter says so."""
    if not is_float(array.dtype):
        return False
    if name in provenance.parameters:
        return not is_sinusoid(array)  # a module may hold such a table as a parameter that it never trains
    shaped = array.ndim > 0 or provenance.is_variable(name)
    return provenance.parameters_behind(name) != [] and shaped and name not in settings and not is_table(array)


class Judge:
    """Gives a verdict on each tensor that could be a parameter."""

    def __init__(self, uses: Uses, arrays: Mapping[str, np.ndarray], provenance: Provenance) -> None:
        self.uses, self.arrays, self.provenance = uses, arrays, provenance
        matrices = (arrays[x] for node in uses.layers for x in node.input[:2] if x in arrays)
        # In a model that was written by hand all numbers are round, so there that is no evidence.
        self.was_drawn = any(is_float(matrix.dtype) and not is_round(matrix) for matrix in matrices)

    def verdict(self, name: str) -> Verdict:
        array, provenance = self.arrays[name], self.provenance
        if provenance.parameters_behind(name):
            return Verdict.PARAMETER
        if provenance.is_literal(name):
            return Verdict.FIXED
        uses = self.uses.of(name)
        kinds = {use.kind for use in uses}
        if provenance.is_variable(name):
            # A layer that standardises its inputs keeps variables too, but does not train them.
            is_statistic = kinds == {Kind.STATISTIC} and provenance.from_tensorflow
            # And a scalar may have been merged with the program's equal numbers.
            is_shared = provenance.from_tensorflow and not array.ndim and len(uses) > 1 and is_round(array)
            return Verdict.UNLIKELY if is_statistic or is_shared else Verdict.PARAMETER
        if not uses or not array.size:
            return Verdict.PARAMETER
        if self._stands_in(name, uses):
            return Verdict.FIXED
        if not kinds.isdisjoint(LAYER_KINDS):
            return self._of_layer(array, kinds)
        if is_uniform(array.reshape(-1)) and all(self._needs_constant(use, array) for use in uses):
            return Verdict.FIXED
        if _USUAL_NAME.search(name):
            return Verdict.PARAMETER
        if not provenance.is_generated(name) and any((x.node.op_type, x.position) == ("Pow", 1) for x in uses):
            # A fixed exponent is mostly written as a plain number, and so has no name.
            return Verdict.UNLIKELY if np.isin(array, _USUAL_EXPONENTS).all() else Verdict.LIKELY
        return self._of_number(name, array, uses) if array.size == 1 else self._of_operand(array, uses)

    def _stands_in(self, name: str, uses: list[Use]) -> bool:
        """PyTorch's gains and biases reach a norm under their own names. One that has none gets nameless numbers."""
        array = self.arrays[name]
        nameless = self.provenance.from_pytorch and self.provenance.is_generated(name)
        direct = all(use.node.op_type in NORMS and use.node.input[use.position] == name for use in uses)
        return nameless and direct and is_uniform(array) and is_zeros_and_ones(array)

    def _of_layer(self, array: np.ndarray, kinds: set[Kind]) -> Verdict:
        """A blur, a Fourier transform or a table of bins is a layer whose matrix nobody learnt."""
        if Kind.MATRIX not in kinds or not self.was_drawn:
            return Verdict.PARAMETER
        if not is_round(array) and not is_uniform(array):
            return Verdict.UNLIKELY if is_formula(array) else Verdict.PARAMETER
        if is_zeros_and_ones(array):  # as a layer may start
            return Verdict.LIKELY if array.any() else Verdict.PARAMETER
        return Verdict.LIKELY if is_uniform(array) else Verdict.UNLIKELY

    def _needs_constant(self, use: Use, array: np.ndarray) -> bool:
        """Whether this use of a tensor of equal numbers is part of a well-known formula."""
        op, number = use.node.op_type, float(array.flat[0])
        if use.kind is Kind.FILLER or (op in RECURRENT and number == 0):
            return True
        if (op, use.position, number) == ("Div", 0, 1):  # a reciprocal
            return True
        if op in ("Add", "Max", "Clip") and 0 < number <= _LARGEST_EPSILON and self._guards(use):
            return True
        nearby = [use.node, *self.uses.nearby(use.node)] if array.size == 1 else []
        numbers = [pair for node in nearby for pair in self._numbers_around(node)]
        return any(op == taker and math.isclose(number, known, rel_tol=2e-3) for taker, known in numbers)

    def _numbers_around(self, node: onnx.NodeProto) -> list[tuple[str, float]]:
        """Those of the activation that the node is the heart of."""
        if node.op_type in ("Erf", "Tanh"):
            scaled = (maker := self.uses.maker(node.input[0])) and maker.op_type in ("Mul", "Div")
            shifted = [reader.op_type for reader, _ in self.uses.consumers(node)] == ["Add"]
            return _GELU if scaled and shifted else []
        return {"Clip": _HARD_SWISH, "Sigmoid": _QUICK_GELU}.get(node.op_type, [])

    def _guards(self, use: Use) -> bool:
        """Whether the result goes where a zero must not: under a root, into a logarithm, or into a denominator."""
        return any(
            node.op_type in ("Sqrt", "Log", "Reciprocal") or (node.op_type, position) in (("Div", 1), ("Pow", 0))
            for node, position in self.uses.consumers(use.node)
        )

    def _of_number(self, name: str, array: np.ndarray, uses: list[Use]) -> Verdict:
        like_constant = any(
            use.kind is Kind.STATISTIC or (use.node.op_type == "Add" and self._guards(use)) for use in uses
        )
        if not is_round(array):
            return Verdict.LIKELY if like_constant else Verdict.PARAMETER
        if self.provenance.is_generated(name):
            # A gate that starts at 0 or 1 loses its name if it is reshaped. Paddle writes such numbers all over.
            may_be_gate = is_zeros_and_ones(array) and not self.provenance.from_paddle
            return Verdict.UNLIKELY if may_be_gate else Verdict.FIXED
        rescales = not is_zeros_and_ones(array) and any(self._decodes(x) or self._scales_attention(x) for x in uses)
        return Verdict.UNLIKELY if like_constant or rescales or not array.ndim else Verdict.LIKELY

    def _decodes(self, use: Use) -> bool:
        """Whether the use turns the last layer's result into coordinates or sizes, as a detector's head does."""
        squashed = any(node.op_type in ("Sigmoid", "Exp") for node in self.uses.nearby(use.node))
        return squashed and not self.uses.is_between_layers(use.node)

    def _scales_attention(self, use: Use) -> bool:
        return any(node.op_type == "Softmax" and self.uses.consumers(node) for node in self.uses.nearby(use.node))

    def _of_operand(self, array: np.ndarray, uses: list[Use]) -> Verdict:
        """A position table, a class token or a layer scale is learnt. Anchors, grids and input statistics are not."""
        if not self.uses.layers:
            return Verdict.PARAMETER
        if all(use.kind is Kind.STATISTIC for use in uses):
            return Verdict.UNLIKELY
        inside = any(self.uses.is_between_layers(use.node) for use in uses)
        arithmetic = all(use.kind is not Kind.OTHER for use in uses)
        if is_uniform(array):
            return Verdict.PARAMETER if inside or not arithmetic or is_zeros_and_ones(array) else Verdict.UNLIKELY
        if is_round(array) and (self.was_drawn or (arithmetic and not inside)):
            return Verdict.UNLIKELY
        if inside or not arithmetic:
            return Verdict.PARAMETER
        names_variables = self.provenance.from_tensorflow or self.provenance.from_paddle
        return Verdict.UNLIKELY if names_variables or any(map(self._decodes, uses)) else Verdict.LIKELY
