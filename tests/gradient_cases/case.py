"""One row: how to build an operator, and what it should give."""

from dataclasses import dataclass, field

import numpy as np
import torch
from onnx.reference import ReferenceEvaluator

import stageline as sl

STEP = 1e-6


def builder(opset):
    """Also for an opset that ONNX Runtime has yet to learn, which only a foreign file can have."""
    b = sl.Builder()
    b.graph.opset = opset
    return b


@dataclass
class Case:
    name: str
    shapes: list
    oracle: object = None  # in PyTorch; by default, finite differences of ONNX's reference implementation
    build: object = None  # from the builder's tensors; by default, the operator that the case is named for
    attrs: dict = field(default_factory=dict)
    positive: bool = False
    opset: int = 23

    def apply(self, *inputs):
        return self.build(*inputs) if self.build else getattr(inputs[0].op, self.name)(*inputs, **self.attrs)

    def expected(self, *inputs):
        if self.oracle:
            return self.oracle(*inputs)
        b, names = builder(self.opset), [f"x{number}" for number in range(len(inputs))]
        y = self.apply(*(b.input(name, "float64", list(x.shape)) for name, x in zip(names, inputs, strict=True)))
        reference = ReferenceEvaluator(b.model({"y": y}))
        return Differenced.apply(lambda arrays: reference.run(None, dict(zip(names, arrays, strict=True)))[0], *inputs)


class Differenced(torch.autograd.Function):
    """A function of arrays, with central differences for its gradient."""

    @staticmethod
    def forward(context, function, *inputs):
        context.function, context.arrays = function, [x.detach().numpy().copy() for x in inputs]
        return torch.tensor(function(context.arrays))

    @staticmethod
    def backward(context, dy):
        def moved(array, index, step):
            array[index] += step
            loss = (context.function(context.arrays) * dy.numpy()).sum()
            array[index] -= step
            return loss

        def slopes(array):
            rises = [moved(array, index, STEP) - moved(array, index, -STEP) for index in np.ndindex(array.shape)]
            return torch.tensor(rises).reshape(array.shape) / (2 * STEP)

        return None, *map(slopes, context.arrays)


def both(name, shapes, function):
    """A case that is spelt the same for our tensors and for PyTorch's."""
    return Case(name, shapes, function, function)


def row(op, shapes, *fixed, oracle=None, **attrs):
    """An operator whose first inputs have gradients, and whose others are `fixed`."""
    name = " ".join([op, *(f"{key}={value}" for key, value in attrs.items())])
    return Case(name, shapes, oracle, lambda *inputs: getattr(inputs[0].op, op)(*inputs, *fixed, **attrs))
