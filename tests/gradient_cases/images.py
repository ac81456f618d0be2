"""Convolution, pooling, normalisation and resampling."""

import numpy as np
from torch.nn import functional as F

from gradient_cases.case import Case, row


def batch_norm(x, gain, shift):
    return x.op.BatchNormalization(x, gain, shift, np.zeros(3), np.ones(3), training_mode=1)[0]


def unpool(x):
    return x.op.MaxUnpool(
        *x.op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], outputs=2), kernel_shape=[2, 2], strides=[2, 2]
    )


def grid_sample(mode, padding, aligned, shapes=((2, 2, 4, 5), (2, 3, 4, 2))):
    def oracle(x, grid):
        return F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", padding, bool(aligned))

    return row("GridSample", shapes, oracle=oracle, mode=mode, padding_mode=padding, align_corners=aligned)


def resize(scales=None, sizes=None, roi=None, **attrs):
    return row("Resize", [(1, 1, 3, 4)], roi, scales, sizes, **attrs)


CASES = [
    row("Conv", [(2, 3, 5, 6), (4, 3, 3, 2), (4,)], oracle=F.conv2d),
    row(
        "Conv",
        [(2, 4, 9), (6, 2, 3)],
        oracle=lambda x, w: F.conv1d(F.pad(x, [1, 2]), w, None, 2, 0, 2, 2),
        group=2,
        strides=[2],
        dilations=[2],
        pads=[1, 2],
    ),
    row(
        "Conv",
        [(1, 3, 4, 4), (3, 1, 3, 3)],
        oracle=lambda x, w: F.conv2d(x, w, padding=1, groups=3),
        group=3,
        pads=[1] * 4,
    ),
    row("Conv", [(1, 1, 3, 4, 2), (1, 1, 2, 1, 2), (1,)], oracle=F.conv3d, auto_pad="VALID"),
    row(
        "Conv",
        [(1, 2, 6), (2, 2, 3)],
        oracle=lambda x, w: F.conv1d(F.pad(x, [0, 1]), w, None, 2),
        strides=[2],
        auto_pad="SAME_UPPER",
    ),
    row(
        "Conv",
        [(1, 2, 6), (2, 2, 3)],
        oracle=lambda x, w: F.conv1d(F.pad(x, [1, 0]), w, None, 2),
        strides=[2],
        auto_pad="SAME_LOWER",
    ),
    row(
        "Conv", [(1, 2, 8), (2, 2, 1)], oracle=lambda x, w: F.conv1d(x, w, None, 2), strides=[2], auto_pad="SAME_UPPER"
    ),
    row(
        "ConvTranspose",
        [(2, 4, 3, 2), (4, 3, 3, 2), (6,)],
        oracle=lambda x, w, b: F.conv_transpose2d(x, w, b, 2, [1, 0], [1, 0], 2, [1, 2]),
        group=2,
        strides=[2, 2],
        pads=[1, 0, 1, 0],
        output_padding=[1, 0],
        dilations=[1, 2],
    ),
    *(
        row(
            "ConvTranspose",
            [(1, 2, 4), (2, 1, 3)],
            oracle=lambda x, w, kept=kept: F.conv_transpose1d(x, w, None, 2)[..., kept],
            strides=[2],
            **attrs,
        )
        for kept, attrs in [
            (slice(-1), {"auto_pad": "SAME_UPPER"}),
            (slice(1, None), {"auto_pad": "SAME_LOWER"}),
            (slice(1, None), {"output_shape": [8]}),
        ]
    ),
    row("Col2Im", [(2, 8, 9)], [4, 4], [2, 2], oracle=lambda x: F.fold(x, 4, 2, 1, 1, 2), pads=[1] * 4, strides=[2, 2]),
    row(
        "MaxPool",
        [(2, 2, 6, 5)],
        oracle=lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
    ),
    Case(
        "MaxPool with ties",
        [(2, 1, 9)],
        lambda x: F.max_pool1d(x.round() + x - x.detach(), 2, 1, 0, 2),
        lambda x: x.op.MaxPool(x.op.Round(x) + (x - x.builder.detach(x)), kernel_shape=[2], dilations=[2]),
    ),
    Case("MaxUnpool", [(2, 2, 4, 4)], lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), unpool),
    *(
        row(
            "AveragePool",
            [(2, 2, 6, 5)],
            oracle=lambda x, padding=padding: F.avg_pool2d(x, 3, 2, 1, True, bool(padding)),
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
            ceil_mode=1,
            count_include_pad=padding,
        )
        for padding in (0, 1)
    ),
    row("AveragePool", [(1, 1, 5)], kernel_shape=[2], auto_pad="SAME_LOWER"),
    row("LpPool", [(1, 2, 7)], oracle=lambda x: F.lp_pool1d(x.abs(), 3, 3, 2), kernel_shape=[3], strides=[2], p=3),
    row("GlobalAveragePool", [(2, 3, 1, 4)]),
    row("GlobalMaxPool", [(2, 3, 2, 4)], oracle=lambda x: x.amax((2, 3), True)),
    row("GlobalLpPool", [(2, 3, 4)], oracle=lambda x: x.norm(2, 2, True)),
    Case(
        "BatchNormalization",
        [(2, 3, 4), *[(3,)] * 4],
        lambda x, g, b, m, v: ((x.mT - m) / (v + 1e-5).sqrt() * g + b).mT,
        positive=True,
    ),
    *(
        Case(
            "BatchNormalization in training",
            [shape, (3,), (3,)],
            lambda x, g, b: F.batch_norm(x, None, None, g, b, True),
            batch_norm,
        )
        for shape in [(5, 3), (2, 3, 1, 4)]
    ),
    row(
        "InstanceNormalization", [(2, 3, 2, 4), (3,), (3,)], oracle=lambda x, g, b: F.instance_norm(x, None, None, g, b)
    ),
    row("GroupNormalization", [(2, 6, 3), (6,), (6,)], oracle=lambda x, g, b: F.group_norm(x, 2, g, b), num_groups=2),
    *(row("LpNormalization", [(3, 4)], oracle=lambda x, p=p: F.normalize(x, p, 0), p=p, axis=0) for p in (1, 2)),
    row(
        "MeanVarianceNormalization",
        [(2, 3, 1, 4)],
        oracle=lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    ),
    row("LRN", [(2, 5, 1, 3)], oracle=lambda x: F.local_response_norm(x, 3, 0.5), size=3, alpha=0.5),
    resize([1, 1, 2, 1.5], nearest_mode="floor", coordinate_transformation_mode="asymmetric"),
    resize(sizes=[1, 1, 7, 2]),
    resize([1, 1, 2.5, 0.6], mode="linear"),
    resize(sizes=[5, 1], axes=[3, 2], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
    resize(sizes=[1, 1, 5, 7], mode="cubic", coordinate_transformation_mode="align_corners"),
    resize(sizes=[1, 1, 2, 3], mode="linear", antialias=1),
    resize(
        sizes=[1, 1, 4, 3],
        roi=[0, 0, 0.2, 0.3, 1, 1, 1.3, 0.9],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=2.0,
    ),
    *(
        grid_sample(mode, padding, aligned)
        for mode in ("linear", "nearest", "cubic")
        for padding, aligned in [("zeros", 0), ("border", 1), ("reflection", 0)]
    ),
    grid_sample("linear", "reflection", 1, [(1, 2, 3, 1, 4), (1, 2, 2, 3, 3)]),
    *(
        row(
            "AffineGrid",
            [(2, 2, 3)],
            [2, 1, 3, 4],
            oracle=lambda x, aligned=aligned: F.affine_grid(x, [2, 1, 3, 4], bool(aligned)),
            align_corners=aligned,
        )
        for aligned in (0, 1)
    ),
]
