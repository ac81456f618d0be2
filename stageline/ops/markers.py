"""Operators that compute nothing: they mark a tensor, move it between devices, or store it in a variable."""

from collections.abc import Iterable
from typing import Any

from stageline.ir.dtypes import widened
from stageline.ir.errors import Error
from stageline.ir.graph import Node, Value
from stageline.ir.operators import (
    ACCUMULATE,
    ASSIGN,
    CHECKPOINT,
    DETACH,
    EXCHANGE,
    MOVE,
    STORE,
    TAP,
    WITH_GRADIENT,
    stretches,
)
from stageline.ir.parts import Parts, Sharing, Split, local_shape
from stageline.ops.axes import Axis, all_but, mapped
from stageline.ops.elementwise import elementwise, flat
from stageline.ops.helpers import full
from stageline.ops.tables import CUSTOM_GRADIENTS, Types, axes_of, definition, gradient, signature
from stageline.ops.tensor import Tensor


@signature(DETACH)
def detach_signature(x: Value) -> Types:
    """An identity that no gradient passes through."""
    return [(x.dtype, x.shape)]


@signature(CHECKPOINT)
def checkpoint_signature(x: Value) -> Types:
    """An identity whose result a recomputing stage keeps."""
    return [(x.dtype, x.shape)]


@signature(TAP)
def tap_signature(x: Value, *, of: str) -> Types:
    """An identity that simplifying leaves alone, so that this very tensor can be kept, or its gradient fetched."""
    return [(x.dtype, x.shape)]


@definition(TAP, DETACH, CHECKPOINT)
def identity(x: Tensor, **_: Any) -> Tensor:
    return x


elementwise(DETACH, flat)
elementwise(TAP, lambda dy, y, x, of: dy)


@signature(WITH_GRADIENT)
def with_gradient_signature(*inputs: Any, of: str, results: int, attributes: Any) -> Types:
    """An identity of its first inputs, the results of the operator `of`. A user's rule gives the others' gradients."""
    return [(x.dtype, x.shape) for x in inputs[:results]]


@definition(WITH_GRADIENT)
def results_alone(*inputs: Tensor, results: int, **_: Any) -> tuple[Tensor, ...]:
    return inputs[:results]


@gradient(WITH_GRADIENT)
def registered_gradient(dy: Any, y: Any, *tensors: Any, of: str, results: int, attributes: Any) -> list[Tensor | None]:
    inputs = tensors[results:]
    if results > 1:
        dy, y = tuple(full(each, 0) if d is None else d for d, each in zip(dy, y, strict=True)), tuple(y)
    try:
        given = CUSTOM_GRADIENTS[of](dy, y, *inputs, **dict(attributes))
    except TypeError as error:
        raise Error(f"The gradient of {of} cannot take this node's inputs and attributes: {error}") from error
    given = given if isinstance(given, tuple | list) else [given]
    if len(given) > len(inputs):
        raise Error(f"The gradient of {of} gave {len(given)} results for {len(inputs)} inputs.")
    for dx, x in zip(given, inputs, strict=False):
        fits = isinstance(dx, Tensor) and x is not None and dx.dtype == x.dtype
        if dx is not None and not (fits and (stretches(x.shape, dx.shape) or stretches(dx.shape, x.shape))):
            raise Error(f"The gradient of {of} gave {dx!r} for the input {x!r}. It must have that type and shape.")
    return [*[None] * results, *given]


@signature(EXCHANGE)
def exchange_signature(x: Value, *, axis: int, shards: int, source: Sharing, target: Sharing) -> Types:
    """The same tensor, shared in another way along one axis of the mesh. All shards along that axis take part."""
    whole = local_shape(x.shape, Split(source.dim, 0, source.size)) if isinstance(source, Split) else x.shape
    return [(x.dtype, local_shape(whole, target))]


@axes_of(EXCHANGE)
def exchange_axes(node: Node, x: Value, *, source: Sharing, target: Sharing, **_: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x, *(each.dim for each in (source, target) if isinstance(each, Split))))


@signature(MOVE)
def move_signature(x: Value, *, to: tuple[int, ...], source: Parts, target: Parts) -> Types:
    """The same tensor on another mesh, `to`. No program runs it: it says what a message between the two must do."""
    return [(x.dtype, target.shape)]


@signature(ASSIGN, ACCUMULATE)
def assign_signature(target: Value, x: Value, *, overwrites: int = 0) -> Types:
    """Assign overwrites a variable, after every earlier node has read it.

    Accumulate adds to one, or to a view of one, which nothing reads in the same phase.
    If it `overwrites`, it takes what was there for zeros.
    """
    assert target.dtype in (x.dtype, widened(x.dtype)) and target.shape == x.shape, (target, x)
    return []


def adds(node: Node) -> bool:
    """Whether it adds to what a variable holds."""
    return node.op == ACCUMULATE and not node.attrs.get("overwrites")


@signature(STORE)
def store_signature(target: Value, indices: Value, rows: Value) -> Types:
    """Assigns target[indices[0, i]] = rows[i]."""
    assert (target.dtype, (indices.size, *target.shape[1:])) == (rows.dtype, rows.shape), (target, rows)
    return []
