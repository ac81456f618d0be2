"""The session: a model, its weights, and the plans that run it."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from stageline.backends import find_backend, runnable
from stageline.compiler.feed_values import NoFeeds
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.plan import Plan
from stageline.compiler.planning.planner import compile_plan
from stageline.compiler.samples import sample_shapes
from stageline.compiler.targets import Cpu
from stageline.export.model import export_model
from stageline.export.training.folder import Snapshot, export_gradients
from stageline.frontend.scores import doubtful_scores
from stageline.frontend.source import Model, as_source
from stageline.ir.dtypes import OBJECT
from stageline.ir.errors import Error, as_names, printable, whole_number
from stageline.ir.files import PathLike, as_path
from stageline.ir.graph import Shape
from stageline.ir.limits import MOST_MICRO_BATCHES
from stageline.ir.sizes import example
from stageline.runtime import feeds as checks
from stageline.runtime.arrangement import Count, Meshes, Rules, arrangement, fixed
from stageline.runtime.calibration import find_target, is_cuda
from stageline.runtime.checkpoint import Progress, save_checkpoint
from stageline.runtime.distributed.world import world
from stageline.runtime.loss_scaling import fixed_scale
from stageline.runtime.options import Names, Size, check_training, fingerprints, layout_fields, purpose
from stageline.runtime.outputs import Mode, presented, read_modes, tensor_of
from stageline.runtime.parameters import Parameters
from stageline.runtime.pipeline import Pipeline
from stageline.runtime.reports.report import Report, make_report
from stageline.runtime.runner import Runner, Shared
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Stopwatch


class BareSession:
    """Runs a model on the feeds that it is given. `sl.Session` adds the methods for whole data sets."""

    def __init__(
        self,
        model: Model,
        *,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
        reduction: str | None = None,
        outputs: str | Iterable[str] | Mapping[str, Mode] | None = None,
        trainable: str | Iterable[str] | None = None,
        freeze: str | Iterable[str] = (),
        devices: int | str | None = None,
        replicas: Count = 1,
        shard_optimizer: bool = False,
        shards: Count | None = None,
        mesh: Meshes | None = None,
        sharding: Rules | None = None,
        max_devices: int | None = None,
        accumulation: int = 1,
        batches_per_step: int = 1,
        schedule: str | None = None,
        recompute: bool | Names | None = None,
        memory: Size | Sequence[Size] | None = None,
        offload: Names | None = None,
        target: PathLike = "cpu",
        backend: str | None = None,
        precision: str = "float32",
        seed: int = 0,
        padding: str | None = None,
    ) -> None:
        self._world = world()
        self._accumulation = whole_number("accumulation", accumulation) * fixed("replicas", replicas)  # of all replicas
        self._updates = whole_number("batches_per_step", batches_per_step)
        whole_number("batches_per_step * accumulation * replicas", self._count, most=MOST_MICRO_BATCHES)
        progress = Progress(seed=whole_number("seed", seed, least=0))
        source = self._source = as_source(model)
        check_training(source, loss, optimizer)
        self._loss, self._modes = loss, read_modes(outputs, source, self._count, training=optimizer is not None)
        kind = runnable(find_backend(backend, is_cuda(target)))
        self._backend = kind.name
        where = arrangement(
            source, find_target(target).with_memory(memory), replicas, shards, mesh, sharding, max_devices
        )
        trained = loss if optimizer else None
        request = replace(
            purpose(source, self._modes, kind, trained, reduction, trainable, freeze, precision, padding),
            **layout_fields(source, where["target"], devices, schedule, recompute, offload),
            **where,
            shard_optimizer=bool(shard_optimizer),
            held_here=kind.shares_host_memory,
            serves_only=optimizer is None,
        )
        counts = {"accumulation": accumulation, "batches_per_step": batches_per_step, "seed": seed}
        how = {"backend": self._backend, "outputs": self._modes, "optimizer": type(optimizer).__name__}
        self._world.agree("the start of a session", lambda: {**fingerprints(request), **counts, **how})
        for warning in request.warnings:
            warnings.warn(printable(str(warning)), stacklevel=2)

        doubtful = doubtful_scores(source) if loss or source.attached else []  # before the weights are taken
        self._variables = Variables()
        self._parameters = Parameters(source, self._variables)
        self._shared = Shared(kind, Pipeline(kind, self._variables, world=self._world), progress, optimizer, doubtful)
        self._main, self._others = Runner(self._shared, request, self._modes), dict[Any, Runner]()
        self._reader = checks.Reader(source.feeds, self._main.feeds, self._count)
        self._lock, self._process, self._closed = threading.RLock(), os.getpid(), False
        if self._static_shapes().keys() == self._main.feeds.keys():
            try:
                with suppress(NoFeeds):
                    self.compile()
            except BaseException:
                self.close()
                raise

    @property
    def _count(self) -> int:
        return self._updates * self._accumulation

    @property
    def _micro_batches(self) -> int:
        """Of one replay of the main plan."""
        return self._accumulation if self._main.request.loss else self._count

    @property
    def optimizer(self) -> Any:
        """Set its hyperparameters, or assign another of the same class. Its state is kept."""
        return self._shared.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if self._shared.optimizer is None or type(optimizer) is not type(self._shared.optimizer):
            kind = type(self._shared.optimizer).__name__ if self._shared.optimizer else "no optimizer"
            raise Error(f"This session has the state for {kind}, so it cannot take {optimizer!r}. Open a new session.")
        self._shared.optimizer = optimizer

    @property
    def step(self) -> int:
        """How many updates have been run."""
        return self._shared.progress.step

    @step.setter
    def step(self, step: int) -> None:
        with self._in_use():
            progress = self._shared.progress
            progress.step = whole_number("step", step, least=0)
            progress.skipped = min(progress.skipped, progress.step)

    @property
    def seed(self) -> int:
        """Random numbers follow from it and from `step`."""
        return self._shared.progress.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._shared.progress.seed = whole_number("seed", seed, least=0)

    @property
    def skipped(self) -> int:
        """How many of them changed nothing, because a gradient was not finite."""
        return self._shared.progress.skipped

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in the next update's backward pass."""
        optimizer, progress = self._shared.optimizer, self._shared.progress
        fixed = fixed_scale(optimizer, progress.step, self._main.request.precision) if optimizer else 1.0
        return fixed or progress.loss_scale

    @property
    def gradient_norm(self) -> float:
        """The norm of all gradients in the latest update, before clipping."""
        return self._shared.gradient_norm

    @property
    def own_batches(self) -> list[int]:
        """The micro-batches of a run that this process reads, once there is a plan. Under MPI, others may be zeros."""
        ranks = self._shared.pipeline.ranks
        return ranks.micro_batches(self._count, self._micro_batches) if self._shared.latest else [*range(self._count)]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Runs `batches_per_step * accumulation * replicas` micro-batches, which each array's first axis counts."""
        with self._in_use():
            plan, outputs, bare = self._run(feeds)
        results = {}
        for name, mode in self._modes.items():
            array = outputs[name] if mode == "sum" else presented(self._source, name, outputs[name])  # it may overflow
            array = array[0, ...] if bare and not isinstance(mode, str) else array
            results[name] = array[()] if plan.graph.outputs[name].opaque else array
        return results

    def _run(self, feeds: Mapping[str, Any], watch: Stopwatch | None = None) -> tuple[Plan, dict[str, Any], bool]:
        arrays, bare = self._reader.read(feeds)
        plan, outputs = self._main.run(arrays, self._updates, self._accumulation, watch)
        self._shared.progress.step += 0 if self._main.request.loss else self._updates
        return plan, outputs, bare

    def profile(self, feeds: Mapping[str, Any]) -> Report:
        """Does what `run` does, and times every kernel. The report has the last step beside its prediction."""
        with self._in_use():
            request, watch = self._main.request, Stopwatch()
            if self._world.size > 1:
                raise Error("A profile times one process. Run it without mpiexec.")
            target = find_target("cpu", measure=True) if isinstance(request.target, Cpu) else request.target
            plan, *_ = self._run(feeds, watch)
            return make_report(plan, replace(request, target=target), self._backend, self._shared.compiles, watch)

    def compile(self, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Gets ready for micro-batches of these shapes, so that the first such `run` need not."""
        with self._in_use():
            self._main.plan(self._shapes(shapes), self._micro_batches)

    def warm_up(self) -> None:
        """Has the memory of the last compiled plan provided now, so that its first `run` is as quick as the others."""
        with self._in_use():
            if plan := self._shared.latest:
                self._shared.pipeline.warm_up(plan)

    def passes(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, str]:
        """The model as text after each of the compiler's passes, by the name of the pass."""
        dumps: dict[str, str] = {}
        with self._in_use():
            compile_plan(self._main.ask(self._shapes(shapes), self._micro_batches), dumps.__setitem__)
        return dumps

    def report(self) -> Report:
        """The stages, memory and predicted time of the plan that was last used. Print it."""
        with self._lock:
            if not (plan := self._shared.latest):
                raise Error("There is no plan yet, since the feeds decide the shapes. Call compile(shapes) or run.")
            return make_report(plan, self._main.request, self._backend, self._shared.compiles)

    def _static_shapes(self) -> dict[str, Shape]:
        feeds = [x for x in self._main.feeds.values() if not x.opaque or x.dtype == OBJECT]
        return {x.name: x.shape for x in feeds if all(isinstance(size, int) for size in x.shape)}

    def _shapes(self, given: Mapping[str, Sequence[int]] | None) -> dict[str, Shape]:
        if not isinstance(given, Mapping | None) or any(np.ndim(shape) != 1 for shape in (given or {}).values()):
            raise Error(f"shapes must be a dict of input name to a list of sizes, not {given!r}.")
        wanted = self._static_shapes() | dict(given or {})
        checks.check_names(wanted, self._source.feeds, self._main.feeds)
        shapes = {x: tuple(whole_number(f"Each size of {x!r}", n, 0) for n in wanted[x]) for x in self._main.feeds}
        checks.check_shapes(shapes, self._source.feeds)
        return shapes

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of every parameter, trained or not."""
        with self._reading("weights"):
            return self._parameters.weights()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some or all parameters. If any is refused, none changes."""
        with self._in_use():
            self._parameters.set_weights(weights)

    def state(self) -> dict[str, dict[str, np.ndarray]]:
        """A copy of the optimizer's state: for each trainable weight, its slots by name."""
        with self._reading("state"):
            return self._parameters.state(self.optimizer, self._main.request.trainable)

    def set_state(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Replaces some or all of what `state` gives. If any is refused, none changes."""
        with self._in_use():
            self._parameters.set_state(self.optimizer, state)

    def export(self, path: PathLike, outputs: Sequence[str] | None = None, *, external_data: bool = False) -> None:
        """Writes the model with today's weights and no dropout. With `outputs`, only what those need is kept.

        They may be gradients of the loss. Weights go in a file beside it if `external_data` is set, or come to 2 GB.
        """
        names = [] if outputs is None else as_names("outputs", outputs)
        if any(tensor_of(name, self._source) != name for name in names):
            self._export_gradients(as_path(path), names, external_data)
            return
        with self._reading("export"):
            weights = self._parameters.weights(copy=False)
            self._world.alone(lambda: export_model(self._source, weights, path, outputs, external_data))

    def _export_gradients(self, path: Path, outputs: Sequence[str], external_data: bool) -> None:
        if not self._loss:
            raise Error("A gradient is that of the session's loss. Open the session with loss=.")
        tensors = {name: tensor_of(name, self._source) for name in read_modes(outputs, self._source, 1, training=True)}
        request = replace(
            self._main.request,
            outputs=[name for name, tensor in tensors.items() if name == tensor],
            gradients=[tensor for name, tensor in tensors.items() if name != tensor],
            loss=self._loss,
        )
        with self._reading("export"):
            now = self._snapshot(None)
            self._world.alone(lambda: export_gradients(request, outputs, now, path, external_data))

    def _snapshot(self, shapes: Mapping[str, Sequence[int]] | None) -> Snapshot:
        """The shapes at which it last ran stand in for those that are not given."""
        plan, progress = self._shared.latest, self._shared.progress
        latest = {name: tuple(map(example, shape)) for name, shape in plan.shapes.items()} if plan else {}
        sample_shapes(self._source, shapes)  # which checks them
        known = {name: tuple(shape) for name, shape in shapes.items()} if shapes else latest
        checks.check_shapes(known, self._source.feeds)
        return Snapshot(
            dict(self._parameters.saved(self.optimizer)), progress.step, progress.skipped, progress.seed, known
        )

    def save(self, folder: PathLike, extra: Mapping[str, Any] | None = None) -> None:
        """Writes the weights, the optimizer's state, the step and seed, and any JSON data in `extra`."""
        with self._reading("save"):
            self._shared.progress.optimizer = type(self._shared.optimizer).__name__ if self._shared.optimizer else None
            if not isinstance(extra, Mapping | None):
                raise Error(f"extra must be a dict, not {extra!r}.")
            self._shared.progress.extra = dict(extra or {})
            tensors = {name: x for name, x in self._parameters.saved(self.optimizer) if self._world.rank == 0}
            self._world.alone(lambda: save_checkpoint(folder, tensors, self._shared.progress))

    def restore(self, folder: PathLike) -> dict[str, Any]:
        """Continues from a checkpoint, whatever layout wrote it. Returns its `extra`."""
        with self._in_use():
            progress = self._parameters.restore(self.optimizer, folder)
            self._shared.progress = progress if progress.optimizer else Progress(seed=self._shared.progress.seed)
            return progress.extra

    def close(self) -> None:
        """Ends the devices' threads and frees their arenas. The weights can still be read, saved and exported."""
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                self._shared.pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _reading(self, purpose: str) -> Iterator[None]:
        with self._lock, self._world.working():
            self._world.agree(purpose, dict)
            yield

    def _in_use(self) -> "_Use":
        return _Use(self)


class _Use:
    """Holds the lock of a session that is open. It is a class because a generator would slow down a short run."""

    def __init__(self, session: BareSession) -> None:
        self._session = session

    def __enter__(self) -> None:
        if os.getpid() != self._session._process:
            raise Error("A session's threads do not survive a fork. Open the session in the child process.")
        self._session._lock.acquire()
        if self._session._closed:
            self._session._lock.release()
            raise Error("The session is closed.")

    def __exit__(self, *_: object) -> None:
        self._session._lock.release()
