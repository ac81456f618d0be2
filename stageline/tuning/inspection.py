"""What an ONNX file takes, gives and holds, and whether it can be trained."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from stageline.builder.builder import Builder
from stageline.builder.tensor import Tensor
from stageline.compiler.optimizers import SGD
from stageline.compiler.samples import sample_shapes
from stageline.compiler.source import Source
from stageline.ir import protos
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.ir.graph import Shape, Value
from stageline.runtime.feeds import check_shapes
from stageline.runtime.session import Session
from stageline.tuning.globs import aliases
from stageline.tuning.losses import LOSS, with_loss


@dataclass(frozen=True)
class Inspection:
    opsets: dict[str, int]
    inputs: list[Value]
    outputs: list[Value]
    operators: dict[str, int]
    weights: list[Value]
    aliases: dict[str, list[str]]
    shapes: dict[str, Shape]  # that training was tried with
    obstacle: str | None  # why it cannot be trained


def inspect(path: PathLike, shapes: Mapping[str, Sequence[int]] | None = None) -> Inspection:
    source = Source(path)
    graph, sample = source.skeleton.graph, sample_shapes(source, shapes)
    check_shapes(sample, source.feeds)
    return Inspection(
        opsets={entry.domain or "ai.onnx": entry.version for entry in source.skeleton.opset_import},
        inputs=list(source.feeds.values()),
        outputs=[protos.typed_value(value.name, value.type) for value in graph.output],
        operators=dict(Counter(map(protos.full_name, protos.all_nodes(graph.node))).most_common()),
        weights=list(source.weights.values()),
        aliases=aliases(source),
        shapes=sample,
        obstacle=_obstacle(path, source, sample),
    )


def _obstacle(path: PathLike, source: Source, shapes: Mapping[str, Shape]) -> str | None:
    """Compiles a training step, for the model's own loss or else for one that reads every float output."""
    floats = [name for name in source.outputs if is_float(source.declared_types[name])]
    if not floats and LOSS not in source.names:
        return "No output is a float, so none has a gradient. Attach the loss to an earlier tensor."

    def total(b: Builder, tensors: Mapping[str, Tensor]) -> Tensor:
        return b.op.Sum(*(tensors[name].astype("float32").sum() for name in floats))

    try:
        model: onnx.ModelProto | PathLike = path if LOSS in source.names else with_loss(path, total)
        with Session(model, loss=LOSS, optimizer=SGD(), outputs=[LOSS], backend="onnxruntime") as session:
            session.passes(shapes)
    except Error as error:
        return str(error)
    return None
