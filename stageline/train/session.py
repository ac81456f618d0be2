"""The session that users open: the runtime's, with methods for whole data sets."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stageline.export.training.folder import export_training, read_manifest
from stageline.export.training.returning import State, read_state
from stageline.export.training.settings import SKIPPED, STEP
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path
from stageline.runtime.interrupts import cleaning_up_first
from stageline.runtime.outputs import read_modes
from stageline.runtime.runner import Runner
from stageline.runtime.session import BareSession
from stageline.train import scoring
from stageline.train.batches import Data, fixed_size
from stageline.train.callbacks import Callback
from stageline.train.fitting import Fit, Watching, run_fit
from stageline.train.micro_batches import Updater
from stageline.train.run_folder import RunFolder
from stageline.train.trainer import Periods

_BATCH_SIZE = 32


class Session(BareSession):
    """Trains a model, or without an optimizer serves it. docs/api.md describes each argument."""

    def fit(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        validation: Any = None,
        callbacks: Sequence[Callback | Callable[..., Any]] = (),
        checkpoints: PathLike | None = None,
        resume: bool = False,
        progress: bool = True,
        steps_per_save: int | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        monitor: str = "loss",
        tensorboard: bool = False,
        wandb: str | None = None,
    ) -> list[dict[str, Any]]:
        """Trains on a whole data set, and returns each epoch's logs. docs/layers.md describes each argument."""
        if not isinstance(callbacks, Sequence) or not all(callable(x) or isinstance(x, Callback) for x in callbacks):
            raise Error(f"callbacks must be a list of functions or of sl.Callback, not {callbacks!r}.")
        if checkpoints is None and (resume or steps_per_save or tensorboard or wandb):
            raise Error(f"To {'resume' if resume else 'save or to log'}, name the folder of the checkpoints.")
        task = self._fit_task(data, epochs, steps, batch_size, shuffle, drop_last, validation)
        every = [] if steps_per_save is None else [whole_number("steps_per_save", steps_per_save)]
        with ExitStack() as stack:
            folder = None if checkpoints is None else stack.enter_context(closing(RunFolder(checkpoints)))
            latest = folder.latest() if folder else None
            if latest and not resume:
                raise Error(
                    f"{checkpoints} already holds a run. Continue it with resume=True, or choose another folder."
                )
            watching = Watching(progress, patience, keep_best, monitor, tensorboard, wandb)
            periods = Periods(every, save_each_epoch=True)
            run_fit(task, folder, periods, callbacks, watching, latest, signals=cleaning_up_first)
        return task.history

    def _fit_task(
        self,
        data: Any,
        epochs: int | None,
        steps: int | None,
        batch_size: int | None,
        shuffle: bool = True,
        drop_last: bool = False,
        validation: Any = None,
    ) -> Fit:
        """Every mistake in the arguments shows here, before any weight changes."""
        with self._in_use():
            if not self._shared.optimizer:
                raise Error("fit needs a session with a loss and an optimizer.")
            runner = self._runner(self._scalars(), training=True, totals=True)
        steps = None if steps is None else whole_number("steps", steps)
        epochs = None if epochs is None and steps else whole_number("epochs", 1 if epochs is None else epochs)
        examples, size = self._data(data), self._batch_size(batch_size, runner, self._accumulation)
        validate, repeats = None, examples.repeats
        if validation is not None:
            validate = functools.partial(self._validate, validation, runner, size)
            self._data(validation).length(runner.feeds, size)
            repeats &= self._data(validation).repeats
        if (epochs or 1) > 1 and not repeats:
            raise Error("An iterator can be read only once. For several epochs give a list, a DataLoader or arrays.")
        updater = Updater(runner, size, self._accumulation, examples.whole)
        return Fit(self, updater, examples, shuffle, drop_last, epochs, steps, validate)

    def _validate(self, data: Any, training: Runner, size: int) -> dict[str, float]:
        """A micro-batch at a time, unless the loss is one of whole batches."""
        return self.evaluate(data, batch_size=size if training.mixes_batches else -(-size // self._accumulation))

    def evaluate(self, data: Any, *, batch_size: int | None = None) -> dict[str, float]:
        """The loss and the scalar outputs in inference, as if the whole data set were one batch."""
        with self._in_use():
            runner = self._runner(self._scalars(), totals=True)
        return scoring.evaluate(self, runner, self._data(data), self._batch_size(batch_size, runner))

    def predict(
        self, data: Any, *, batch_size: int | None = None, outputs: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Tensors in inference, with a row for each example. By default, the outputs that are not declared scalars."""
        with self._in_use():
            names = list(read_modes(outputs, self._source, 1, False)) if outputs is not None else self._tensors()
            runner = self._runner(names)
        size = self._batch_size(batch_size, runner)
        return scoring.predict(self, runner, self._data(data), size, chosen=outputs is not None)

    def export_training(self, folder: PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Writes one update as standard ONNX, to go on from where the session is.

        `shapes` are those of some feeds, for a model that runs only at certain sizes. Dynamic axes stay so if they can.
        """
        self._export_training(as_path(folder), shapes)

    def _export_training(
        self,
        folder: Path,
        shapes: Mapping[str, Sequence[int]] | None,
        predicted: Sequence[str] = (),
        notes: Mapping[str, Any] | None = None,
        beside: Mapping[str, bytes] | None = None,
    ) -> list[str]:
        """Returns the names of the weights that the step changes."""
        if not self._shared.optimizer:
            raise Error("export_training needs a session with a loss and an optimizer.")
        request = self._main.request
        outputs = list(dict.fromkeys([str(self._loss), *request.outputs]))
        request = replace(request, outputs=outputs, optimizer=self._shared.optimizer)
        predicted = predicted or self._tensors(or_scalars=True)
        with self._reading("export_training"):
            now = self._snapshot(shapes)
            self._world.alone(lambda: export_training(request, predicted, now, folder, notes or {}, beside or {}))
        return [name for name in read_manifest(folder)["state"] if name in self._source.weights]

    def load_state(self, state: State) -> None:
        """Goes on from the state of an exported training step: a dict of arrays, or a safetensors file."""
        arrays = dict(read_state(state))
        numbers = {name: _count(name, arrays.pop(name)) for name in (STEP, SKIPPED) if name in arrays}
        with self._in_use():
            self._parameters.load(self._shared.optimizer, arrays)
            progress = self._shared.progress
            progress.step = numbers.get(STEP, progress.step)
            progress.skipped = min(numbers.get(SKIPPED, progress.skipped), progress.step)

    def _scalars(self) -> list[str]:
        """The loss, and the outputs that may be scalars."""
        shapes = self._source.declared_shapes
        names = [*filter(None, [self._loss]), *(name for name in self._main.request.outputs if not shapes.get(name))]
        if not names:
            raise Error("The model has no scalar output to evaluate. Attach a loss and metrics with sl.with_loss.")
        return list(dict.fromkeys(names))

    def _tensors(self, or_scalars: bool = False) -> list[str]:
        candidates = (self._main.request.outputs, self._source.outputs)
        found = (
            [x for x in each if x != self._loss and self._source.declared_shapes.get(x) != ()] for each in candidates
        )
        if not (names := next(filter(None, found), self._source.outputs if or_scalars else None)):
            raise Error("The model's outputs are all scalars. Name the tensors to predict in `outputs`.")
        return names

    def _runner(self, outputs: list[str], training: bool = False, totals: bool = False) -> Runner:
        key, loss = (tuple(outputs), training, totals), self._loss if training else None
        if key not in self._others:
            request = replace(self._main.request, outputs=outputs, gradients=[], loss=loss, totals=totals)
            self._others[key] = Runner(self._shared, request)
        return self._others[key]

    def _data(self, given: Any) -> Data:
        return Data(given, self._source.feeds)

    def _batch_size(self, given: int | None, runner: Runner, micro_batches: int = 1) -> int:
        usual = (fixed_size(runner.feeds) or -(-_BATCH_SIZE // micro_batches)) * micro_batches
        return usual if given is None else whole_number("batch_size", given)


def _count(name: str, content: Any) -> int:
    """Averaging states makes floats of their counts."""
    number = np.squeeze(content).tolist()
    return whole_number(name, int(number) if isinstance(number, float) and number.is_integer() else number, least=0)
