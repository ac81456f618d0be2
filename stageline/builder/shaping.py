"""The shapes of a node's results as formulas, when its inputs have sizes that are open.

ONNX can pass a named size through an operator, which is all that most need. The rules here are for the operators that
compute with sizes, or need two to be equal. A rule gives one shape for each result, or None to leave it to ONNX.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.builder.inference import infer
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.sizes import Size, example, fix, is_known, is_open, same
from stageline.ir.slices import slice_ranges
from stageline.ops.rules import Rules
from stageline.ops.tables import SIGNATURES

rule = SHAPES = Rules()

BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "PRelu", "BitShift"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)


def result_types(node: Node, count: int, opset: int) -> list[Value]:
    """As `infer`, which gives the types and finds the mistakes, on the sizes of the example."""
    if node.op in SIGNATURES or not any(is_open(x.shape) or x.holds_sizes for x in node.operands):
        return infer(node, count, opset)
    plain = {x: _in_the_example(x) for x in node.operands}
    results = infer(replace(node, inputs=tuple(x and plain[x] for x in node.inputs)), count, opset)
    if any(x.opaque or not is_known(x.shape) for x in results):  # an opaque value, which may be of any size
        return _by_names(node, count, opset)
    shapes = SHAPES[node.op](count, *node.inputs, **node.attrs) if node.op in SHAPES else None
    shapes = shapes or [x.shape for x in _by_names(node, count, opset)]
    for result, shape in zip(results, shapes, strict=True):
        if tuple(map(example, shape)) != result.shape:
            passed_on = {size for each in shapes for size in each}
            fix([x for x in _sizes(node) if x not in passed_on] or _sizes(node))
        if empty := [size for size in shape if isinstance(size, Size) and size <= 0]:
            fix(empty)
        result.shape = tuple(shape)
    return results


def _sizes(node: Node) -> list[Size]:
    found = (x for value in node.operands for x in (*value.shape, *(_numbers(value) if value.holds_sizes else ())))
    return [x for x in found if isinstance(x, Size)]


def _in_the_example(x: Value) -> Value:
    size = next((each for each in _numbers(x) if isinstance(each, Size)), None) if x.holds_sizes else None
    const = x.const if size is None or x.const is None else size.owner.example.array(x.const, x.dtype)
    return replace(x, shape=tuple(map(example, x.shape)), const=const)


def _by_names(node: Node, count: int, opset: int) -> list[Value]:
    names = {size: f"#size{number}" for number, size in enumerate(dict.fromkeys(_sizes(node)))}
    named = {
        x: replace(x, shape=tuple(names.get(size, size) for size in x.shape), const=None if x.holds_sizes else x.const)
        for x in node.operands
    }
    results = infer(replace(node, inputs=tuple(x and named[x] for x in node.inputs)), count, opset)
    sizes: dict[Any, Size] = {name: size for size, name in names.items()}
    return [replace(x, shape=tuple(sizes.get(size, size) for size in x.shape)) for x in results]


def _numbers(x: Value) -> list[Any]:
    assert x.const is not None
    return x.const.ravel().tolist()


def _one_of(sizes: Sequence[Any]) -> Any:
    """Of sizes that must be equal."""
    for size in sizes[1:]:
        same(sizes[0], size)
    return sizes[0]


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        wide = [size for size in sizes if size != 1]
        if any(example(size) != 1 for size in wide):  # so an open size that is 1 in the example is being stretched
            wide = [size for size in wide if not same(size, 1)]
        result.append(_one_of(wide or [1]))
    return tuple(result[::-1])


@rule(*BROADCASTING)
def elementwise(_: int, *inputs: Value, **__: Any) -> list[Shape]:
    return [broadcast(*(x.shape for x in inputs))]


@rule("Expand")
def expand(_: int, x: Value, shape: Value) -> list[Shape] | None:
    return None if shape.const is None else [broadcast(x.shape, tuple(_numbers(shape)))]


@rule("ConstantOfShape")
def constant_of_shape(_: int, shape: Value, **__: Any) -> list[Shape]:
    return [tuple(_numbers(shape))]


@rule("MatMul", "MatMulInteger")
def product(_: int, a: Value, b: Value, *__: Any) -> list[Shape]:
    same(a.shape[-1], b.shape[-2:][0])
    return [(*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])]


@rule("Reshape")
def reshape(_: int, x: Value, shape: Value, *, allowzero: int = 0) -> list[Shape] | None:
    if shape.const is None:
        return None
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(_numbers(shape))]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // math.prod(size for size in sizes if size != -1)
    same(math.prod(sizes), x.size)
    return [tuple(sizes)]


@rule("Flatten")
def flatten(_: int, x: Value, *, axis: int = 1) -> list[Shape]:
    return [(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))]


@rule("Squeeze")
def squeeze(_: int, x: Value, axes: Value | None = None) -> list[Shape] | None:
    if axes is None:
        return [tuple(size for size in x.shape if not same(size, 1) and (size > 1 or size < 1))]
    for axis in _numbers(axes) if axes.const is not None else ():
        same(x.shape[axis], 1)
    return None


@rule("Slice")
def part(_: int, x: Value, *bounds: Value | None) -> list[Shape] | None:
    if any(bound and bound.const is None for bound in bounds):
        return None
    taken = slice_ranges(x.shape, bounds)
    return [tuple(taken[axis].count if axis in taken else size for axis, size in enumerate(x.shape))]


@rule("Concat")
def concat(_: int, *parts: Value, axis: int) -> list[Shape]:
    columns = enumerate(zip(*(x.shape for x in parts), strict=True))
    return [tuple(sum(sizes) if n == axis % len(parts[0].shape) else _one_of(sizes) for n, sizes in columns)]


@rule("Split")
def split(count: int, x: Value, sizes: Value | None = None, *, axis: int = 0, **_: Any) -> list[Shape]:
    axis %= len(x.shape)
    usual = -(-x.shape[axis] // count)
    parts = _numbers(sizes) if sizes else [*[usual] * (count - 1), x.shape[axis] - usual * (count - 1)]
    same(sum(parts), x.shape[axis])
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in parts]


@rule("Tile")
def tile(_: int, x: Value, repeats: Value) -> list[Shape]:
    return [tuple(size * times for size, times in zip(x.shape, _numbers(repeats), strict=True))]


@rule("Pad")
def pad(_: int, x: Value, pads: Value, fill: Any = None, axes: Value | None = None, **__: Any) -> list[Shape]:
    shape, added = list(x.shape), _numbers(pads)
    for number, axis in enumerate(_numbers(axes) if axes else range(len(shape))):
        shape[axis] += added[number] + added[number + len(added) // 2]
    return [tuple(shape)]


@rule("Range")
def counting(_: int, *ends: Value, **__: Any) -> list[Shape] | None:
    start, limit, step = (_numbers(x)[0] for x in ends)
    if any(isinstance(x, float) and not x.is_integer() for x in (start, limit, step)):
        return None
    start, limit, step = (int(x) if isinstance(x, float) else x for x in (start, limit, step))
    return [(max(-((start - limit) // step), 0),)]


@rule("Attention")
def attention(count: int, q: Value, k: Value, v: Value, *others: Value | None, **attrs: Any) -> list[Shape]:
    def by_head(x: Value, heads: int) -> Shape:
        return x.shape if len(x.shape) == 4 else (x.shape[0], heads, x.shape[1], x.shape[2] // heads)

    queries = by_head(q, attrs.get("q_num_heads", 0))
    keys, values = (by_head(x, attrs.get("kv_num_heads", 0)) for x in (k, v))
    past = [*others, None, None][1]
    total = keys[2] + (past.shape[2] if past else 0)
    result = (*queries[:3], values[3]) if len(q.shape) == 4 else (*q.shape[:2], queries[1] * values[3])
    return [result, (*keys[:2], total, keys[3]), (*values[:2], total, values[3]), (*queries[:3], total)][:count]


def _windows(image: Shape, kernel: Sequence[int], attrs: dict[str, Any]) -> list[tuple[Any, int, int, int]]:
    """For each axis of an image: its size, the reach of a window, the stride, and the padding at both ends together."""
    rank = len(image)
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attrs.get("pads") or [0] * 2 * rank
    return [(image[n], (kernel[n] - 1) * dilations[n] + 1, strides[n], pads[n] + pads[n + rank]) for n in range(rank)]


def _grid(image: Shape, kernel: Sequence[int], attrs: dict[str, Any]) -> list[Any]:
    grid = []
    for size, reach, stride, padding in _windows(image, kernel, attrs):
        if attrs.get("auto_pad", "").startswith("SAME"):
            grid.append((size + stride - 1) // stride)
        elif attrs.get("ceil_mode"):
            # A last window that would start in the padding is dropped, unless none can.
            if stride > reach - padding:
                fix([size])
            grid.append((size + padding - reach + stride - 1) // stride + 1)
        else:
            grid.append((size + padding - reach) // stride + 1)
    return grid


@rule("Conv", "ConvInteger")
def convolution(_: int, x: Value, w: Value, *__: Any, **attrs: Any) -> list[Shape]:
    same(x.shape[1], w.shape[1] * attrs.get("group", 1))
    return [(x.shape[0], w.shape[0], *_grid(x.shape[2:], w.shape[2:], attrs))]


@rule("MaxPool", "AveragePool", "LpPool")
def pooling(count: int, x: Value, **attrs: Any) -> list[Shape] | None:
    return [(*x.shape[:2], *_grid(x.shape[2:], attrs["kernel_shape"], attrs))] * count if is_open(x.shape[2:]) else None


@rule("ConvTranspose")
def transposed_convolution(_: int, x: Value, w: Value, *__: Any, **attrs: Any) -> list[Shape] | None:
    if attrs.get("output_shape") or attrs.get("auto_pad", "").startswith("SAME"):
        return None
    extras = attrs.get("output_padding") or [0] * (len(x.shape) - 2)
    axes = zip(_windows(x.shape[2:], w.shape[2:], attrs), extras, strict=True)
    image = [(size - 1) * stride + reach - padding + extra for (size, reach, stride, padding), extra in axes]
    return [(x.shape[0], w.shape[1] * attrs.get("group", 1), *image)]


@rule("Resize")
def resize(
    _: int, x: Value, region: Any = None, scales: Value | None = None, sizes: Value | None = None, **attrs: Any
) -> list[Shape] | None:
    cropping = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        fix(x.shape)
    shape, given = list(x.shape), sizes if sizes and sizes.size else scales
    assert given
    for axis, number in zip(attrs.get("axes") or range(len(shape)), _numbers(given), strict=True):
        if given is sizes:
            shape[axis] = number
        elif isinstance(shape[axis], Size):
            above, below = float(number).as_integer_ratio()
            shape[axis] = shape[axis] * above // below if below <= 64 else fix([shape[axis]])  # or rounding would show
        else:
            shape[axis] = int(np.float32(shape[axis]) * np.float32(number))
    return [tuple(shape)]
