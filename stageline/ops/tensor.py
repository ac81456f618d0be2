"""A value under construction, with Python's operators and NumPy's most used methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stageline.ir.dtypes import BOOL, as_dtype, is_float
from stageline.ir.errors import Error
from stageline.ir.graph import Shape, Value
from stageline.ir.sizes import Size, is_open

if TYPE_CHECKING:
    from stageline.builder.emitter import Emitter, Operators

Axes = int | Sequence[int] | None
_FAR = 2**63 - 1


def _binary(op: str, *, flip: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, other: x.builder.call(op, other, x) if flip else x.builder.call(op, x, other)


def _bitwise(op: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, other: x.builder.call(op if x.dtype == BOOL else f"Bitwise{op}", x, other)


def _several(arguments: Sequence[Any]) -> list[Any]:
    """Numbers that were passed one by one, or together."""
    together = len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray) and np.ndim(arguments[0])
    return list(arguments[0] if together else arguments)


def as_shape(sizes: Sequence[Any]) -> np.ndarray:
    """For an operator's input."""
    return np.array(sizes, object if is_open(sizes) else np.int64)


class Tensor:
    """Operators mean what ONNX's do: operands have one type, and dividing integers truncates."""

    __slots__ = ("builder", "value")
    __array_ufunc__ = None  # so that `array + tensor` comes to us

    def __init__(self, builder: Emitter, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        """Each size is an int, a name, or None where it is unknown."""
        if self.value.opaque:
            raise Error(f"{self.name} is not a tensor of known rank. Reshape it to a shape of fixed length.")
        return self.value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def op(self) -> Operators:
        return self.builder.op

    __add__, __radd__ = _binary("Add"), _binary("Add", flip=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", flip=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", flip=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", flip=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", flip=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__ = __rand__ = _bitwise("And")
    __or__ = __ror__ = _bitwise("Or")
    __xor__ = __rxor__ = _bitwise("Xor")

    def __pow__(self, exponent: Any) -> Tensor:
        exact = isinstance(exponent, float) and is_float(self.dtype)
        return self.op.Pow(self, self.builder.constant(exponent, self.dtype) if exact else exponent)

    def __rpow__(self, base: Any) -> Tensor:
        return self.op.Pow(self.builder.constant(base, self.dtype), self)

    def __mod__(self, other: Any) -> Tensor:
        if self.dtype.kind in "iu":
            return self.op.Mod(self, other)
        rest = self.op.Mod(self, other, fmod=1)  # has the dividend's sign, where Python's has the divisor's
        return self.op.Where(self.op.Sign(rest) * other < 0, rest + other, rest)

    def __floordiv__(self, other: Any) -> Tensor:
        if self.dtype.kind not in "iu":
            return self.op.Floor(self / other)
        truncated = self / other
        return truncated - (truncated * other + self % other != self).astype(self.dtype)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self.op.Equal(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ~self.op.Equal(self, other)

    def __neg__(self) -> Tensor:
        return self.op.Neg(self)

    def __abs__(self) -> Tensor:
        return self.op.Abs(self)

    def __invert__(self) -> Tensor:
        return self.op.Not(self) if self.dtype == BOOL else self.op.BitwiseNot(self)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        raise Error(f"{self.name} has no content until the model runs, so it is neither true nor false. Use op.Where.")

    def __iter__(self) -> Iterator[Tensor]:
        raise Error(
            f"{self.name} is one tensor, and cannot be unpacked. For an operator's other outputs pass outputs=."
        )

    def __repr__(self) -> str:
        return f"<{self.value}>"

    def __getitem__(self, index: Any) -> Tensor:
        """NumPy's basic indexing, and at most one array or tensor of indices."""
        items = list(index) if isinstance(index, tuple) else [index]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        picks = [item for item in items if item is not None and item is not ... and not isinstance(item, slice)]
        several = len(picks) > 1 and not all(isinstance(item, int | np.integer) for item in picks)
        if spare < 0 or several or sum(item is ... for item in items) > 1:
            raise Error(f"Cannot index {self.value} by {index!r}. Use slices and integers, or one array of indices.")
        if any((item.dtype if isinstance(item, Tensor) else np.asarray(item).dtype) == BOOL for item in picks):
            raise Error(f"Cannot index {self.value} by a mask, since the shape would depend on it. Use op.Where.")
        result, axis = self, 0
        for item in items:
            if item is ...:
                axis += spare
            elif item is None:
                result, axis = self.op.Unsqueeze(result, [axis]), axis + 1
            elif isinstance(item, slice):
                result, axis = result._slice(axis, item), axis + 1
            else:
                size = result.shape[axis]
                if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                    raise Error(f"The index {item} is outside an axis of size {size} in {self.value}.")
                picked = self.op.Gather(result, item, axis=axis)
                result, axis = picked, axis + picked.ndim - result.ndim + 1
        return result

    def _slice(self, axis: int, item: slice) -> Tensor:
        if item.start is None and item.stop is None and item.step is None:
            return self
        step = 1 if item.step is None else item.step
        first, last = (0, _FAR) if step > 0 else (_FAR, -_FAR)
        start, stop = first if item.start is None else item.start, last if item.stop is None else item.stop
        bounds = [end.astype("int64").reshape(1) if isinstance(end, Tensor) else [end] for end in (start, stop)]
        return self.op.Slice(self, *bounds, [axis], [step])

    def astype(self, dtype: Any) -> Tensor:
        return self if as_dtype(dtype) == self.dtype else self.op.Cast(self, to=as_dtype(dtype))

    def reshape(self, *shape: Any) -> Tensor:
        """As ONNX's Reshape: -1 takes what is left, and 0 keeps the size of that axis."""
        sizes = _several(shape)
        if not all(isinstance(size, int | np.integer | Size) for size in sizes):
            raise Error(f"Cannot reshape {self.value} to {sizes}. Write 0 to keep a symbolic size, or -1 to infer it.")
        empty = 0 in self.value.shape and -1 not in sizes
        return self.op.Reshape(self, as_shape(sizes), allowzero=1 if empty else None)

    def transpose(self, *axes: Any) -> Tensor:
        order = _several(axes) or range(self.ndim)[::-1]
        return (
            self.op.Transpose(self, perm=[axis + self.ndim if axis < 0 else axis for axis in order]) if order else self
        )

    def swapaxes(self, first: int, second: int) -> Tensor:
        if not all(-self.ndim <= axis < self.ndim for axis in (first, second)):
            raise Error(f"Cannot swap the axes {first} and {second} of {self.value}.")
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMin", axis, keepdims)

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Tensor:
        axes = None if axis is None else _several([axis])
        if axes == []:
            return self
        if self.builder.graph.opset < (13 if op == "ReduceSum" else 18):
            return self.builder.call(op, self, axes=axes, keepdims=keepdims)
        return self.builder.call(op, self, axes, keepdims=keepdims)
