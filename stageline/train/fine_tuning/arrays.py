"""From an ONNX file and arrays to the tuned file."""

from collections.abc import Callable, Collection
from typing import Any

import onnx

from stageline.data.datasets import Arrays
from stageline.export.model import with_own_head
from stageline.frontend.attaching.feeding import self_fed
from stageline.frontend.attaching.lora import with_lora
from stageline.frontend.attaching.losses import KINDS, LOSS, with_loss
from stageline.frontend.source import Source
from stageline.ir.errors import Error, unknown
from stageline.ir.files import PathLike
from stageline.train.batches import Data
from stageline.train.fine_tuning.resuming import origin_of
from stageline.train.fine_tuning.settings import FineTuningSettings
from stageline.train.fine_tuning.training import Tuning, tune
from stageline.train.predicting import paired


def fine_tune(
    source: Source,
    arrays: Arrays,
    output: PathLike,
    s: FineTuningSettings,
    validation: Arrays,
    say: Callable[[str], object],
) -> list[float]:
    """Trains, writes `output`, and returns the loss of each update. It takes the weights out of the source."""
    files = source.files
    source, loss = prepared(source, s)
    outputs = with_own_head(source)
    source = self_fed(source, arrays)
    feeds = source.feeds_for([loss])
    arrays, validation = paired(arrays, feeds), paired(validation, feeds)
    columns, _ = Data(arrays, feeds).columns(arrays, feeds)
    tuning = Tuning(
        source,
        [loss, *s.metric],
        columns,
        validation or None,
        origin=lambda: origin_of(files, columns, validation, s),
        write=lambda session, curves: session.export(output, outputs),
    )
    return tune(tuning, output, s, say)


def prepared(source: Source, s: FineTuningSettings) -> tuple[Source, str]:
    """The model with all that the settings attach, and the name of its loss."""
    names = source.names
    loss = s.loss or (LOSS if LOSS in names else KINDS[0])
    if loss not in KINDS:
        _check_own_loss(loss, names, s)
    source = adapted(source, s)
    if loss not in KINDS:
        return source, loss
    options: Any = {"output": s.scores, "labels": s.labels, "axis": s.class_axis, "probabilities": s.probabilities}
    metrics = [name for name in s.metric if name not in names]
    return after(source, with_loss(source, loss, metrics=metrics, **options)), LOSS


def adapted(source: Source, s: FineTuningSettings) -> Source:
    if not s.lora:
        return source
    return after(source, with_lora(source, s.lora, rank=s.lora_rank, alpha=s.lora_alpha, seed=s.seed))


def after(before: Source, changed: onnx.ModelProto) -> Source:
    """The changed model has its own copy of the weights, so the earlier one is let go."""
    before.initial.clear()
    return Source(changed)


def _check_own_loss(loss: str, names: Collection[str], s: FineTuningSettings) -> None:
    if loss not in names:
        raise unknown("loss or tensor", loss, [*KINDS, *names])
    usual = FineTuningSettings()
    if (s.scores, s.labels, s.class_axis) != (usual.scores, usual.labels, usual.class_axis):
        raise Error(f"--scores, --labels and --class-axis are for built-in losses, and {loss!r} is the model's own.")
    if s.probabilities:
        raise Error(f"--probabilities is for built-in losses, and {loss!r} is the model's own.")
