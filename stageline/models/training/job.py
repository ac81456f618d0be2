"""What the families' runs share: starting or resuming, the task that they give the trainer, and the result."""

import fnmatch
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx

from stageline.data.blending import Blend
from stageline.data.datasets import Arrays, Dataset
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.ir.limits import check_memory
from stageline.models.architecture import Architecture, checkpoint_key
from stageline.models.training import recipe, resolving, runs
from stageline.models.training.settings import FamilySettings
from stageline.models.weights.converter import Converter
from stageline.models.weights.exporting import write_onnx
from stageline.models.weights.sources import Pretrained, check_family
from stageline.runtime.checkpoint import Progress, read_progress
from stageline.runtime.distributed.world import world
from stageline.train.best import Best
from stageline.train.callbacks import Callback, Logs
from stageline.train.loader import Update
from stageline.train.loggers import new_run_id, open_loggers
from stageline.train.options.optimizer import Schedules, make_optimizer
from stageline.train.run_folder import RunFolder, checkpoints_in
from stageline.train.session import Session
from stageline.train.trainer import Periods, Trainer

_MOST_SKIPPED = 50  # updates in a row whose gradients are not finite
_TOKEN_BYTES = 32  # that an update's feeds take for each place in a row, at least
_START_ANEW = "To go on from its weights, give its folder as --weights to a new run."


Numbers = dict[str, float]


@dataclass
class Result:
    folder: Path
    model: Path | None = None  # the trained model, for inference
    updates: dict[int, Numbers] = field(default_factory=dict)  # by the number of updates made so far
    validations: dict[int, Numbers] = field(default_factory=dict)


class Job:
    """A family supplies the model, and a task the data, the graph and the numbers."""

    task: ClassVar[str]
    kind: ClassVar[type[FamilySettings]]
    vocabulary_files: ClassVar[tuple[str, ...]]
    converter: ClassVar[Converter[Any]]
    outputs: tuple[str, ...]
    monitor: ClassVar[str] = "loss"  # the held-out score that judges a run, unless its settings name another

    # Set by `open_data`
    vocab_size: int = 1  # which is enough for a preview
    sequence_length: int
    data: Dataset
    held: Dataset | None = None
    most_held_rows = sys.maxsize  # that are scored

    @classmethod
    def start(cls, inputs: Any, config: PathLike | None, listener: Callback | None, settings: dict[str, Any]) -> Result:
        if not isinstance(listener, Callback | None):
            raise Error(f"listener must be a Listener or a Callback, not {listener!r}.")
        listener, given = listener or Callback(), settings if inputs is None else {"input_files": inputs, **settings}
        return cls(cls.resolve(given, config, listener.on_message), listener).run()

    @classmethod
    def resolve(cls, given: Mapping[str, Any], config: PathLike | None, note: resolving.Note) -> FamilySettings:
        return resolving.resolve(cls.kind, cls.task, given, config, note)

    def __init__(self, settings: FamilySettings, listener: Callback) -> None:
        self.settings, self.listener, self.note = settings, listener, listener.on_message
        self.folder = Path(settings.checkpoint_dir or ".")
        self.result = Result(self.folder)
        self.accumulation = recipe.accumulation(settings)
        self.rows_per_update = self.accumulation * settings.micro_batch_size

    def load(self, origin: PathLike) -> Pretrained[Any]:
        raise NotImplementedError

    def model_config(self, stored: Any) -> Architecture:
        """From the settings, the data, and the config that came with the weights, if any did."""
        raise NotImplementedError

    def trainable(self, names: Collection[str]) -> list[str]:
        raise NotImplementedError

    def write_vocabulary(self) -> None:
        raise NotImplementedError

    def inference_graph(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        raise NotImplementedError

    def open_data(self, pretrained: Any) -> None:
        raise NotImplementedError

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        raise NotImplementedError

    def measure(self, outputs: Arrays) -> Numbers:
        """From the outputs of each micro-batch, the numbers of one big batch."""
        raise NotImplementedError

    def validate(self, batches: Iterator[Arrays]) -> Numbers:
        totals = self.session.evaluate(batches)
        return self.measure({name: np.array([total]) for name, total in totals.items()})

    def sources(self, inputs: Sequence[str]) -> list[Sequence[str]]:
        """The inputs as one source, or with weights as one each."""
        if not (weights := self.settings.input_weights) or inputs != self.settings.input_files:
            return [inputs]
        if len(weights) != len(inputs):
            raise Error(
                f"There are {len(inputs)} inputs and {len(weights)} weights. Quote a glob to make it one input."
            )
        return [[name] for name in inputs]

    def blended(self, parts: Sequence[Dataset], weighted: bool = True) -> Dataset:
        return parts[0] if len(parts) == 1 else Blend(parts, self.settings.input_weights if weighted else None)

    def preview(self) -> dict[str, Any]:
        """What the settings come to, without reading any data or weights. An unknown family is refused."""
        shown = vars(self.settings) | {"micro-batches in an update": self.accumulation}
        if self.settings.weights:
            check_family(self.settings.weights, self.converter.model_types)
        else:
            shown["layout"] = recipe.layout(self.settings, self.model_config(None).depth)
        return shown

    def run(self) -> Result:
        s = self.settings
        with _system_errors(), ExitStack() as self.stack:
            self.run_folder = self.stack.enter_context(closing(RunFolder(self.folder, s.keep_checkpoints)))
            self.checkpoint = self.run_folder.latest()
            world().in_turn(self.check_folder)
            model = self.open_model()
            self.open_session(model)
            del model
            if s.compile_only:
                return self.result
            if not s.no_training:
                world().alone(self.write_beside)
            trainer = self.open_trainer()
            if s.no_training or not self.checkpoint:
                trainer.score()
            if not s.no_training:
                with self.advice_on_resuming():
                    self.train(trainer)
                    self.export()
        return self.result

    def check_folder(self) -> None:
        """Nothing that is there is lost, and a run that is resumed stays the same run."""
        s = self.settings
        ours = runs.has_settings(self.folder)
        taken = [name for name in ("model.onnx", *self.vocabulary_files, runs.FILE) if (self.folder / name).exists()]
        if (self.checkpoint or (ours and "model.onnx" in taken)) and not s.resume:
            raise Error(f"{self.folder} already holds a run. Continue it with --resume, or choose another folder.")
        if taken and not ours and not s.no_training:
            raise Error(f"{self.folder} holds a {taken[0]}, which the run would replace. Choose another folder.")
        self.changed = runs.changed(s, self.task, self.folder) if self.checkpoint else []
        if fixed := [name for name in self.changed if name in s.fixed]:
            raise Error(f"A run cannot change {fixed[0]} as it is resumed. {_START_ANEW}")
        if s.resume and not self.checkpoint:
            self.note(f"There is no checkpoint in {self.folder}, so the run starts from the beginning.")

    def open_model(self) -> onnx.ModelProto:
        s, origin = self.settings, self.checkpoint or self.settings.weights
        with self.advice_on_damage():
            pretrained = self.load(origin) if origin else None
        world().in_turn(lambda: self.open_data(pretrained))
        self.config = self.model_config(pretrained.config if pretrained else None)
        if s.vocab_length not in (None, self.config.vocab_size) and not self.checkpoint:
            self.note(f"The model keeps all {self.config.vocab_size:,} tokens, not vocab_length's {s.vocab_length:,}.")
        if self.sequence_length > (most := self.config.max_positions):
            raise Error(f"sequence_length is {self.sequence_length}, but the model has {most} positions.")
        check_memory(f"The weights of a {self.config.describe()}", 4 * self.config.matrix_weights)
        rows = s.micro_batch_size if s.no_training else self.rows_per_update
        check_memory(f"A batch of {rows:,} rows", _TOKEN_BYTES * rows * self.sequence_length)
        self.devices = recipe.layout(s, self.config.depth)
        model = self.graph(pretrained.weights if pretrained else {}, self.devices)
        if pretrained and not self.checkpoint:
            self.list_differences(pretrained, [tensor.name for tensor in model.graph.initializer])
        return model

    def open_session(self, model: onnx.ModelProto) -> None:
        s, progress = self.settings, read_progress(self.checkpoint) if self.checkpoint else Progress()
        self.saved = progress.extra
        self.run_id = progress.extra.get("run", new_run_id())
        if s.no_training:
            if not self.held:
                raise Error("With no_training and no validation data, there is nothing to do.")
            self.session = self.stack.enter_context(Session(model, outputs=self.outputs, **s.session_arguments()))
            return
        if progress.extra.get("data", self.data.fingerprint) != self.data.fingerprint:
            about_data = [name for name in self.changed if s.options()[name].group in ("data", "model")]
            cause = f"the settings changed ({', '.join(about_data)})" if about_data else "its files changed"
            raise Error(f"{self.checkpoint} was trained on other data: {cause}. {_START_ANEW}")
        # The batch size may have changed, so the position is counted in rows.
        self.row_offset = progress.extra.get("rows", 0) - progress.step * self.rows_per_update
        self.steps_per_epoch = self.data.rows_per_epoch / self.rows_per_update
        self.steps = recipe.total_steps(s, self.steps_per_epoch, self.row_offset / self.rows_per_update)
        if self.steps < progress.step:
            raise Error(
                f"The run has made {progress.step} updates already, which is more than the {self.steps} asked for."
            )
        names = [tensor.name for tensor in model.graph.initializer]
        self.schedules = Schedules(s, recipe.peak_rate(s, self.config), self.steps, self.steps_per_epoch)
        offsets, gains = (
            [glob for glob in globs if fnmatch.filter(names, glob)]
            for globs in (self.config.offsets, self.config.gains)
        )
        self.session = Session(
            model,
            loss="loss",
            outputs=self.outputs,
            optimizer=make_optimizer(self.schedules, offsets, gains, self.config.tables),
            trainable=self.trainable(names),
            reduction="sum" if s.gradient_reduction_type == "sum" else "weighted",
            accumulation=self.accumulation // s.replicas,
            seed=s.seed,
            **s.session_arguments(),
        )
        self.stack.enter_context(self.session)
        if self.checkpoint:
            with self.advice_on_damage():
                self.session.restore(self.checkpoint)
            self.note(f"Resuming from {self.checkpoint}" + "".join(f", with another {x}" for x in self.changed) + ".")
        self.first_rows = self.data.rows(0, s.micro_batch_size)
        self.session.compile({name: array.shape for name, array in self.first_rows.items()})
        self.note(self.describe())

    @contextmanager
    def advice_on_damage(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if older := checkpoints_in(self.folder)[:-1]:
                raise Error(f"{error} To resume from {older[-1].name} instead, remove {self.checkpoint}.") from None
            raise

    @contextmanager
    def advice_on_resuming(self) -> Iterator[None]:
        try:
            with _system_errors():
                yield
        except Error as error:
            if kept := checkpoints_in(self.folder):
                raise Error(f"{error} The checkpoint {kept[-1]} is kept, and --resume continues from it.") from error
            raise

    def list_differences(self, pretrained: Pretrained[Any], names: list[str]) -> None:
        unused = [*pretrained.unused, *(name for name in pretrained.weights if name not in set(names))]
        fresh = [name for name in names if name not in pretrained.weights]
        for label, found in (("Not used", unused), ("Freshly initialised", fresh)):
            if found:
                self.note(f"{label}: {listed(found, most=40)}.")

    def describe(self) -> str:
        c, s = self.config, self.settings
        batch = f"{self.accumulation} x {s.micro_batch_size} rows of {self.sequence_length}"
        epochs, rate = self.steps / self.steps_per_epoch, self.schedules.describe_rate()
        updates = f"{self.steps:,} updates of {batch} ({epochs:,.1f} epochs), {s.optimizer} at {rate}"
        return f"{c.describe()}\n{updates}\n\n{self.session.report()}\n"

    def write_beside(self) -> None:
        """What it takes to resume the run, and to use its model."""
        runs.store(self.settings, self.task, self.folder)
        self.write_vocabulary()

    def open_trainer(self) -> Trainer:
        s = self.settings
        project = s.wandb_project if s.wandb else None
        logs = open_loggers(self.stack, self.folder, self.session.step, s.tensorboard, project, self.run_id, vars(s))
        if s.no_training:
            return Trainer(self.session, self, Periods(), [self.listener], logs)
        best, periods = None, Periods.of(s, self.steps_per_epoch)
        if s.patience or s.keep_best:
            if not self.held:
                raise Error("To stop early or to keep the best weights, a run needs held-out data.")
            folder = None if s.no_model_save else self.run_folder
            best = Best(self.session, s.monitor or self.monitor, s.patience, bool(s.keep_best), folder)
            best.resume(self.saved)
            periods = replace(periods, validate=periods.validate or self.steps_per_epoch)
        return Trainer(self.session, self, periods, [self.listener], logs, self.run_folder, best, self.steps, self.note)

    def extent(self) -> Logs:
        return {"length": self.steps, "done": self.session.step}

    def batches(self) -> Iterable[Arrays] | None:
        """Rows run on from one epoch into the next, so the trainer sees them all as one."""
        return map(self.batch, range(self.session.step, self.steps)) if self.session.step < self.steps else None

    def update(self, batch: Arrays) -> Arrays:
        return self.session.run(batch)

    def end_epoch(self, trainer: Trainer) -> None:
        trainer.save()

    def batch(self, step: int) -> Arrays:
        """A rank reads only its own replicas' rows."""
        first, size = self.row_offset + step * self.rows_per_update, self.settings.micro_batch_size
        if len(own := self.session.own_batches) == self.accumulation:
            rows = self.data.rows(first, self.rows_per_update)
            return {name: array.reshape(self.accumulation, -1, *array.shape[1:]) for name, array in rows.items()}
        feeds = {name: np.zeros((self.accumulation, *x.shape), x.dtype) for name, x in self.first_rows.items()}
        for micro in own:
            for name, array in self.data.rows(first + micro * size, size).items():
                feeds[name][micro] = array
        return feeds

    def tokens(self, feeds: Arrays) -> float:
        """The real ones in an update, whichever ranks have read them."""
        masks = [array for name, array in feeds.items() if name.endswith(("sequence_ids", "attention_mask"))]
        own = sum(np.count_nonzero(mask.reshape(len(mask), -1), axis=1) for mask in masks)
        return float(np.max(world().gather(np.array(own).tolist()), axis=0).sum())

    def train(self, trainer: Trainer) -> None:
        self.skipped_in_a_row = 0
        trainer.run()
        if self.diverged():
            raise Error("The run diverged: its weights or its last loss are not finite. Lower the rate.")
        if self.session.skipped:
            self.note(f"{self.session.skipped} updates were skipped, because their gradients were not finite.")
        if self.held and self.session.step not in self.result.validations:
            trainer.validate(scheduled=False)
        trainer.finish()

    def logs(self, update: Update) -> Numbers:
        session, step = self.session, self.session.step
        numbers = self.measure(update.outputs) | {
            "tokens": self.tokens(update.feeds),
            "learning_rate": session.optimizer.settings(step - 1).lr,
            "gradient_norm": session.gradient_norm,
            "loss_scale": session.loss_scale,
            "seconds": update.seconds,
        }
        self.result.updates[step] = numbers
        self.skipped_in_a_row = 0 if np.isfinite(session.gradient_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == _MOST_SKIPPED:
            raise Error(
                f"The gradients of the last {_MOST_SKIPPED} updates were not finite. Lower the rate or the loss scale."
            )
        return numbers

    def scores(self) -> Numbers | None:
        if not (held := self.held):
            return None
        size, count = self.settings.micro_batch_size, min(held.rows_per_epoch, self.most_held_rows)
        batches = (held.rows(start, min(size, count - start)) for start in range(0, count, size))
        numbers = self.result.validations[self.session.step] = self.validate(batches)
        return numbers

    def diverged(self) -> bool:
        loss = next(reversed(self.result.updates.values()), {}).get("loss", 0)
        return not (all(np.isfinite(weight).all() for weight in self.session.weights().values()) and np.isfinite(loss))

    def position(self) -> dict[str, Any] | None:
        """Weights that have diverged must not push out the checkpoints from before."""
        if self.settings.no_model_save or self.diverged():
            return None
        rows = self.row_offset + self.session.step * self.rows_per_update
        config = {checkpoint_key(type(self.config)): self.config.to_json()}
        return {**config, "data": self.data.fingerprint, "rows": rows, "run": self.run_id}

    def export(self) -> None:
        if not self.settings.no_model_save:
            weights = self.session.weights()
            self.session.close()
            self.result.model = self.folder / "model.onnx"
            path, apart = self.result.model, self.settings.save_initializers_externally
            world().alone(lambda: write_onnx(self.inference_graph(weights), path, apart))
            self.note(f"Wrote {self.result.model}.")


@contextmanager
def _system_errors() -> Iterator[None]:
    """A folder that may not be read, a name that is too long, or a disk that a logger finds full."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.") from error
