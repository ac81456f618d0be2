"""The scores that a model's losses take for logits, where only data can show that they are not probabilities."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.dtypes import is_float

_MOVES = ("Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Operators whose result may be negative wherever an input may.
_SIGNED = (
    *_MOVES,
    *("Gather", "Slice", "Split", "Concat", "Expand", "Dropout", "Resize", "Pad"),
    *("Add", "Sub", "Sum", "Neg", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"),
    *("ReduceMean", "ReduceSum", "AveragePool", "GlobalAveragePool", "BatchNormalization", "LayerNormalization"),
)
_TOLERANCE = 0.02  # of a sum, which may have been rounded to a half float or quantised
_FEWEST = 8  # logits that would hardly all lie between 0 and 1 by chance
_ADVICE = (
    "Give the loss the model's logits. If it is one that sl.with_loss attached, "
    "say probabilities=True, or --probabilities to `stageline train`."
)


@dataclass(frozen=True)
class Scores:
    name: str
    origin: str  # the tensor that they were rearranged from
    reader: str  # a result of the loss's node
    axis: int | None  # of the classes; None for a binary loss

    def warning(self, content: np.ndarray) -> str | None:
        """If the content looks like probabilities."""
        if content.dtype.hasobject or not content.size or not 0 <= content.min() <= content.max() <= 1 + _TOLERANCE:
            return None
        if self.axis is None:
            alike = content.size >= _FEWEST and content.min() < content.max()
            said = "all lie between 0 and 1, like probabilities, and the loss puts them through a second sigmoid"
        else:
            sums = content.sum(self.axis)
            sums = sums[sums != 0]  # rows of padding
            alike = bool(sums.size and abs(sums - 1).max() <= _TOLERANCE)
            said = "sum to 1, like probabilities, and the loss puts them through a second softmax"
        return f"On this data the scores {self.origin!r} {said}. {_ADVICE}" if alike else None


def doubtful_scores(source: Source) -> list[Scores]:
    """All but those that a layer with negative weights, or a logarithm, makes."""
    makers = {name: node for node in source.nodes for name in node.output}
    stored, found = {**source.constants, **source.initial}, []
    for node, axis in _losses(source.nodes, makers):
        if node.input and not _may_be_negative(name := node.input[0], makers, stored):
            origin = name
            while origin in makers and makers[origin].op_type in _MOVES and origin not in source.outputs:
                origin = makers[origin].input[0]
            found.append(Scores(name, origin, node.output[0], axis))
    fed = protos.fed_names(source.nodes, source.feeds) if found else ()
    return [scores for scores in found if scores.name in fed]


def _losses(
    nodes: Iterable[onnx.NodeProto], makers: Mapping[str, onnx.NodeProto]
) -> Iterator[tuple[onnx.NodeProto, int | None]]:
    """The nodes whose first input is logits, each with the axis of the classes."""
    for node in nodes:
        op = protos.full_name(node)
        if op == "SoftmaxCrossEntropyLoss":
            yield node, 1
        elif op == "LogSoftmax":
            yield node, next((x.i for x in node.attribute if x.name == "axis"), -1)
        elif op == "Sub" and len(node.input) == 2 and all(name in makers for name in node.input):
            first, second = (makers[name] for name in node.input)
            if (first.op_type, second.op_type) == ("Softplus", "Mul") and first.input[:1] == second.input[:1]:
                yield first, None  # softplus(x) - x * labels


def _may_be_negative(name: str, makers: Mapping[str, onnx.NodeProto], stored: Mapping[str, np.ndarray]) -> bool:
    pending, seen = [name], {name}
    for each in pending:
        if (array := stored.get(each)) is not None and is_float(array.dtype) and array.size > 1 and array.min() < 0:
            return True
        node = makers.get(each, onnx.NodeProto())
        if node.op_type in ("Log", "LogSoftmax"):
            return True
        # A factor that is computed may be the one that normalises.
        fixed = [x for x in node.input if x in stored or (x in makers and makers[x].op_type == "Constant")]
        if node.op_type in _SIGNED or (node.op_type in ("Mul", "Div") and fixed):
            pending += [x for x in node.input if x not in seen]
            seen.update(node.input)
    return False
