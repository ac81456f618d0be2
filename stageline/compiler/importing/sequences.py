"""ONNX's sequences. Where their lengths are known at import, they are just lists of tensors."""

from typing import Any

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.ir.errors import Error
from stageline.ir.limits import MOST_TRIPS
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

# A rule takes `known`, which gives a tensor's content or None, and then the node's inputs and attributes.
rule = SEQUENCES = Rules()


def as_tensor(b: Emitter, x: Tensor | list[Tensor]) -> Tensor:
    """A list as an opaque value."""
    if isinstance(x, Tensor):
        return x
    return b.op.SequenceConstruct(*x) if x else b.op.SequenceEmpty()


def as_list(x: Any) -> Any:
    """An empty sequence is opaque at first, since a list would lose its type."""
    return [] if isinstance(x, Tensor) and x.value.producer and x.value.producer.op == "SequenceEmpty" else x


def _position(known: Any, position: Tensor | None, default: int, least: int, most: int) -> int | None:
    index = np.array(default) if position is None else known(position)
    if index is not None and not least <= index.item() <= most:
        raise Error(f"The position {index.item()} is outside the sequence, which takes {least} to {most}.")
    return None if index is None else index.item()


@rule("SequenceConstruct")
def construct(known: Any, *items: Tensor) -> list[Tensor]:
    return list(items)


@rule("SequenceAt")
def at(known: Any, items: list[Tensor], position: Tensor) -> Tensor | None:
    index = _position(known, position, 0, -len(items), len(items) - 1)
    return None if index is None else items[index]


@rule("SequenceInsert")
def insert(known: Any, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor] | None:
    index = _position(known, position, len(items), -len(items), len(items))
    return None if index is None else [*items[:index], item, *items[index:]]


@rule("SequenceErase")
def erase(known: Any, items: list[Tensor], position: Tensor | None = None) -> list[Tensor] | None:
    index = _position(known, position, -1, -len(items), len(items) - 1)
    return None if index is None or len(items) == 1 else [*items[:index], *items[index:][1:]]


@rule("SequenceLength")
def length(known: Any, items: list[Tensor]) -> int:
    return len(items)


@rule("SplitToSequence")
def split(known: Any, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if (content := np.array(1) if sizes is None else known(sizes)) is None or not x.shape[axis]:
        return None
    given, total = content.tolist(), x.shape[axis]
    if isinstance(given, int):
        if given < 1:
            raise Error(f"Cannot split {x.name} into parts of {given}.")
        if total > given * MOST_TRIPS:  # ONNX Runtime splits it
            return None
        given = [min(given, total - start) for start in range(0, total, given)]
    parts = x.builder.emit("Split", [x, given], {"axis": axis})
    return [part if keepdims or sizes is not None else x.op.Squeeze(part, [axis]) for part in parts]


@rule("ConcatFromSequence")
def concat(known: Any, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    if not items:
        raise Error("Cannot concatenate an empty sequence.")
    op = items[0].op
    return op.Concat(*(op.Unsqueeze(item, [axis]) if new_axis else item for item in items), axis=axis)
