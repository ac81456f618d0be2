"""Every rule of `simplify` and `recognise` keeps values and gradients, also at the edges of its operators.

Each case runs with its rule on, and is compared with the model as it was written. For `recognise` that is a session
with the rule off. Most operators that `simplify` removes have no gradient of their own, so there it is ONNX's reference
implementation with finite differences, or PyTorch where the function has a kink.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gradient_cases.case import Case, builder
from oracles import assert_close, normal
from torch.nn import functional

import stageline as sl
from stageline.compiler.graph import recognition, simplify
from stageline.compiler.graph.recognition import _PATTERNS
from stageline.ops.tables import SIMPLIFY

LOW, INF = np.finfo("float32").min, np.float32("inf")


@dataclass
class Rewrite:
    op: str  # whose rule must apply
    edge: str
    inputs: list  # shapes, or arrays
    build: object
    oracle: object = None
    opset: int = 23
    applies: bool = True

    def __str__(self):
        return f"{self.op}, {self.edge}"

    def arrays(self):
        given = enumerate(self.inputs)
        return [normal(*x, seed=number) if isinstance(x, tuple) else np.float32(x) for number, x in given]


def run(case, backend, feeds=None):
    """The result, and each input's gradient. The case is built from its inputs, and then the feeds."""
    b, feeds = builder(case.opset), feeds or {}
    inputs = [b.weight(f"x{number}", array) for number, array in enumerate(case.arrays())]
    y = case.build(*inputs, *(b.input(name, x.dtype, list(x.shape)) for name, x in feeds.items()))
    model = b.model({"y": y, "loss": (y * normal(*y.shape, seed=9)).sum()})
    outputs = ["y", *(sl.grad(x.name) for x in inputs)]
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0), outputs=outputs, backend=backend) as session:
        return list(session.run(feeds).values())


def watch(monkeypatch, table, op, within):
    """A list that grows each time the rule applies in the pass `within`."""
    applied, rule, inside = [], table[op], []

    def watched(*arguments, **attrs):
        result = rule(*arguments, **attrs)
        applied.extend(inside if result is not None else [])
        return result

    def rewrite(*arguments, **options):
        inside.append(op)
        original(*arguments, **options)
        inside.clear()

    original = within.rewrite
    monkeypatch.setitem(table, op, watched)
    monkeypatch.setattr(within, "rewrite", rewrite)
    return applied


def ints(*rows):
    return np.array(rows, np.int64)


def of(op, edge, inputs, *fixed, oracle=None, opset=23, **attrs):
    return Rewrite(op, edge, inputs, lambda *x: getattr(x[0].op, op)(*x, *fixed, **attrs), oracle, opset)


def loss_case(op, edge, scores, labels, weights=None, **attrs):
    theirs = functional.cross_entropy if op == "SoftmaxCrossEntropyLoss" else functional.nll_loss
    shares = None if weights is None else torch.tensor(weights, dtype=torch.float64)

    def oracle(x):
        return theirs(x, torch.tensor(labels), shares, **attrs).nan_to_num()  # our mean over no labels is 0

    return of(op, edge, [scores], labels, None if weights is None else np.float32(weights), oracle=oracle, **attrs)


def batch_norm(x, gain, shift, **attrs):
    dtype = x.dtype
    running = np.array([0.5, -1, 2], dtype), np.array([0, 1, 4], dtype)
    return x.op.BatchNormalization(x, gain, shift, *running, **attrs)


def torch_layer_norm(x, gain, shift=None):
    """ONNX's reference rounds its statistics to float32, which is too coarse for finite differences."""
    return functional.layer_norm(x, gain.shape, gain, shift)


def split_and_swap(x):
    first, _, empty, last = x.op.Split(x, ints(1, 2, 0, 2), axis=-1, outputs=4)
    return x.op.Concat(last, empty, first, axis=1)


def detour(x):
    return x.reshape(6, 4, 4).transpose(0, 2, 1).reshape(2, 3, 4, 4)


TIES, ZEROS = [[1, 1, -2], [0, 0, 0], [3, -2, -2]], [[0, 0, 0], [1, 0, -2]]
HIDDEN = [[0, -INF, 1], [-INF, 2, -INF], [90, -90, 0]]
LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")

SIMPLIFIED = [
    Rewrite("Identity", "read twice", [(2, 3)], lambda x: x.op.Identity(x) * x),
    Rewrite("Cast", "to its own type", [(2, 3)], lambda x: x.op.Cast(x, to=x.dtype) * x),
    Rewrite(
        "Cast", "to integers and back", [[0.5, 1.5]], lambda x: x.astype("int32").astype(x.dtype) * x, applies=False
    ),
    of("Expand", "to fewer axes", [(2, 3)], ints(1)),
    Rewrite("Expand", "to more axes of size 1", [(3,)], lambda x: x.op.Expand(x, ints(1, 1, 3)), applies=False),
    Rewrite("CastLike", "whose pattern gets no gradient", [(2,), (3,)], lambda x, like: x.op.CastLike(x, like)),
    Rewrite(
        "ConstantOfShape",
        "too large to fold",
        [(1,)],
        lambda x: x * x.op.ConstantOfShape(ints(70, 70), value=np.array([3], x.dtype)),
    ),
    of("Squeeze", "to a scalar", [(1, 1)]),
    of("Unsqueeze", "negative axes out of order", [(2, 3)], ints(-1, 0)),
    of("Flatten", "at axis 0", [(2, 3)], axis=0),
    Rewrite("Reshape", "twice, with 0 and -1", [(2, 6)], lambda x: x.reshape(3, 2, 2).reshape(0, -1)),
    Rewrite("Reshape", "around a swap of equal axes", [(2, 3, 4, 4)], detour),
    Rewrite("Reshape", "around a swap, to another shape", [(3, 2, 4, 4)], detour, applies=False),
    of("Transpose", "no order given", [(2, 2, 2)]),
    Rewrite("Transpose", "two that do not commute", [(2, 2, 2)], lambda x: x.transpose(1, 0, 2).transpose(0, 2, 1)),
    Rewrite("Split", "an empty part and an unread one", [(2, 5)], split_and_swap),
    Rewrite("Split", "a shorter last part", [(5,)], lambda x: x.op.Split(x, num_outputs=3, outputs=3)[2]),
    Rewrite("Sum", "broadcast, with a term twice", [(2, 1), (3,)], lambda a, b: a.op.Sum(a, b, a)),
    of("Sum", "of one", [(2,)]),
    of("Mean", "broadcast", [(2, 3), (3,), ()]),
    of(
        "Max",
        "of three, with ties",
        [TIES, [1, 0, 5], [[0], [-1], [4]]],
        oracle=lambda a, b, c: a.maximum(b).maximum(c),
    ),
    of(
        "Min", "of three, with ties", [TIES, [1, 0, 5], [[2], [1], [4]]], oracle=lambda a, b, c: a.minimum(b).minimum(c)
    ),
    of("Max", "of one", [(2,)]),
    Rewrite("Mul", "by a reciprocal", [(), [0.3]], lambda a, b: a * b.op.Reciprocal(b)),
    Rewrite("Mul", "by a quotient whose 1 has more axes", [(), 0.3], lambda a, b: a * (np.ones((1, 1), a.dtype) / b)),
    Rewrite("Mul", "by 1", [(2, 3)], lambda x: 1 * x),
    Rewrite("Mul", "by a 1 that has more axes", [(3,)], lambda x: x * np.ones((1, 1), x.dtype), applies=False),
    *(Rewrite("Pow", f"{n} at 0 and below", [ZEROS], lambda x, n=n: x**n) for n in (1, 2.0, 3)),
    Rewrite("Pow", "0 at 0", [ZEROS], lambda x: x**0.0, applies=False),
    of("Swish", "saturated", [[-200, 0, 1, 200]], alpha=1.5, opset=24),
    of("Gemm", "transposed and scaled", [(3, 2), (4, 3), (2, 1)], transA=1, transB=1, alpha=0.5, beta=-2.0),
    of("Gemm", "beta of 0", [(2, 3), (3, 4), (4,)], beta=0.0),
    of("Gemm", "alpha of 0", [(2, 3), (3, 4), ()], alpha=0.0),
    of("MatMul", "two vectors", [(3,), (3,)]),
    of("MatMul", "a vector and a batch", [(3,), (2, 3, 3)]),
    of("MatMul", "a batch and a vector", [(2, 3, 3), (3,)]),
    of("ReduceSum", "negative axes out of order", [(2, 3, 2)], ints(-1, 0), keepdims=0),
    of("ReduceSum", "no axes", [(2, 3)], noop_with_empty_axes=1),
    of("ReduceMax", "ties", [TIES], ints(-1), keepdims=0, oracle=lambda x: x.amax(1)),
    of("ReduceMax", "an axis of size 1", [(3, 1)], ints(1)),
    of("ReduceMin", "ties, over all axes", [TIES], keepdims=0, oracle=torch.amin),
    of("ReduceMean", "two axes", [(2, 3, 4)], ints(0, -1), keepdims=0),
    of("ReduceMean", "no axes", [(2, 3)], noop_with_empty_axes=1),
    of("ReduceSumSquare", "zeros", [ZEROS], ints(1)),
    of("ReduceL1", "zeros", [ZEROS], ints(1), oracle=lambda x: x.abs().sum(1, keepdim=True)),
    of("LayerNormalization", "a constant row", [ZEROS, (3,)], oracle=torch_layer_norm),
    of("LayerNormalization", "two axes", [(2, 2, 3), (2, 3), (2, 3)], axis=1, oracle=torch_layer_norm),
    Rewrite("BatchNormalization", "a stored variance of 0", [(2, 3, 2), (3,), (3,)], batch_norm),
    Rewrite(
        "BatchNormalization",
        "training, with a constant channel",
        [[[1, 2, 0], [1, -1, 0], [1, 0, 3]], (3,), (3,)],
        lambda *x: batch_norm(*x, epsilon=0.01, training_mode=1, outputs=3)[0],
        lambda x, gain, shift: functional.batch_norm(x, None, None, gain, shift, True, eps=0.01),
    ),
    of("Gather", "negative and repeated indices", [(2, 3, 2)], ints([-1, 2], [0, 2]), axis=-2),
    of("Gather", "a scalar index", [(3,)], np.int32(-3)),
    of("GatherND", "batches, with repeats", [(2, 3, 2)], ints([[-1], [2]], [[0], [0]]), batch_dims=1),
    of(
        "GatherElements",
        "fewer rows than the data",
        [(3, 3)],
        ints([-1, 2, 0, 0], [1, 1, -3, 2]),
        axis=1,
        oracle=lambda x: x.gather(1, torch.tensor([[2, 2, 0, 0], [1, 1, 0, 2]])),
    ),
    *(loss_case(op, "all labels ignored", (2, 3), ints(-100, -100), ignore_index=-100) for op in LOSSES),
    *(
        loss_case(op, "a class ignored", (2, 3, 2), ints([0, 1], [2, 1]), [0.1, 2, 0.2], ignore_index=1)
        for op in LOSSES
    ),
    *(loss_case(op, "infinite scores", HIDDEN, ints(2, -1, 1), ignore_index=-1, reduction="none") for op in LOSSES),
    *(loss_case(op, "a weight of 0", (3, 3), ints(0, 1, 0), [0, 0.01, 1], reduction="sum") for op in LOSSES),
]


@pytest.mark.parametrize("case", SIMPLIFIED, ids=str)
@pytest.mark.sampled
def test_simplifying_keeps_values_and_gradients(case, monkeypatch):
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in case.arrays()]
    y = Case(case.op, [], case.oracle, case.build, opset=case.opset).expected(*inputs)
    gradients = torch.autograd.grad(y, inputs, torch.tensor(normal(*y.shape, seed=9)).double())
    applied = watch(monkeypatch, SIMPLIFY, case.op, simplify)
    for found, expected in zip(run(case, "onnxruntime"), (y, *gradients), strict=True):
        assert_close(found, expected)
    assert bool(applied) == case.applies


# Three rows of a batch: padded on the left, all padding, and with a hole and padding on the right.
REAL = np.array([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]], bool)
CAUSAL = np.tri(5, dtype=bool)


class Masks:
    """Ways to hide scores, from a mask that is fed."""

    def __init__(self, real):
        self.op, self.keys, self.queries = real.op, real[:, None, None], real[:, None, :, None]
        self.both = self.keys & self.queries

    def fill(self, scores, seen, low=LOW):
        return self.op.Where(seen, scores, np.float32(low))

    def add(self, scores, seen, low=LOW):
        return scores + self.op.Where(seen, np.float32(0), np.float32(low))


def attention(edge, hide, applies=True, dropout=0.0, guarded=False):
    def build(q, k, v, bias, real):
        weights = q.op.Softmax(hide(Masks(real), q @ k / 2, bias))
        weights = q.op.Where(q.op.IsNaN(weights), 0, weights) if guarded else weights
        return q.op.Dropout(weights, dropout, True) @ v

    return Rewrite("MatMul", edge, [(3, 2, 5, 4), (3, 2, 4, 5), (3, 2, 5, 3), (2, 5, 5)], build, applies=applies)


def deviation(x, epsilon=1e-3):
    return x.op.Sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / deviation(centred) * gain


def detached_norm(x, gain):
    return x / x.builder.call("stageline.Detach", deviation(x)) * gain


ROWS, FAR = [[0, 0, 0], [2, 2, 2], [1e-3, 0, -1e-3], [50, 51, 53]], [-1e4, -30, -6, -1, 0, 1e-4, 6, 30, 1e4]

RECOGNISED = [
    attention("rows filled", lambda m, s, b: m.fill(s, m.both)),
    attention("rows filled, with dropout", lambda m, s, b: m.fill(s, m.both, -1e30), dropout=0.3),
    attention("rows filled where true", lambda m, s, b: m.op.Where(~m.both, LOW, s)),
    attention("queries filled", lambda m, s, b: m.fill(s, m.queries)),
    attention("keys filled", lambda m, s, b: m.fill(s, m.keys)),
    attention("keys filled by an expanded mask", lambda m, s, b: m.fill(s, m.op.Expand(m.keys, list(s.shape)))),
    attention("a constant fill with a blind row", lambda m, s, b: m.fill(s, np.tri(5, k=-1, dtype=bool))),
    attention("two fills", lambda m, s, b: m.fill(m.fill(s, CAUSAL), m.keys)),
    attention("two fills of other depths", lambda m, s, b: m.fill(m.fill(s, CAUSAL, -INF), m.keys, -1e35)),
    attention("a learnt bias under a fill", lambda m, s, b: m.fill(s + b, m.both)),
    attention("a learnt bias over a fill", lambda m, s, b: m.fill(s, m.both) + b),
    attention("rows hidden by a sum", lambda m, s, b: m.add(s + b, m.both)),
    attention("keys filled, and a sum", lambda m, s, b: m.add(m.fill(s, m.keys), CAUSAL)),
    attention("a causal fill, and padding added", lambda m, s, b: m.add(m.fill(s + b, CAUSAL), m.keys), dropout=0.3),
    attention(
        "a causal fill, and infinite padding", lambda m, s, b: m.add(m.fill(s, CAUSAL), m.keys | CAUSAL[0, ::-1], -INF)
    ),
    attention("a fed fill, and padding added", lambda m, s, b: m.add(m.fill(s, m.queries & CAUSAL), m.keys, -1e30)),
    attention("a causal fill that a sum repeats", lambda m, s, b: m.add(m.fill(s, CAUSAL), m.keys & CAUSAL)),
    attention("an infinite fill, and a sum", lambda m, s, b: m.add(m.fill(s, CAUSAL, -INF), m.both)),
    attention("rows infinite, and guarded", lambda m, s, b: m.fill(s + b, m.both, -INF), guarded=True),
    # In these, a row shares its weight between filled scores and others, in a way that no zeroing can tell apart.
    attention("padding added under a causal fill", lambda m, s, b: m.fill(m.add(s, m.keys), CAUSAL), applies=False),
    attention("a fill that a sum absorbs", lambda m, s, b: m.add(m.fill(s, CAUSAL, -1e30), m.keys), applies=False),
    attention("a causal fill, and rows added", lambda m, s, b: m.add(m.fill(s, CAUSAL), m.both), applies=False),
    Rewrite("Softmax", "as before opset 13", [(2, 3, 4)], lambda x, _: x.op.Softmax(x.reshape(6, 4) * 1)),
    Rewrite("Softmax", "over two axes", [(2, 3, 4)], lambda x, _: x.op.Softmax(x.reshape(2, 12)), applies=False),
    Rewrite(
        "Attention",
        "shared heads, and rows that see nothing",
        [(3, 4, 5, 2), (3, 2, 5, 2), (3, 2, 5, 3)],
        lambda q, k, v, real: q.op.Attention(q, k, v, Masks(real).both, is_causal=1),
    ),
    Rewrite(
        "RotaryEmbedding",
        "of a part of each head",
        [(2, 2, 3, 6), (2, 3, 2), (2, 3, 2)],
        lambda x, cos, sin, _: x.op.RotaryEmbedding(x, cos, sin, rotary_embedding_dim=4),
    ),
    Rewrite("Mul", "layer norm of constant rows", [ROWS, (3,)], lambda x, g, _: layer_norm(x, g)),
    Rewrite("Mul", "layer norm with a gain of 0", [(2, 3), [0, 0, 1]], lambda x, g, _: layer_norm(x, g)),
    Rewrite("Mul", "RMS norm of zeros", [ROWS, (3,)], lambda x, g, _: g * (x * (1 / deviation(x, 1e-12)))),
    Rewrite("Mul", "RMS norm that is its own gain", [(3,)], lambda x, _: x / deviation(x) * x),
    Rewrite("Mul", "a deviation that is read again", [ROWS, (3,)], lambda x, g, _: x / deviation(x) * g + deviation(x)),
    Rewrite("Mul", "a deviation without gradient", [ROWS, (3,)], lambda x, g, _: detached_norm(x, g), applies=False),
    Rewrite("Mul", "GELU, saturated", [FAR], lambda x, _: 0.5 * x * (1 + x.op.Erf(x / 2**0.5))),
    Rewrite(
        "Mul",
        "GELU by tanh, saturated",
        [FAR],
        lambda x, _: 0.5 * x * (1 + x.op.Tanh(0.7978845608 * (x + 0.044715 * x**3))),
    ),
    Rewrite("Add", "a shift that is also the gain", [ROWS, (3,)], lambda x, g, _: g + layer_norm(x, g)),
    Rewrite(
        "Add", "a norm that is read again", [ROWS, (3,), (3,)], lambda x, g, b, _: ((y := layer_norm(x, g)) + b) * y
    ),
    Rewrite(
        "Add", "a shift for each row", [(3, 3), (3,), (3, 1)], lambda x, g, b, _: layer_norm(x, g) + b, applies=False
    ),
]


def as_written(case):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delitem(_PATTERNS, case.op)
        return run(case, "onnxruntime", {"real": REAL})


# ONNX Runtime runs attention's definition. The kernel sees each way to zero queries and keys once.
ON_THE_KERNEL = ("rows filled", "keys filled", "a causal fill, and padding added")


@pytest.mark.parametrize(
    ("case", "backend"),
    [*((x, "onnxruntime") for x in RECOGNISED), *((x, "native") for x in RECOGNISED if x.edge in ON_THE_KERNEL)],
    ids=str,
)
@pytest.mark.sampled
def test_recognising_keeps_values_and_gradients(case, backend, monkeypatch):
    written = as_written(case)
    applied = watch(monkeypatch, _PATTERNS, case.op, recognition)
    for found, expected in zip(run(case, backend, {"real": REAL}), written, strict=True):
        assert np.isfinite(expected).all()
        assert_close(found, expected)
    assert bool(applied) == case.applies


@pytest.mark.parametrize("case", [x for x in RECOGNISED if x.op == "MatMul" and not x.applies], ids=str)
def test_inference_fuses_the_attention_that_training_cannot(case):
    b = sl.Builder()
    inputs = [b.weight(f"x{number}", array) for number, array in enumerate(case.arrays())]
    with sl.Session(b.model({"y": case.build(*inputs, b.input("real", "bool", [3, 5]))})) as session:
        assert "Attention" in session.passes()["recognise"]
        assert_close(session.run({"real": REAL})["y"], as_written(case)[0])


@pytest.mark.parametrize(
    ("rules", "cases"), [(SIMPLIFY, SIMPLIFIED), (_PATTERNS, RECOGNISED)], ids=["simplify", "recognise"]
)
def test_every_rule_has_a_case(rules, cases):
    assert set(rules) == {case.op for case in cases if case.applies}
