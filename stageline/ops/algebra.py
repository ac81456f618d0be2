"""Matrix products, Einstein sums and determinants."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node, Value
from stageline.ir.parts import BROADCAST, PARTIAL
from stageline.ir.sizes import capacity
from stageline.ops.axes import Axis, aligned
from stageline.ops.tables import Unsupported, axes_of, decomposition, gradient, multiply_adds_of, simplification
from stageline.ops.tensor import Tensor

_LARGEST_DETERMINANT = 32  # ONNX has no inverse, and the minors of a matrix take the fourth power of its size


Term = tuple[Tensor, list[str]]  # a tensor and the label of each axis


@simplification("MatMul")
def vector_product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if min(a.ndim, b.ndim) > 1:
        return None
    return ((a[None] if a.ndim == 1 else a) @ (b[:, None] if b.ndim == 1 else b)).reshape(y.shape)


@gradient("MatMul")
def matmul_gradient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    da = dy @ b.swapaxes(-1, -2)
    if b.ndim == 2:  # one product over all rows, rather than one for each batch entry and then their sum
        a, dy = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, dy))
    return da, a.swapaxes(-1, -2) @ dy


@axes_of("MatMul")
def matmul_axes(node: Node, a: Value, b: Value) -> Iterator[Axis]:
    """A vector has only the axis that is summed over."""
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    stacked = len(node.output.shape) - rows - columns
    for dim in range(stacked):
        yield Axis(node.output.shape[dim], [aligned(x, dim - stacked - 2) for x in (a, b)], [dim])
    if rows:
        yield Axis(a.shape[-2], [-2, BROADCAST], [stacked])
    if columns:
        yield Axis(b.shape[-1], [BROADCAST, -1], [-1])
    yield Axis(a.shape[-1], [-1, -2 if columns else -1], [PARTIAL])


@multiply_adds_of("MatMul")
def matmul_multiply_adds(node: Node) -> float:
    return capacity(node.output.size * node.operands[0].shape[-1])


@simplification("Gemm")
def gemm(
    y: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor | None:
    if not is_float(y.dtype):
        return None
    product = (a.T if transA else a) @ (b.T if transB else b) * alpha
    return product if c is None or beta == 0 else product + c * beta


@axes_of("Gemm")
def gemm_axes(
    node: Node, a: Value, b: Value, c: Value | None = None, *, transA: int = 0, transB: int = 0, **_: Any
) -> Iterator[Axis]:
    rows, columns = node.output.shape
    yield Axis(rows, [1 if transA else 0, BROADCAST, aligned(c, -2)], [0])
    yield Axis(columns, [BROADCAST, 0 if transB else 1, aligned(c, -1)], [1])


@gradient("Det")
def determinant_gradient(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """By cofactors, which singular matrices have too."""
    size = x.shape[-1]
    if size > _LARGEST_DETERMINANT:
        raise Unsupported(f"its matrices have more than {_LARGEST_DETERMINANT} rows")
    if size == 1:
        return dy[..., None, None]
    every = np.arange(size)
    others = np.array([np.delete(every, each) for each in every])
    minors = x[..., others, :][..., others].swapaxes(-3, -2)
    return dy[..., None, None] * x.op.Det(minors) * (-1.0) ** np.add.outer(every, every)


@decomposition("Einsum")
def einsum(y: Tensor, *operands: Tensor, equation: str) -> Tensor:
    """As matrix products, from left to right."""
    *inputs, result = _labelled(equation, [x.ndim for x in (*operands, y)])
    term, *rest = map(_diagonal, operands, inputs)
    while rest:
        other, *rest = rest
        term = _contract(term, other, {*result, *(label for _, labels in rest for label in labels)})
    return _grouped(term, result).reshape(y.shape)


@axes_of("Einsum")
def einsum_axes(node: Node, *operands: Value, equation: str) -> Iterator[Axis]:
    """Each label is an axis, unless an operand has it twice."""
    *inputs, result = _labelled(equation, [len(x.shape) for x in (*operands, node.output)])
    for label in dict.fromkeys(itertools.chain(*inputs)):
        if any(labels.count(label) > 1 for labels in inputs):
            continue
        pairs = zip(operands, inputs, strict=True)
        dims = [aligned(x, labels.index(label) - len(labels)) if label in labels else BROADCAST for x, labels in pairs]
        size = next((x.shape[dim] for x, dim in zip(operands, dims, strict=True) if isinstance(dim, int)), 1)
        yield Axis(size, dims, [result.index(label) if label in result else PARTIAL])


def _labelled(equation: str, ranks: Sequence[int]) -> list[list[str]]:
    """The labels of each operand's axes, and last of the result's."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    return [_labels(text, rank) for text, rank in zip([*given.split(","), wanted], ranks, strict=True)]


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, which is how they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


def _diagonal(x: Tensor, labels: list[str]) -> Term:
    """The term with each label once. Axes of size 1 go, and so broadcast."""
    sizes = {label: size for label, size in zip(labels, x.shape, strict=True) if size != 1}
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    if len(sizes) == len(labels):
        return x.reshape(list(sizes.values())), labels
    grid = dict(zip(sizes, np.indices(list(sizes.values())), strict=True))
    positions = np.ravel_multi_index([grid[label] for label in labels], [sizes[label] for label in labels])
    return x.reshape(x.value.size)[positions], list(sizes)


def _grouped(term: Term, *groups: Sequence[str]) -> Tensor:
    """The term with one axis for each group of labels, summed over the labels that are in none."""
    x, labels = term
    axes = [[labels.index(label) for label in group if label in labels] for group in groups]
    order = list(itertools.chain(*axes))
    summed = [axis for axis in range(x.ndim) if axis not in order]
    total = x.sum(summed, keepdims=True).transpose(order + summed)
    return total.reshape([math.prod(x.shape[axis] for axis in group) for group in axes])


def _contract(left: Term, right: Term, needed: set[str]) -> Term:
    sizes = {label: size for x, labels in (left, right) for label, size in zip(labels, x.shape, strict=True)}
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in labels if label in needed - set(shared)] for _, labels in (left, right))
    product, labels = (
        _grouped(left, batch, rows, inner) @ _grouped(right, batch, inner, columns),
        batch + rows + columns,
    )
    return product.reshape([sizes[label] for label in labels]), labels
