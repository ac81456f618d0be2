"""What a transformer is made of."""

import numpy as np
import torch
from torch.nn import functional as F

from gradient_cases.case import Case, both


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
