"""What a cross-entropy reads in place of a model's probabilities.

The logarithm is moved back through the model's last nodes. So it stays exact where a probability rounds to 0.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from stageline.builder.builder import Builder
from stageline.frontend.attaching.draft import Draft
from stageline.frontend.attaching.probabilities import MOVES, OLD_SOFTMAX, Probabilities
from stageline.ir import annotations, protos
from stageline.ir.dtypes import INT64, OBJECT, onnx_type, widened
from stageline.ir.errors import Error, printable
from stageline.ops.tensor import Tensor

_LEAST = 1e-30  # of a probability whose logarithm is taken as it stands


class Logits:
    """Of the tensor `output`. If it is `declared` to hold probabilities, the model need not show that."""

    def __init__(self, draft: Draft, b: Builder, tensors: Mapping[str, Tensor], output: str, declared: bool) -> None:
        self.b, self.tensors, self.output, self.declared = b, tensors, output, declared
        self.x = tensors[output]
        fixed = {name: x for name, x in draft.arrays.items() if draft.roles.get(name) != annotations.WEIGHT}
        nodes = [node for _, node in protos.nodes_needed(draft.graph.node, [output])]
        self.found = Probabilities(nodes, fixed, self._rank)

    def of_classes(self, axis: int) -> tuple[Tensor, bool]:
        """Scores, and whether they are log-probabilities that a softmax along `axis` might change."""
        if not -self.x.ndim <= axis < self.x.ndim:
            raise Error(f"{self.x.value} has no axis {axis} for the classes.")
        found, axis = self.found, axis % self.x.ndim
        chances = found.distribution(self.output)
        normalised = chances or found.log_distribution(self.output)
        if not normalised and self.declared:
            return self._shaped(self._log(self.output)), False
        if not normalised:
            if found.is_chance(self.output):
                advice = "Use binary_cross_entropy, or say probabilities=True (--probabilities) to normalise them."
                message = f"{self.output!r} holds sigmoids, which the cross-entropy will take for logits. {advice}"
                warnings.warn(printable(message), stacklevel=2)
            return self._float(self.output), False
        if normalised.axes is not None and axis not in normalised.axes:
            own = " and ".join(map(str, sorted(normalised.axes)))
            raise Error(f"{self.output!r} is a softmax over axis {own}, so say that the classes are on that axis.")
        alone = normalised.axes == {axis}
        if not chances:
            return self._float(self.output), not alone
        if alone and (logits := self._before_normalising(self.output)) is not None:
            return self._shaped(logits), False
        return self._shaped(self._log(self.output)), True

    def of_each(self) -> Tensor:
        """For a binary loss: the logit of each number on its own."""
        if self.found.sigmoid(self.found.unmoved(self.output)):
            return self._shaped(self._through_moves(self.output, self._sigmoid_input))
        if self.declared or self.found.is_chance(self.output):
            rest = self.b.op.Log(self.b.op.Max(1 - self._float(self.output), _LEAST))
            return self._shaped(self._log(self.output) - rest)
        return self._float(self.output)

    def _before_normalising(self, name: str) -> Tensor | None:
        """Logits whose softmax is the tensor."""
        step = self.found.step(name)
        if step.op == "Transpose":
            inner = self._before_normalising(step.inputs[0])
            return None if inner is None else self.b.call(step.op, inner, **step.attrs)
        if step.op == "Softmax":
            return self._float(step.inputs[0])
        shared = self.found.shared_out(name)
        return self._log(shared[0]) if shared else None

    def _log(self, name: str) -> Tensor:
        return self._through_moves(name, self._log_of_result)

    def _log_of_result(self, name: str) -> Tensor:
        op, step = self.b.op, self.found.step(name)
        if step.op == "Exp":
            return self._float(step.inputs[0])
        if step.op == "Softmax":
            return op.LogSoftmax(self._float(step.inputs[0]), **step.attrs)
        if step.op == OLD_SOFTMAX:
            x = self._float(step.inputs[0])
            return op.Reshape(op.LogSoftmax(op.Flatten(x, axis=step.attrs.get("axis", 1))), op.Shape(x))
        if self.found.sigmoid(name):
            return -op.Softplus(-self._sigmoid_input(name))
        if step.op == "Concat":
            return op.Concat(*map(self._log, step.inputs), **step.attrs)
        if step.op in ("Mul", "Div") and all(map(self.found.is_never_negative, step.inputs)):
            first, second = map(self._log, step.inputs)
            return first + second if step.op == "Mul" else first - second
        return op.Log(op.Max(self._float(name), _LEAST))

    def _sigmoid_input(self, name: str) -> Tensor:
        found = self.found.sigmoid(name)
        assert found
        return self._float(found[0]) if found[1] > 0 else -self._float(found[0])

    def _through_moves(self, name: str, function: Callable[[str], Tensor]) -> Tensor:
        """An elementwise function of the tensor: it is applied first, and the numbers are rearranged afterwards."""
        step = self.found.step(name)
        if step.op not in MOVES:
            return function(name)
        settings = [self._tensor(each, INT64) if each else None for each in step.inputs[1:]]
        return self.b.call(step.op, self._through_moves(step.inputs[0], function), *settings, **step.attrs)

    def _tensor(self, name: str, likely: np.dtype) -> Tensor:
        """ONNX cannot tell the type of what follows another domain's operator."""
        if name in self.tensors and self.tensors[name].dtype != OBJECT:
            return self.tensors[name]
        return self.b.tensor(protos.typed_value(name, helper.make_tensor_type_proto(onnx_type(likely), None)))

    def _float(self, name: str) -> Tensor:
        return self._tensor(name, self.x.dtype).astype(widened(self.x.dtype))

    def _rank(self, name: str) -> int:
        tensor = self._tensor(name, self.x.dtype)
        return self.x.ndim if tensor.value.opaque else tensor.ndim

    def _shaped(self, tensor: Tensor) -> Tensor:
        """It has the output's shape, even where ONNX has lost track of that."""
        return self.b.tensor(replace(tensor.value, shape=self.x.shape, opaque=None))
