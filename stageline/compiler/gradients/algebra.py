"""Matrix products, Einstein sums and determinants."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.tables import Unsupported, decomposition, gradient

_LARGEST_DETERMINANT = 32  # ONNX has no inverse, and the minors of a matrix take the fourth power of its size

Term = tuple[Tensor, list[str]]  # a tensor and the label of each axis


@gradient("MatMul")
def matmul(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    da = dy @ b.swapaxes(-1, -2)
    if b.ndim == 2:  # one product over all rows, rather than one for each batch entry and then their sum
        a, dy = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, dy))
    return da, a.swapaxes(-1, -2) @ dy


@gradient("Det")
def determinant(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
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
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    result = _labels(wanted, y)
    term, *rest = (_diagonal(x, _labels(text, x)) for x, text in zip(operands, given.split(","), strict=True))
    while rest:
        other, *rest = rest
        term = _contract(term, other, {*result, *(label for _, labels in rest for label in labels)})
    return _grouped(term, result).reshape(y.shape)


def _labels(text: str, x: Tensor) -> list[str]:
    """The axes under an ellipsis are numbered from the right, which is how they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(x.ndim - len(before) - len(after), 0, -1)), *after]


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
