"""Fourier transforms, regions of interest, and the operators of the newest opsets."""

import numpy as np
import torch
from oracles import stock_onnxruntime
from torch.nn import functional as F

import stageline as sl
from gradient_cases.case import Case, row

REGIONS = np.float32([[0.3, 0.6, 4.2, 3.1], [-2, 1, 2.5, 9], [1, 1, 1.2, 1.1]])


def newer(op, shapes, *fixed, oracle=None, opset=29, **attrs):
    case = row(op, shapes, *fixed, oracle=oracle, **attrs)
    case.opset = opset
    return case


def pairs(z):
    return torch.view_as_real(z.resolve_conj())


def roi_align(**attrs):
    """The operator is linear, so its results for each pixel alone are its matrix."""

    def build(x):
        return x.op.RoiAlign(x, REGIONS, [1, 0, 1], output_height=2, output_width=3, **attrs)

    def oracle(x):
        b = sl.Builder(opset=21)
        model = b.model({"y": build(b.input("x", "float32", list(x.shape)))})
        units = np.eye(x.numel(), dtype=np.float32).reshape(-1, *x.shape)
        matrix = np.stack([stock_onnxruntime(model, {"x": unit})["y"] for unit in units], -1)
        return torch.tensor(matrix).double() @ x.flatten()

    return Case(f"RoiAlign {attrs}", [(2, 2, 4, 5)], oracle, build)


def deformed(x, w, offsets, bias, mask):
    return x.op.DeformConv(x, w, offsets, bias, mask, group=2, offset_group=2, pads=[1, 0, 0, 0], strides=[1, 2])


def torch_deformed(x, w, offsets, bias, mask):
    """Each pixel weighs in by a tent around the point that is sampled. Here the two kinds of group coincide."""
    rows, columns = torch.arange(3.0), torch.arange(4.0)
    y = torch.zeros(1, 2, 3, 2, dtype=x.dtype)
    for group, i, j, down, across in np.ndindex(2, 3, 2, 2, 2):
        tap = group * 4 + down * 2 + across
        row, column = i - 1 + down + offsets[0, 2 * tap, i, j], 2 * j + across + offsets[0, 2 * tap + 1, i, j]
        samples = (1 - abs(rows.double() - row)).relu() @ x[0, 2 * group : 2 * group + 2]
        samples = samples @ (1 - abs(columns.double() - column)).relu()
        y[0, group, i, j] += samples @ w[group, :, down, across] * mask[0, tap, i, j]
    return y + bias[:, None, None]


CASES = [
    row("DFT", [(2, 5, 2)], oracle=lambda x: pairs(torch.fft.fft(torch.view_as_complex(x)))),
    row("DFT", [(5, 2, 2)], 7, 0, oracle=lambda x: pairs(torch.fft.ifft(torch.view_as_complex(x), 7, 0)), inverse=1),
    row("DFT", [(2, 6, 1)], 4, oracle=lambda x: pairs(torch.fft.rfft(x[..., 0], 4)), onesided=1),
    *(
        row(
            "DFT",
            [(2, 4, 2)],
            size,
            oracle=lambda x, size=size: torch.fft.irfft(torch.view_as_complex(x), size)[..., None],
            onesided=1,
            inverse=1,
        )
        for size in (6, 7)
    ),
    Case(
        "STFT",
        [(2, 12, 1), (4,)],
        lambda x, window: pairs(torch.stft(x[..., 0], 4, 3, 4, window, False, return_complex=True).mT),
        lambda x, window: x.op.STFT(x, 3, window),
    ),
    roi_align(),
    roi_align(sampling_ratio=2, spatial_scale=0.5, coordinate_transformation_mode="output_half_pixel"),
    row(
        "MaxRoiPool",
        [(2, 2, 5, 6)],
        np.float32([[1, 0, 0, 3, 3], [1, 2, 1, 5, 4]]),
        oracle=lambda x: F.max_pool2d(torch.stack([x[1, :, :4, :4], x[1, :, 1:, 2:]]), 2),
        pooled_shape=[2, 2],
    ),
    Case("DeformConv", [(1, 4, 3, 4), (2, 2, 2, 2), (1, 16, 3, 2), (2,), (1, 8, 3, 2)], torch_deformed, deformed),
    Case("CumProd", [(3, 5)], lambda x: x.relu().cumprod(1), lambda x: x.op.CumProd(x.op.Relu(x), 1), opset=26),
    newer("CumProd", [(5, 1)], 0, opset=26, exclusive=1, reverse=1),
    newer("TensorScatter", [(2, 2, 4, 3), (2, 2, 2, 3)], [1, 2], opset=24),
    newer("TensorScatter", [(2, 4, 1), (2, 3, 1)], [3, 0], opset=24, mode="circular"),
    Case("OneHot", [(2,)], lambda x: x[F.one_hot(torch.tensor([0, 2, 2]))], lambda x: x.op.OneHot([0, -1, 2], 3, x)),
    *(
        Case(op, [(3,)], lambda x: x, lambda x, op=op: x + 0 * getattr(x.op, op)(x * 0 + 0.5, seed=1.0))
        for op in ("Bernoulli", "RandomNormalLike", "RandomUniformLike")
    ),
    Case("CenterCropPad", [(3, 4)], lambda x: F.pad(x[:, 1:3], [0, 0, 1, 1]), lambda x: x.op.CenterCropPad(x, [5, 2])),
    Case("Log1p", [(3, 5)], torch.log1p, positive=True, opset=29),
    Case("Expm1", [(3, 5)], lambda x: (x * 1e-5).expm1(), lambda x: x.op.Expm1(x * 1e-5), opset=29),
    newer("SwiGLU", [(3, 5), (3, 5)], oracle=lambda a, b: a * (2 * a).sigmoid() * b, opset=28, alpha=2.0),
    newer("GeGLU", [(3, 5), (3, 5)], oracle=lambda a, b: F.gelu(a) * b),
    newer("LogCumSumExp", [(3, 5)], oracle=lambda x: x.logcumsumexp(1), axis=1),
    newer(
        "GroupedMatMul",
        [(2, 4), (3, 4, 5)],
        [[0, 2], [2, 2]],
        oracle=lambda x, w: (x[:, None, None] @ w[torch.tensor([[0, 2], [2, 2]])])[:, :, 0],
    ),
    Case(
        "CausalConvWithState",
        [(2, 3, 5), (3, 1, 2)],
        lambda x, w: F.conv1d(F.pad(x, [1, 0]), w, groups=3),
        lambda x, w: x.op.CausalConvWithState(x, w)[0],
        opset=29,
    ),
    Case(
        "LinearAttention",
        [(1, 3, 4), (1, 3, 4), (1, 3, 2)],
        lambda q, k, v: (q @ k.mT / 2).tril() @ v,
        lambda *qkv: qkv[0].op.LinearAttention(*qkv, q_num_heads=1, kv_num_heads=1, update_rule="linear")[0],
        opset=29,
    ),
]
