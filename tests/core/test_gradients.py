"""Values and gradients of each operator against PyTorch, on both backends."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from oracles import BACKENDS, assert_close, normal
from torch.nn import functional as F

import stageline as sl
from stageline.compiler import autodiff
from stageline.compiler.gradients import GRADIENTS
from stageline.ir.operators import DROP, TAP


@dataclass
class Case:
    name: str
    shapes: list
    oracle: object
    build: object = None  # from the builder's tensors; by default, the operator that the case is named for
    attrs: dict = field(default_factory=dict)
    positive: bool = False


def attention_oracle(heads, mask=None, causal=False, scale=None):
    def oracle(q, k, v, bias=None):
        q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        given = bias if mask is None else torch.tensor(mask)
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=causal, scale=scale).transpose(1, 2).flatten(2)

    return oracle


def attention_case(name, shapes, heads, segments=None, **options):
    def build(q, k, v, bias=None):
        ids = None if segments is None else q.builder.constant(segments)
        return q.builder.attention(q, k, v, heads=heads, bias=bias, segments=ids, **options)

    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return Case(f"attention {name}", shapes, attention_oracle(heads, mask, **options), build)


def both(name, shapes, function):
    """A case that is spelt the same for our tensors and for PyTorch's."""
    return Case(name, shapes, function, function)


def loss_case(op, oracle, shape, labels, weighted=False, **attrs):
    weights = np.arange(1, shape[1] + 1, dtype=np.float32) if weighted else None
    return Case(
        f"{op} {attrs}{' weighted' * weighted}",
        [shape],
        lambda x: oracle(x, torch.tensor(labels), None if weights is None else torch.tensor(weights).double(), **attrs),
        lambda x: getattr(x.op, op)(x, np.array(labels), weights, **attrs),
    )


def norm_statistics(x, gain):
    mean = x.mean(-1, keepdim=True)
    return F.layer_norm(x, [5], gain) + mean * (x.var(-1, keepdim=True, unbiased=False) + 1e-5).rsqrt()


def built_statistics(x, gain):
    y, mean, scale = x.op.LayerNormalization(x, gain, outputs=3)
    return y + mean * scale


REPEATS = np.array([[1, -1, 1], [0, 1, 3]])
RUNS = np.array([np.repeat([1, 2, 3, 0], [70, 5, 55, 20]), np.repeat([1, 2, 1, 3], [20, 40, 89, 1])], np.int32)
UNARY = ["Neg", "Abs", "Exp", "Sin", "Cos", "Tanh", "Sigmoid", "Erf", "Relu", "Floor", "Ceil", "Round", "Sign"]
CASES = [
    *(Case(op, [(3, 5)], getattr(torch, op.lower())) for op in UNARY),
    *(Case(op, [(3, 5)], getattr(torch, op.lower()), positive=True) for op in ("Sqrt", "Log", "Reciprocal")),
    Case("Softplus", [(3, 5)], F.softplus),
    Case("LeakyRelu", [(3, 5)], lambda x: F.leaky_relu(x, 0.2), attrs={"alpha": 0.2}),
    Case("Gelu", [(3, 50)], F.gelu),
    Case("Gelu", [(3, 50)], lambda x: F.gelu(x, approximate="tanh"), attrs={"approximate": "tanh"}),
    Case("Add", [(2, 1, 5), (3, 1)], torch.add),
    Case("Sub", [(), (3, 4)], torch.sub),
    Case("Mul", [(2, 3, 4), (2, 1, 4)], torch.mul),
    Case("Div", [(1, 1), (3, 4)], torch.div, positive=True),
    Case("Pow", [(3, 4), (4,)], torch.pow, positive=True),
    Case("Max", [(3, 4), (4,), (3, 1)], lambda a, b, c: a.maximum(b).maximum(c)),
    Case("Min", [(3, 4), (4,)], torch.minimum),
    Case("Mean", [(3, 4), (4,), ()], lambda a, b, c: (a + b + c) / 3),
    Case("detach", [(3, 4)], lambda x: x * x.detach(), lambda x: x * x.builder.detach(x)),
    both("cube", [(3, 4)], lambda x: x**3),
    both("a value used twice", [(4, 4)], lambda x: x @ x + x.T * x),
    Case("Clip", [(6, 5)], lambda x: x.clamp(-0.5, 0.7), lambda x: x.op.Clip(x, -0.5, 0.7)),
    Case("Clip by a tensor", [(6, 5), ()], lambda x, top: x.clamp(max=top), lambda x, top: x.op.Clip(x, None, top)),
    Case("Where", [(3, 4), (4,)], lambda a, b: a.where(a > 0, b), lambda a, b: a.op.Where(a > 0, a, b)),
    Case("Cast", [(3, 4)], torch.exp, lambda x: x.op.Exp(x.astype("float64")).astype("float32")),
    *(
        Case("MatMul", shapes, torch.matmul)
        for shapes in [
            [(3, 4), (4, 5)],
            [(2, 3, 4), (4, 5)],
            [(3, 4), (2, 4, 5)],
            [(2, 1, 3, 4), (5, 4, 1)],
            [(4,), (2, 4, 5)],
            [(3, 1), (1,)],
            [(1100, 70), (70, 90)],
            [(70, 40), (40, 2100)],
        ]
    ),
    Case(
        "Gemm",
        [(4, 3), (5, 4), (3, 1)],
        lambda a, b, c: 2 * a.T @ b.T + 0.5 * c,
        attrs={"transA": 1, "transB": 1, "alpha": 2, "beta": 0.5},
    ),
    Case("Softmax", [(2, 3, 5)], lambda x: x.softmax(1), attrs={"axis": 1}),
    Case("Softmax", [(3, 9000)], lambda x: x.softmax(-1)),
    Case("LogSoftmax", [(2, 3, 5)], lambda x: x.log_softmax(0), attrs={"axis": 0}),
    Case("LayerNormalization", [(40, 30, 50), (50,), (50,)], lambda x, g, b: F.layer_norm(x, [50], g, b)),
    Case("LayerNormalization", [(2, 3, 5), (3, 5)], lambda x, g: F.layer_norm(x, [3, 5], g), attrs={"axis": 1}),
    Case("LayerNormalization's statistics", [(3, 5), (5,)], norm_statistics, built_statistics),
    Case("RMSNormalization", [(2, 3, 5), (5,)], lambda x, g: F.rms_norm(x, [5], g, 1e-5)),
    *(both(f"sum {axes}", [(3, 4, 5)], lambda x, axes=axes: x.sum(axes)) for axes in (0, 1, -1, (0, 2), (0, 1), None)),
    both("mean", [(3, 1, 5)], lambda x: x.mean((1, 2))),
    Case("ReduceMax", [(3, 4, 5)], lambda x: x.amax((0, 1)), lambda x: x.max((0, 1))),
    Case("ReduceMin with ties", [(3, 5)], lambda x: x.relu().amin(1), lambda x: x.op.Relu(x).min(1)),
    Case("ReduceL1", [(3, 4)], lambda x: x.abs().sum(), attrs={"keepdims": 0}),
    Case("ReduceSumSquare", [(3, 4)], lambda x: x.square().sum(), attrs={"keepdims": 0}),
    Case("Transpose", [(2, 3, 4)], lambda x: x.permute(1, 2, 0), attrs={"perm": [1, 2, 0]}),
    both("reshape of a transpose", [(2, 3, 4)], lambda x: x.swapaxes(0, 1).reshape(-1, 4).swapaxes(0, 1)),
    Case("Flatten", [(2, 3, 4)], lambda x: x.flatten(1)),
    Case("Expand", [(3, 1)], lambda x: x.expand(2, 3, 4), lambda x: x.op.Expand(x, [2, 1, 4])),
    both("slices", [(5, 6, 7)], lambda x: x[1:-1, None, ::2, -1]),
    Case("reversed", [(5, 6)], lambda x: x.flip(1)[:, ::2], lambda x: x[:, ::-2]),
    Case("Concat", [(2, 3), (2, 1)], lambda a, b: torch.cat([a, b], -1), attrs={"axis": -1}),
    Case("Split", [(2, 7)], lambda x: x[:, 3:6], lambda x: x.op.Split(x, axis=1, num_outputs=3)[1]),
    both("Gather", [(4, 5)], lambda x: x[REPEATS]),
    both("Gather on an inner axis", [(2, 4, 5)], lambda x: x[:, REPEATS]),
    Case(
        "GatherElements",
        [(4, 5)],
        lambda x: x.gather(0, torch.tensor(REPEATS % 4)),
        lambda x: x.op.GatherElements(x, REPEATS),
    ),
    Case(
        "GatherND",
        [(2, 4, 5)],
        lambda x: x[np.arange(2)[:, None], REPEATS],
        lambda x: x.op.GatherND(x, REPEATS[..., None], batch_dims=1),
    ),
    loss_case("SoftmaxCrossEntropyLoss", F.cross_entropy, (4, 7), [1, 6, 0, 1]),
    loss_case("SoftmaxCrossEntropyLoss", F.cross_entropy, (4, 7), [1, 6, 0, 1], weighted=True, ignore_index=6),
    loss_case("SoftmaxCrossEntropyLoss", F.cross_entropy, (2, 5, 3), REPEATS, ignore_index=-1, reduction="none"),
    loss_case("NegativeLogLikelihoodLoss", F.nll_loss, (2, 5, 3), REPEATS, ignore_index=-1, reduction="sum"),
    attention_case("across", [(2, 70, 8), (2, 9, 8), (2, 9, 12)], 2, scale=0.7),
    attention_case("causal", [(1, 150, 12)] * 3, 3, causal=True),
    attention_case("packed", [(2, 150, 16)] * 3, 2, segments=RUNS),
    attention_case("biased", [(2, 5, 8)] * 3 + [(2, 1, 1, 5)], 2),
    attention_case("biased by head", [(2, 5, 8)] * 3 + [(2, 5, 5)], 2),
]


def arrays_for(case):
    arrays = [normal(*shape, seed=number) for number, shape in enumerate(case.shapes)]
    return [np.abs(array) + np.float32(0.5) for array in arrays] if case.positive else arrays


def session_for(case, backend):
    """The inputs are weights, so the gradients are checked both as they are fetched and as they are applied."""
    b = sl.Builder()
    inputs = [b.weight(f"x{number}", array) for number, array in enumerate(arrays_for(case))]
    y = case.build(*inputs) if case.build else getattr(b.op, case.name)(*inputs, **case.attrs)
    # A plain sum would hide a wrong rule: that of a softmax is constant.
    model = b.model({"y": y, "loss": (y * b.input("dy", "float32", y.shape)).sum()})
    outputs = ["y", *(sl.grad(x.name) for x in inputs)]
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), outputs=outputs, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients(case, backend):
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays_for(case)]
    expected = case.oracle(*inputs)
    dy = normal(*expected.shape, seed=9)
    expected.backward(torch.tensor(dy).double())
    with session_for(case, backend) as session:
        out, after = session.run({"dy": dy}), session.weights()
    assert_close(out["y"], expected)
    for number, x in enumerate(inputs):
        assert_close(out[sl.grad(f"x{number}")], x.grad, name=f"x{number}")
        assert_close(after[f"x{number}"], x - x.grad, name=f"x{number}")


def test_every_rule_has_a_case(monkeypatch):
    seen, apply_rule = set(), autodiff._Walk.apply_rule
    monkeypatch.setattr(autodiff._Walk, "apply_rule", lambda walk, node: seen.add(node.op) or apply_rule(walk, node))
    for case in CASES:
        session_for(case, "onnxruntime").close()
    # PyTorch cannot replay our masks, and a tap is no operator of the user's. Each has its own test.
    assert GRADIENTS.keys() - seen == {DROP, TAP}


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_gradient_uses_the_forward_mask(backend):
    b = sl.Builder()
    y, mask = b.op.Dropout(b.input("x", "float32", [200, 500]), 0.3, True, outputs=2)
    model = b.model({"y": y, "mask": mask, "loss": y.sum()})
    options = {"loss": "loss", "outputs": ["y", "mask", sl.grad("x")], "backend": backend}
    with sl.Session(model, optimizer=sl.optim.SGD(), **options) as session:
        first, second = (session.run({"x": np.ones((200, 500))}) for _ in range(2))
    assert_close(first["y"], first["mask"] / 0.7)
    assert_close(first[sl.grad("x")], first["mask"] / 0.7)
    sigma = math.sqrt(0.25 / first["mask"].size)
    assert abs(first["mask"].mean() - 0.7) < 4 * sigma
    for other in (second["mask"], np.roll(first["mask"], 1, 0), np.roll(first["mask"], 1, 1)):
        assert abs((first["mask"] & other).mean() - 0.49) < 5 * sigma


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_dropout_matches_pytorch_given_the_mask(backend):
    """With the identity for values, the output shows which weights were dropped."""
    b, arrays = (
        sl.Builder(),
        {"q": normal(2, 80, 6), "k": normal(2, 80, 6, seed=1), "v": np.tile(np.eye(80), (2, 1, 1))},
    )
    y = b.attention(*(b.input(name, "float32", x.shape) for name, x in arrays.items()), heads=1, dropout=0.25)
    dy = normal(2, 80, 80)
    options = {"loss": "loss", "outputs": ["y", *map(sl.grad, arrays)], "backend": backend}
    with sl.Session(b.model({"y": y, "loss": (y * dy).sum()}), optimizer=sl.optim.SGD(), **options) as session:
        out = session.run(arrays)
    q, k, v = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays.values())
    expected = ((q @ k.mT / 6**0.5).softmax(-1) * torch.tensor(out["y"] != 0) / 0.75) @ v
    expected.backward(torch.tensor(dy).double())
    assert 0.73 < (out["y"] != 0).mean() < 0.77
    for name, tensor in {"y": expected, sl.grad("q"): q.grad, sl.grad("k"): k.grad, sl.grad("v"): v.grad}.items():
        assert_close(out[name], tensor, name=name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_query_that_sees_nothing_gives_zeros(backend):
    b = sl.Builder()
    x = b.weight("x", normal(2, 3, 4))
    y = b.attention(x, x, x, heads=2, bias=b.constant([0, -np.inf]).reshape(2, 1, 1, 1))
    options = {"loss": "loss", "outputs": ["y", sl.grad("x")], "backend": backend}
    with sl.Session(b.model({"y": y, "loss": y.sum()}), optimizer=sl.optim.SGD(), **options) as session:
        for array in session.run({}).values():
            assert array[0].all() and np.isfinite(array).all() and not array[1].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_repeated_indices_lose_no_update(backend):
    b = sl.Builder()
    rows = b.weight("table", np.zeros((3, 64), np.float32))[b.input("ids", "int32", [8192])]
    with sl.Session(b.model({"loss": rows.sum()}), loss="loss", optimizer=sl.optim.SGD(1), backend=backend) as session:
        session.run({"ids": np.ones(8192, np.int32)})
        assert session.weights()["table"].tolist() == [[0] * 64, [-8192] * 64, [0] * 64]
