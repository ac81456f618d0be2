"""Activations, reductions, indexing and algebra."""

import numpy as np
import torch
from torch.nn import functional as F

from gradient_cases.case import Case, row

REPEATS = np.array([[1, -1, 1], [1, 0, 2]])
POINTS = np.array([[1, -1], [0, 2], [1, 2]])


def within(op, squeeze):
    """A function that is defined on part of the line only."""
    return Case(op, [(3, 5)], lambda x: getattr(torch, op.lower())(squeeze(x)), lambda x: getattr(x.op, op)(squeeze(x)))


def scatter(op, shapes, indices, zeros=False, **attrs):
    def build(*inputs):
        x, updates = (each.op.Relu(each) if zeros else each for each in inputs)
        return getattr(x.op, op)(x, indices, updates, **attrs)

    return Case(f"{op} {attrs}", shapes, build=build)


def einsum(equation, *shapes):
    return row("Einsum", shapes, oracle=lambda *inputs: torch.einsum(equation, *inputs), equation=equation)


CASES = [
    *(Case(op, [(3, 5)], getattr(torch, op.lower())) for op in ("Atan", "Sinh", "Cosh", "Asinh")),
    *(within(op, lambda x: x / 4) for op in ("Tan", "Asin", "Acos", "Atanh")),
    within("Acosh", lambda x: x + 5),
    *(Case(op, [(3, 5)], getattr(F, op.lower())) for op in ("Softsign", "Selu", "Mish")),
    Case("HardSwish", [(6, 5)], lambda x: F.hardswish(x * 3), lambda x: x.op.HardSwish(x * 3)),
    Case("Swish", [(3, 5)], lambda x: x * (2 * x).sigmoid(), attrs={"alpha": 2.0}, opset=24),
    row("Elu", [(3, 5)], alpha=0.5),
    row("Celu", [(3, 5)], oracle=lambda x: F.celu(x, 2), alpha=2.0),
    row("HardSigmoid", [(6, 5)], alpha=0.7),
    row("ThresholdedRelu", [(3, 5)], alpha=0.3),
    row("Shrink", [(3, 5)], bias=0.2),
    row("PRelu", [(2, 3, 4), (3, 1)]),
    row("Mod", [(3, 4), (4,)], oracle=torch.fmod, fmod=1),
    Case("EyeLike", [(3, 3)], build=lambda x: x * x.op.EyeLike(x)),
    *(
        Case(op, [(3, 3)], lambda x: x * 1, lambda x, op=op: x + 0 * getattr(x.op, op)(x))
        for op in ("RandomNormalLike", "RandomUniformLike")
    ),
    *(row(op, [(3, 1, 4)], [0, 1], keepdims=0) for op in ("ReduceL2", "ReduceLogSumExp", "ReduceProd")),
    Case("ReduceLogSum", [(3, 4)], positive=True),
    Case(
        "ReduceProd with zeros",
        [(12, 3)],
        lambda x: x.relu().prod(1, True),
        lambda x: x.op.ReduceProd(x.op.Relu(x), [1]),
    ),
    Case("ReduceL2 of zeros", [(12, 2)], build=lambda x: x.op.ReduceL2(x.op.Relu(x), [-1])),
    row("CumSum", [(3, 4)], -1),
    row("CumSum", [(3, 1)], 0, exclusive=1, reverse=1),
    row("Trilu", [(2, 3, 4)], -1, upper=0),
    row("Tile", [(2, 1, 3)], [2, 3, 1]),
    row("ReverseSequence", [(4, 2, 3)], [3, 1], batch_axis=1, time_axis=0),
    *(row("Pad", [(3, 1, 4)], [2, 0, 1, 1, 0, 3], mode=mode) for mode in ("constant", "reflect", "edge", "wrap")),
    Case("Pad that crops", [(3, 4)], lambda x: F.pad(x, [-1, 2, 1, -2]), lambda x: x.op.Pad(x, [1, -1, -2, 2])),
    Case("Pad by a tensor", [(3, 4), ()], build=lambda x, fill: x.op.Pad(x, [1, 2], fill, [-1])),
    *(row("DepthToSpace", [(2, 8, 1, 3)], blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    row("SpaceToDepth", [(1, 2, 2, 4)], blocksize=2),
    Case("TopK", [(5, 3)], lambda x: x.topk(2, 0, False)[0], lambda x: x.op.TopK(x, [2], axis=0, largest=0)[0]),
    row("GatherND", [(2, 3, 4)], POINTS),
    row("GatherND", [(2, 2, 3)], np.stack([POINTS, POINTS[::-1]]), batch_dims=1),
    scatter("ScatterElements", [(3, 4), (2, 2)], REPEATS[:, 1:], axis=1),
    scatter("ScatterND", [(2, 3, 2), (2, 2)], POINTS[:2]),
    *(scatter("ScatterElements", [(4, 3), (2, 3)], REPEATS, reduction=how) for how in ("add", "mul", "max", "min")),
    *(scatter("ScatterND", [(2, 3, 2), (3, 2)], POINTS, reduction=how) for how in ("add", "mul", "max")),
    scatter("ScatterND", [(2, 3, 12), (3, 12)], POINTS, zeros=True, reduction="mul"),
    einsum("bhid,bhjd->bhij", (2, 2, 3, 4), (2, 1, 5, 4)),
    einsum("...ij, ...jk", (2, 5, 3, 4), (1, 5, 4, 2)),
    einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    einsum("iji,k->ki", (3, 2, 3), (4,)),
    einsum("i,i", (3,), (3,)),
    Case("Einsum of a value with itself", [(3, 3)], lambda x: x @ x, lambda x: x.op.Einsum(x, x, equation="ij,jk")),
    einsum("ji", (2, 3)),
    *(row("Det", [shape], oracle=torch.det) for shape in [(2, 3, 3), (2, 2), (2, 1, 1)]),
]
