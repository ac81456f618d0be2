"""The session: a model, its weights, and the plans that run it."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
import onnx

from stageline.backends import BACKENDS, choose_backend
from stageline.compiler import updates
from stageline.compiler.importer import NeedsValues
from stageline.compiler.optimizers import Optimizer, matching
from stageline.compiler.passes import compile_plan
from stageline.compiler.plan import KEY, NORM, Plan, Request
from stageline.compiler.schedules import SCHEDULES
from stageline.compiler.source import Source
from stageline.ir import attachments, protos
from stageline.ir.dtypes import widened
from stageline.ir.errors import Error, as_names, listed, unknown, whole_number
from stageline.ir.files import PathLike
from stageline.ir.graph import Shape
from stageline.runtime import feeds as checks
from stageline.runtime.checkpoint import Progress, read_checkpoint, save_checkpoint
from stageline.runtime.export import export_model
from stageline.runtime.outputs import Mode, Outputs, read_modes, tensor_of
from stageline.runtime.pipeline import Pipeline
from stageline.runtime.plans import Plans
from stageline.runtime.report import Report, make_report
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Streams

_REDUCTIONS = ("weighted", "mean", "sum")


class Session:
    """Trains a model, or without an optimizer serves it. docs/api.md describes each argument."""

    def __init__(
        self,
        model: onnx.ModelProto | PathLike,
        *,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
        reduction: str | None = None,
        outputs: str | Iterable[str] | Mapping[str, Mode] | None = None,
        trainable: str | Iterable[str] | None = None,
        devices: int | None = None,
        accumulation: int = 1,
        batches_per_step: int = 1,
        schedule: str = "1f1b",
        recompute: bool = False,
        backend: str = "native",
        seed: int = 0,
    ) -> None:
        self._accumulation = whole_number("accumulation", accumulation)
        self._updates = whole_number("batches_per_step", batches_per_step)
        self._progress = Progress(seed=whole_number("seed", seed, least=0))
        if schedule not in list(SCHEDULES):
            raise unknown("schedule", schedule, SCHEDULES)
        if reduction not in (None, *_REDUCTIONS):
            raise unknown("reduction", reduction, _REDUCTIONS)
        source = self._source = Source(model)
        _check_training(source, loss, optimizer)
        self._optimizer = optimizer
        self._modes = read_modes(outputs, source, self._count, training=optimizer is not None)
        self._backend = choose_backend(backend)
        tensors = {name: tensor_of(name, source) for name in self._modes}
        request = Request(
            source,
            shapes={},
            outputs=[name for name, tensor in tensors.items() if name == tensor],
            gradients=[tensor for name, tensor in tensors.items() if name != tensor],
            lowering=BACKENDS[self._backend].lowering,
            micro_batches=self._accumulation if optimizer else self._count,
            devices=None if devices is None else whole_number("devices", devices),
            schedule=schedule,
            loss=loss if optimizer else None,
            trainable=_trainable(source, trainable),
            reduction=reduction,
            recompute=bool(recompute),
        )
        self._needed = _needed_feeds(source, [*tensors.values(), *filter(None, [request.loss])])

        self._variables = Variables()
        while source.initial:
            name, array = source.initial.popitem()
            self._variables.write(name, array.astype(widened(array.dtype), copy=False))
        self._pipeline = Pipeline(BACKENDS[self._backend], self._variables)
        self._plans, self._gradient_norm = Plans(request, self._pipeline.load), float("nan")
        self._lock, self._process, self._closed = threading.RLock(), os.getpid(), False
        if self._static_shapes().keys() == set(self._needed):
            try:
                with suppress(NeedsValues):
                    self.compile()
            except BaseException:
                self.close()
                raise

    @property
    def _count(self) -> int:
        return self._updates * self._accumulation

    @property
    def optimizer(self) -> Any:
        """Set its hyperparameters, or assign another of the same class. Its state is kept."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if self._optimizer is None or type(optimizer) is not type(self._optimizer):
            kind = type(self._optimizer).__name__ if self._optimizer else "no optimizer"
            raise Error(f"This session has the state for {kind}, so it cannot take {optimizer!r}. Open a new session.")
        self._optimizer = optimizer

    @property
    def step(self) -> int:
        """How many updates have been run."""
        return self._progress.step

    @property
    def skipped(self) -> int:
        """How many of them changed nothing, because a gradient was not finite."""
        return self._progress.skipped

    @property
    def gradient_norm(self) -> float:
        """The norm of all gradients in the latest update, before clipping."""
        return self._gradient_norm

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs `batches_per_step * accumulation` micro-batches, which the first axis of each array counts."""
        with self._in_use():
            arrays, bare = checks.read_feeds(feeds, self._source.feeds, self._needed, self._count)
            plan = self._plans.find({name: array.shape[1:] for name, array in arrays.items()}, self._optimizer, arrays)
            arrays[KEY] = checks.random_keys(self._progress.seed, self.step, self._updates, self._accumulation)
            outputs = Outputs(self._modes, plan.graph.outputs, self._count)
            with BACKENDS[self._backend].running():
                counts = self._screen(plan, arrays)
                if self._optimizer:
                    for update in range(self._updates):
                        self._update(self._optimizer, plan, arrays, outputs, counts, update * self._accumulation)
                else:
                    self._pipeline.replay(plan, Streams(arrays, outputs.deliver))
                    self._progress.step += self._updates
        return {name: self._present(name, array, bare) for name, array in outputs.arrays.items()}

    def _screen(self, plan: Plan, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs the prelude on the whole run, so that a bad index is refused before any weight changes."""
        if not plan.prelude:
            return {}
        values = plan.prelude.graph.outputs
        found = Outputs(dict.fromkeys(values, 1), values, self._count)
        for micro in range(self._count):
            self._pipeline.run_prelude(plan, Streams(arrays, found.deliver, first=micro))
        for bounds in plan.bounds:
            checks.check_bounds(bounds, found.arrays[f"{bounds.name}/min"], found.arrays[f"{bounds.name}/max"])
        return {count.name: found.arrays[count.name].astype(np.float64) for count in plan.counts}

    def _update(
        self,
        optimizer: Optimizer,
        plan: Plan,
        arrays: Mapping[str, np.ndarray],
        outputs: Outputs,
        counts: Mapping[str, np.ndarray],
        first: int,
    ) -> None:
        totals = {name: float(each[first : first + self._accumulation].sum()) for name, each in counts.items()}
        applied = self.step - self.skipped
        settings = updates.settings(plan, optimizer, self._accumulation, totals, self.step, applied)
        norm = np.zeros(())

        def deliver(name: str, micro: int, array: np.ndarray) -> None:
            if name == NORM:
                norm[...] = array
            else:
                outputs.deliver(name, micro, array)

        def updated() -> None:
            self._gradient_norm = float(norm)
            self._progress.step += 1
            self._progress.skipped += not np.isfinite(norm)

        self._pipeline.replay(plan, Streams(arrays, deliver, settings, first), updated)
        if not np.isfinite(norm):
            warnings.warn("A gradient was not finite, so an update was skipped. See `Session.skipped`.", stacklevel=3)

    def _present(self, name: str, array: np.ndarray, bare: bool) -> np.ndarray:
        """An output in its declared type, and with the first axis only if the feeds had it."""
        declared = self._source.declared_types.get(tensor_of(name, self._source), array.dtype)
        if widened(declared) == array.dtype and self._modes[name] != "sum":  # a sum could overflow a half float
            array = array.astype(declared, copy=False)
        return array[0, ...] if bare and not isinstance(self._modes[name], str) else array

    def compile(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Gets ready for micro-batches of these shapes, so that the first such `run` need not."""
        with self._in_use():
            self._plans.find(self._shapes(shapes), self._optimizer)

    def passes(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, str]:
        """The model as text after each of the compiler's passes, by the name of the pass."""
        dumps: dict[str, str] = {}
        with self._in_use():
            compile_plan(self._plans.ask(self._shapes(shapes), self._optimizer), dumps.__setitem__)
        return dumps

    def report(self) -> Report:
        """The stages, devices and memory of the plan that was last used. Print it."""
        with self._lock:
            if not (plan := self._plans.latest):
                raise Error("There is no plan yet, since the feeds decide the shapes. Call compile(shapes) or run.")
            return make_report(
                plan, self._backend, self._plans.request.schedule, self._source.copies, self._plans.compiles
            )

    def _static_shapes(self) -> dict[str, Shape]:
        feeds = [self._source.feeds[name] for name in self._needed]
        return {x.name: x.shape for x in feeds if not x.opaque and all(isinstance(size, int) for size in x.shape)}

    def _shapes(self, given: Mapping[str, Sequence[int]] | None) -> dict[str, Shape]:
        if not isinstance(given, Mapping | None) or any(np.ndim(shape) != 1 for shape in (given or {}).values()):
            raise Error(f"shapes must be a dict of input name to a list of sizes, not {given!r}.")
        shapes = self._static_shapes() | dict(given or {})
        checks.check_names(shapes, self._source.feeds, self._needed)
        return {
            name: tuple(whole_number(f"Each size of {name!r}", n, 0) for n in shapes[name]) for name in self._needed
        }

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of every parameter, trained or not."""
        with self._lock:
            return {name: self._variables.read(name).astype(x.dtype) for name, x in self._source.weights.items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some or all parameters. If any is refused, none changes."""
        with self._in_use():
            for name, array in self._checked_weights(weights).items():
                self._variables.write(name, array)

    def _checked_weights(self, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if not isinstance(weights, Mapping):
            raise Error(f"Weights come as a dict of name to array, not {type(weights).__name__}.")
        arrays = {}
        for name, content in weights.items():
            if name not in self._source.weights:
                raise unknown("weight", name, self._source.weights)
            declared = self._source.weights[name]
            arrays[name] = checks.checked_array("weight", content, name, widened(declared.dtype))
            if arrays[name].shape != declared.shape:
                raise Error(f"The weight {name!r} has shape {list(declared.shape)}, not {list(arrays[name].shape)}.")
        return arrays

    def export(self, path: PathLike, outputs: Sequence[str] | None = None, *, external_data: bool = False) -> None:
        """Writes the model with today's weights and no dropout. With `outputs`, only what those need is kept.

        Weights go in a file beside it if `external_data` is set, or if they come to 2 GB.
        """
        with self._lock:
            declared = self._source.weights.items()
            weights = {name: self._variables.read(name).astype(x.dtype, copy=False) for name, x in declared}
            export_model(self._source, weights, path, outputs, external_data)

    def save(self, folder: PathLike, extra: Mapping[str, Any] | None = None) -> None:
        """Writes the weights, the optimizer's state, the step and seed, and any JSON data in `extra`."""
        with self._lock:
            names = [*self._source.weights, *(name for name in self._state_names() if name in self._variables)]
            self._progress.optimizer = type(self._optimizer).__name__ if self._optimizer else None
            if not isinstance(extra, Mapping | None):
                raise Error(f"extra must be a dict, not {extra!r}.")
            self._progress.extra = dict(extra or {})
            save_checkpoint(folder, {name: self._variables.read(name) for name in names}, self._progress)

    def restore(self, folder: PathLike) -> dict[str, Any]:
        """Continues from a checkpoint, whatever layout wrote it. Returns its `extra`."""
        with self._in_use():
            tensors, progress = read_checkpoint(folder)
            if missing := [name for name in self._source.weights if name not in tensors]:
                raise Error(f"The checkpoint {folder} is of another model: it lacks {listed(missing)}.")
            if self._optimizer and progress.optimizer not in (None, type(self._optimizer).__name__):
                advice = "To take only the weights, restore it in an inference session and copy them."
                raise Error(f"The checkpoint {folder} holds the state of {progress.optimizer}. {advice}")
            arrays = self._checked_weights({name: tensors[name] for name in self._source.weights})
            for name, weight in self._state_names().items():
                if name in tensors or name in self._variables:
                    arrays[name] = tensors.get(name, np.zeros_like(arrays[weight])).astype(
                        arrays[weight].dtype, copy=False
                    )
                    if arrays[name].shape != arrays[weight].shape:
                        raise Error(f"In the checkpoint {folder}, {name!r} does not have the shape of its weight.")
            for name, array in arrays.items():
                self._variables.write(name, array)
            self._progress = progress if progress.optimizer else Progress(seed=self._progress.seed)
            return progress.extra

    def _state_names(self) -> dict[str, str]:
        slots = self._optimizer.slots if self._optimizer else ()
        return {updates.state_name(weight, slot): weight for weight in self._source.weights for slot in slots}

    def close(self) -> None:
        """Ends the devices' threads and frees their arenas. The weights can still be read, saved and exported."""
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise Error("A session's threads do not survive a fork. Open the session in the child process.")
        with self._lock:
            if self._closed:
                raise Error("The session is closed.")
            yield


def _check_training(source: Source, loss: str | None, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise Error(f"optimizer must be one from sl.optim, such as sl.optim.AdamW(), not {optimizer!r}.")
    if not isinstance(loss, str) and (optimizer or loss is not None):
        raise Error(f"Training needs loss=, the name of a scalar tensor. The outputs are {listed(source.outputs)}.")
    if loss is not None and loss not in source.names:
        raise unknown("tensor", loss, source.names)


def _trainable(source: Source, patterns: str | Iterable[str] | None) -> list[str]:
    names = list(source.weights)
    if patterns is None:
        return attachments.trained_by_default(source.skeleton, names)
    chosen: set[str] = set()
    for pattern in as_names("trainable", patterns):
        if not (found := matching(names, pattern)):
            raise Error(f"In trainable, {pattern!r} matches none of the weights: {listed(names)}.")
        chosen.update(found)
    return [name for name in names if name in chosen]


def _needed_feeds(source: Source, names: Sequence[str]) -> list[str]:
    read = set(names).union(*(protos.names_read(node) for _, node in protos.nodes_needed(source.nodes, names)))
    return [name for name in source.feeds if name in read]
