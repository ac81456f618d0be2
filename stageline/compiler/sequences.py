"""ONNX's sequences. Where their lengths are known at import, they are just lists of tensors."""

from typing import Any

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.ir.errors import Error

# A rule takes `known`, which gives a tensor's content, and then the node's inputs and attributes.
rule = SEQUENCES = Rules()


def _position(known: Any, position: Tensor, least: int, most: int) -> int:
    index = known(position).item()
    if not least <= index <= most:
        raise Error(f"The position {index} is outside the sequence, which takes {least} to {most}.")
    return index


@rule("SequenceEmpty", "SequenceConstruct")
def construct(known: Any, *items: Tensor, **_: Any) -> list[Tensor]:
    return list(items)


@rule("SequenceAt")
def at(known: Any, items: list[Tensor], position: Tensor) -> Tensor:
    return items[_position(known, position, -len(items), len(items) - 1)]


@rule("SequenceInsert")
def insert(known: Any, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(items) if position is None else _position(known, position, -len(items), len(items))
    return [*items[:index], item, *items[index:]]


@rule("SequenceErase")
def erase(known: Any, items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    index = -1 if position is None else _position(known, position, -len(items), len(items) - 1)
    return [*items[:index], *items[index:][1:]]


@rule("SequenceLength")
def length(known: Any, items: list[Tensor]) -> int:
    return len(items)


@rule("SplitToSequence")
def split(known: Any, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    given, total = 1 if sizes is None else known(sizes).tolist(), x.shape[axis]
    if isinstance(given, int):
        if given < 1:
            raise Error(f"Cannot split {x.name} into parts of {given}.")
        given = [min(given, total - start) for start in range(0, total, given)]
    parts = x.builder.emit("Split", [x, given], {"axis": axis}) if given else ()
    return [part if keepdims or sizes is not None else x.op.Squeeze(part, [axis]) for part in parts]


@rule("ConcatFromSequence")
def concat(known: Any, items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    if not items:
        raise Error("Cannot concatenate an empty sequence.")
    op = items[0].op
    return op.Concat(*(op.Unsqueeze(item, [axis]) if new_axis else item for item in items), axis=axis)
