"""What the families' runs share: starting or resuming, the task that they give the trainer, and the result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx

from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.ir.limits import check_memory
from stageline.models.common import recipe, resolving, runs
from stageline.models.common.architecture import Architecture
from stageline.models.common.exporting import write_onnx
from stageline.models.common.listening import Listener, Numbers, Result
from stageline.models.common.settings import Settings
from stageline.models.common.sources import Pretrained, checkpoint_key
from stageline.runtime.checkpoint import Progress, read_progress
from stageline.runtime.distributed.world import world
from stageline.train.best import Best
from stageline.train.loader import Arrays, Update
from stageline.train.loggers import new_run_id, open_loggers
from stageline.train.run_folder import RunFolder, checkpoints_in
from stageline.train.session import Session
from stageline.train.trainer import Periods, Trainer

_MOST_SKIPPED = 50  # updates in a row whose gradients are not finite
_TOKEN_BYTES = 32  # that an update's feeds take for each place in a row, at least
_START_ANEW = "To go on from its weights, give its folder as --weights to a new run."


class Job:
    """A family supplies the model, and a task the data, the graph and the numbers."""

    task: ClassVar[str]
    kind: ClassVar[type[Settings]]
    vocabulary_files: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]]
    validation_outputs: ClassVar[tuple[str, ...]]
    monitor: ClassVar[str] = "loss"  # the held-out score that judges a run, unless its settings name another

    # Set by `open_data`
    vocab_size: int = 1  # which is enough for a preview
    sequence_length: int
    rows_per_epoch: int
    fingerprint: str
    validates: bool

    @classmethod
    def start(cls, inputs: Any, config: PathLike | None, listener: Listener | None, settings: dict[str, Any]) -> Result:
        if not isinstance(listener, Listener | None):
            raise Error(f"listener must be a Listener, not {listener!r}.")
        listener, given = listener or Listener(), settings if inputs is None else {"input_files": inputs, **settings}
        return cls(cls.resolve(given, config, listener.note), listener).run()

    @classmethod
    def resolve(cls, given: Mapping[str, Any], config: PathLike | None, note: resolving.Note) -> Settings:
        return resolving.resolve(cls.kind, cls.task, given, config, note)

    def __init__(self, settings: Settings, listener: Listener) -> None:
        self.settings, self.listener = settings, listener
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

    def rows(self, start: int, count: int) -> Arrays:
        raise NotImplementedError

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        raise NotImplementedError

    def measure(self, update: Update) -> Numbers:
        raise NotImplementedError

    def validate(self, session: Session) -> Numbers:
        raise NotImplementedError

    def preview(self) -> dict[str, Any]:
        """What the settings come to, without reading any data or weights."""
        shown = vars(self.settings) | {"micro-batches in an update": self.accumulation}
        if not self.settings.weights:
            shown["layout"] = recipe.layout(self.settings, self.model_config(None).depth)
        return shown

    def run(self) -> Result:
        s = self.settings
        with _system_errors(), ExitStack() as self.stack:
            self.run_folder = self.stack.enter_context(closing(RunFolder(self.folder, s.keep_checkpoints)))
            self.checkpoint = self.run_folder.latest()
            world().in_turn(self.check_folder)
            model = self.open_model()
            self.open_sessions(model)
            del model
            if s.compile_only:
                return self.result
            if not s.no_training:
                world().alone(self.write_beside)
            trainer = self.open_trainer()
            if s.no_training or not self.checkpoint:
                trainer.log("validation", self.scores())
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
            self.listener.note(f"There is no checkpoint in {self.folder}, so the run starts from the beginning.")

    def open_model(self) -> onnx.ModelProto:
        s, origin = self.settings, self.checkpoint or self.settings.weights
        with self.advice_on_damage():
            pretrained = self.load(origin) if origin else None
        world().in_turn(lambda: self.open_data(pretrained))
        self.config = self.model_config(pretrained.config if pretrained else None)
        if s.vocab_length not in (None, self.config.vocab_size) and not self.checkpoint:
            self.listener.note(
                f"The model keeps all {self.config.vocab_size:,} tokens, not vocab_length's {s.vocab_length:,}."
            )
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

    def open_sessions(self, model: onnx.ModelProto) -> None:
        s, progress = self.settings, read_progress(self.checkpoint) if self.checkpoint else Progress()
        self.saved = progress.extra
        self.run_id = progress.extra.get("run", new_run_id())
        options = {name: getattr(s, name) for name in ("target", "backend", "precision", "schedule", "shards")}
        if self.validates:
            self.validator = self.stack.enter_context(Session(model, outputs=self.validation_outputs, **options))
        if s.no_training:
            if not self.validates:
                raise Error("With no_training and no validation data, there is nothing to do.")
            self.session = self.validator
            return
        if progress.extra.get("data", self.fingerprint) != self.fingerprint:
            about_data = [name for name in self.changed if s.options()[name].group in ("data", "model")]
            cause = f"the settings changed ({', '.join(about_data)})" if about_data else "its files changed"
            raise Error(f"{self.checkpoint} was trained on other data: {cause}. {_START_ANEW}")
        # The batch size may have changed, so the position is counted in rows.
        self.row_offset = progress.extra.get("rows", 0) - progress.step * self.rows_per_update
        self.steps_per_epoch = self.rows_per_epoch / self.rows_per_update
        self.steps = recipe.total_steps(s, self.steps_per_epoch, self.row_offset / self.rows_per_update)
        if self.steps < progress.step:
            raise Error(
                f"The run has made {progress.step} updates already, which is more than the {self.steps} asked for."
            )
        names = [tensor.name for tensor in model.graph.initializer]
        self.session = Session(
            model,
            loss="loss",
            outputs=self.outputs,
            optimizer=recipe.optimizer(s, self.config, self.steps, self.steps_per_epoch),
            trainable=self.trainable(names),
            reduction="sum" if s.gradient_reduction_type == "sum" else "weighted",
            accumulation=self.accumulation // s.replicas,
            replicas=s.replicas,
            shard_optimizer=s.shard_optimizer,
            recompute=s.recompute or None,
            memory=s.memory,
            seed=s.seed,
            **options,
        )
        self.stack.enter_context(self.session)
        if self.checkpoint:
            with self.advice_on_damage():
                self.session.restore(self.checkpoint)
            self.listener.note(
                f"Resuming from {self.checkpoint}" + "".join(f", with another {x}" for x in self.changed) + "."
            )
        self.first_rows = self.rows(0, s.micro_batch_size)
        self.session.compile({name: array.shape for name, array in self.first_rows.items()})
        self.listener.note(self.describe())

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
                self.listener.note(f"{label}: {listed(found, most=40)}.")

    def describe(self) -> str:
        c, s = self.config, self.settings
        batch = f"{self.accumulation} x {s.micro_batch_size} rows of {self.sequence_length}"
        epochs, rate = self.steps / self.steps_per_epoch, recipe.describe_rate(s, c, self.steps, self.steps_per_epoch)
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
            return Trainer(self.session, self, Periods(), loggers=logs)
        best, validate = None, float(s.steps_per_validation or 0)
        if s.patience or s.keep_best:
            if not self.validates:
                raise Error("To stop early or to keep the best weights, a run needs held-out data.")
            folder = None if s.no_model_save else self.run_folder
            best = Best(self.session, s.monitor or self.monitor, s.patience, bool(s.keep_best), folder)
            best.resume(self.saved)
            validate = validate or self.steps_per_epoch
        periods = Periods([s.steps_per_save, s.epochs_per_save * self.steps_per_epoch], validate, s.steps_per_log)
        return Trainer(self.session, self, periods, [], logs, self.run_folder, best, self.steps, self.listener.note)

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
            rows = self.rows(first, self.rows_per_update)
            return {name: array.reshape(self.accumulation, -1, *array.shape[1:]) for name, array in rows.items()}
        feeds = {name: np.zeros((self.accumulation, *x.shape), x.dtype) for name, x in self.first_rows.items()}
        for micro in own:
            for name, array in self.rows(first + micro * size, size).items():
                feeds[name][micro] = array
        return feeds

    def tokens(self, *masks: np.ndarray) -> float:
        """The real ones in an update, whichever ranks have read them."""
        own = sum(np.count_nonzero(mask.reshape(len(mask), -1), axis=1) for mask in masks)
        return float(np.max(world().gather(np.array(own).tolist()), axis=0).sum())

    def train(self, trainer: Trainer) -> None:
        self.listener.started(self.session.step, self.steps)
        self.skipped_in_a_row = 0
        trainer.run()
        if self.diverged():
            raise Error("The run diverged: its weights or its last loss are not finite. Lower the rate.")
        if self.session.skipped:
            self.listener.note(f"{self.session.skipped} updates were skipped, because their gradients were not finite.")
        if self.validates and self.session.step not in self.result.validations:
            trainer.validate(scheduled=False)
        trainer.finish()

    def logs(self, update: Update) -> Numbers:
        session, step = self.session, self.session.step
        numbers = self.measure(update) | {
            "learning_rate": session.optimizer.settings(step - 1).lr,
            "gradient_norm": session.gradient_norm,
            "loss_scale": session.loss_scale,
            "seconds": update.seconds,
        }
        self.result.updates[step] = numbers
        self.listener.updated(step, numbers)
        self.skipped_in_a_row = 0 if np.isfinite(session.gradient_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == _MOST_SKIPPED:
            raise Error(
                f"The gradients of the last {_MOST_SKIPPED} updates were not finite. Lower the rate or the loss scale."
            )
        return numbers

    def outputs_on(self, session: Session, rows: Callable[[int, int], Arrays], count: int) -> list[Arrays]:
        """For each micro-batch of the first `count` rows."""
        size = self.settings.micro_batch_size
        return [session.run(rows(start, min(size, count - start))) for start in range(0, count, size)]

    def scores(self) -> Numbers:
        if not self.validates:
            return {}
        if self.session is not self.validator:
            self.validator.set_weights(self.session.weights())
        step = None if self.settings.no_training else self.session.step
        numbers = self.result.validations[step or 0] = self.validate(self.validator)
        self.listener.validated(step, numbers)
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
        return {**config, "data": self.fingerprint, "rows": rows, "run": self.run_id}

    def export(self) -> None:
        if not self.settings.no_model_save:
            weights = self.session.weights()
            self.session.close()
            self.result.model = self.folder / "model.onnx"
            path, apart = self.result.model, self.settings.save_initializers_externally
            world().alone(lambda: write_onnx(self.inference_graph(weights), path, apart))
            self.listener.note(f"Wrote {self.result.model}.")


@contextmanager
def _system_errors() -> Iterator[None]:
    """A folder that may not be read, a name that is too long, or a disk that a logger finds full."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.") from error
