"""What an ONNX file takes, gives and holds, and whether it can be trained."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stageline.builder.builder import Builder
from stageline.compiler.feed_values import NoFeeds
from stageline.compiler.samples import other_shapes, sample_feeds, sample_shapes
from stageline.compiler.training.optimizers import SGD
from stageline.frontend.attaching.losses import LOSS, float_outputs, with_loss
from stageline.frontend.source import Model, Source
from stageline.ir import protos
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Shape, Value
from stageline.ops.tensor import Tensor
from stageline.runtime.dry_run import padding_verdict
from stageline.runtime.feeds import check_shapes
from stageline.train.batches import fixed_size
from stageline.train.predicting import paired
from stageline.train.session import Session

_NO_SUCH_OPERATOR = "is not a registered function/op"  # ONNX Runtime's words, at any size


@dataclass(frozen=True)
class Inspection:
    opsets: dict[str, int]
    inputs: list[Value]
    outputs: list[Value]
    operators: dict[str, int]
    weights: list[Value]
    fixed: list[Value]  # stored like weights, but taken for constants
    aliases: dict[str, list[str]]
    remarks: list[str]  # what was repaired, and what could not be
    shapes: dict[str, Shape]  # that training was tried with
    obstacle: str | None  # why it cannot be trained at those shapes
    undecided: bool = False  # whether that may only be because sizes were guessed wrongly
    padding: str = ""  # whether inference skips it, and if not why


def inspect(source: Source, shapes: Mapping[str, Sequence[int]], arrays: Mapping[str, np.ndarray]) -> Inspection:
    """Training is tried with the `shapes`, and with those of a batch from the `arrays`."""
    taken = {name: array.shape for name, array in one_batch(source, arrays).items()}
    graph, given = source.skeleton.graph, {**shapes, **taken}
    check_shapes(sample_shapes(source, given), source.feeds)
    sample, obstacle, undecided = _verdict(source, given)
    findings = source.findings
    fixed = {*findings.fixed, *findings.unlikely, *findings.offered}
    stored = [weight for name, weight in source.weights.items() if name not in source.statistics]
    return Inspection(
        opsets={entry.domain or "ai.onnx": entry.version for entry in source.skeleton.opset_import},
        inputs=list(source.feeds.values()),
        outputs=[protos.typed_value(value.name, value.type) for value in graph.output],
        operators=dict(Counter(map(protos.full_name, protos.all_nodes(graph.node))).most_common()),
        weights=[weight for weight in stored if weight.name not in fixed],
        fixed=[weight for weight in stored if weight.name in fixed],
        aliases=source.aliases,
        remarks=[*source.notes, *source.warnings, *findings.doubts()],
        shapes=sample,
        obstacle=obstacle,
        undecided=undecided,
        padding=_padding(source, sample),
    )


def _padding(source: Source, shapes: Mapping[str, Shape]) -> str:
    with suppress(Error), warnings.catch_warnings(action="ignore"):
        return padding_verdict(source, shapes)
    return ""


def one_batch(source: Source, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    fed = {name: array for name, array in paired(arrays, source.feeds).items() if name in source.feeds}
    if arrays and not fed:
        raise Error(f"The data has {listed(arrays)}, but the model's inputs are {listed(source.feeds) or 'none'}.")
    for name in (name for name, array in fed.items() if array.shape[:1] == (0,)):
        raise Error(f"The data for {name!r} has no examples.")
    size = fixed_size(source.feeds) or 2
    return {name: array[:size] if array.ndim else array for name, array in fed.items()}


def with_some_loss(source: Source) -> Model:
    """The model with its own loss, or else with one that reads every float output."""
    floats = float_outputs(source)
    if not floats and LOSS not in source.names:
        raise Error("No output is a float, so none has a gradient. Attach the loss to an earlier tensor.")

    def total(b: Builder, tensors: Mapping[str, Tensor]) -> Tensor:
        """Uneven, since the plain sum of a softmax or of a norm's output is constant."""
        flat = [tensors[name].astype("float64").reshape(-1) for name in floats]
        return b.op.Sum(
            *((x * b.op.Sin(b.op.Range(0, b.op.Size(x), 1).astype("float64") ** 2.0 + 1)).sum() for x in flat)
        )

    return source.copy() if LOSS in source.names else with_loss(source.copy(), total)


def _verdict(source: Source, given: Mapping[str, Sequence[int]]) -> tuple[dict[str, Shape], str | None, bool]:
    """The shapes, the obstacle, and whether it is undecided. Guessed sizes count only if the model runs at them."""
    first = sample_shapes(source, given)
    obstacle = _obstacle(source, first)
    if not obstacle or not (others := list(other_shapes(source, given))):
        return first, obstacle, False
    failures = set()
    with suppress(Error), Session(source.copy(), backend="onnxruntime") as session:
        for shapes in (first, *others):
            try:
                session.run(sample_feeds(source, shapes))
            except Error as error:
                if _NO_SUCH_OPERATOR in str(error):
                    return shapes, str(error), False
                failures.add(str(error))
            else:
                return shapes, obstacle if shapes is first else _obstacle(source, shapes), False
    return first, obstacle, len(failures) > 1  # an error that no size changes is not the fault of the guesses


def _obstacle(source: Source, shapes: Mapping[str, Shape]) -> str | None:
    """Compiles a training step. A feed that decides a shape gets a sample value."""
    try:
        with warnings.catch_warnings(action="ignore"):
            session = Session(with_some_loss(source), loss=LOSS, optimizer=SGD(), outputs=[LOSS], backend="onnxruntime")
        with session:
            try:
                session.passes(shapes)
            except NoFeeds:
                session.run(sample_feeds(source, shapes))
    except Error as error:
        return str(error)
    return None
