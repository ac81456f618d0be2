"""What pretraining and fine-tuning share: starting or resuming, the loop, validation, checkpoints and the result."""

import json
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx

from stageline.ir.errors import Error, listed
from stageline.ir.files import atomic
from stageline.models.bert import recipe, resolving
from stageline.models.bert.conversion import write_onnx
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.settings import Settings
from stageline.models.bert.weights import Pretrained, load
from stageline.runtime import loggers
from stageline.runtime.interrupts import Interrupted, one_interrupt
from stageline.runtime.loop import Arrays, Update, train
from stageline.runtime.run_folder import RunFolder
from stageline.runtime.session import Session

Numbers = dict[str, float]

_MOST_SKIPPED = 50  # updates in a row whose gradients are not finite


class Listener:
    """Hears how a run goes. This one says nothing; override what you want to show."""

    def note(self, text: str) -> None: ...

    def started(self, step: int, steps: int) -> None: ...

    def updated(self, step: int, numbers: Mapping[str, float]) -> None: ...

    def validated(self, step: int, numbers: Mapping[str, float]) -> None: ...


@dataclass
class Result:
    folder: Path
    model: Path | None = None  # the trained model, for inference
    updates: dict[int, Numbers] = field(default_factory=dict)  # by the number of updates made so far
    validations: dict[int, Numbers] = field(default_factory=dict)


class Job:
    """A task supplies the data, the graph and the numbers."""

    task: ClassVar[str]
    heads: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]]
    validation_outputs: ClassVar[tuple[str, ...]]

    # Set by `open_data`
    vocabulary: Vocabulary | None
    vocab_size: int
    sequence_length: int
    rows_per_epoch: int
    fingerprint: str
    validates: bool

    def __init__(self, settings: Settings, listener: Listener) -> None:
        self.settings, self.listener = settings, listener
        self.folder = Path(settings.checkpoint_dir or ".")
        self.result = Result(self.folder)
        self.accumulation = recipe.accumulation(settings)
        self.rows_per_update = self.accumulation * settings.micro_batch_size
        self.logs: list[loggers.Log] = []

    def open_data(self, pretrained: Pretrained | None) -> None:
        raise NotImplementedError

    def rows(self, start: int, count: int) -> Arrays:
        raise NotImplementedError

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        raise NotImplementedError

    def measure(self, update: Update) -> Numbers:
        raise NotImplementedError

    def validate(self, session: Session) -> Numbers:
        raise NotImplementedError

    def given_vocabulary(self, pretrained: Pretrained | None) -> Vocabulary | None:
        s = self.settings
        if s.vocab_file:
            return Vocabulary.load(s.vocab_file, s.do_lower_case)
        if pretrained and pretrained.vocabulary:
            return Vocabulary.load(
                pretrained.vocabulary, pretrained.lower_case if s.do_lower_case is None else s.do_lower_case
            )
        return None

    def run(self) -> Result:
        s, existed = self.settings, self.folder.exists()
        with ExitStack() as self.stack:
            self.stack.callback(_remove_if_unused, self.folder, existed)
            self.run_folder = self.stack.enter_context(closing(RunFolder(self.folder)))
            checkpoint = self.run_folder.latest()
            if checkpoint and not s.resume:
                raise Error(f"{self.folder} already holds a run. Continue it with --resume, or choose another folder.")
            self.open_sessions(checkpoint)
            if s.compile_only:
                return self.result
            if not s.no_training:
                self.write_beside()
            self.open_logs()
            if s.no_training or not checkpoint:
                self.evaluate()
            if not s.no_training:
                self.train()
                self.evaluate()
                self.export()
        return self.result

    def open_sessions(self, checkpoint: Path | None) -> None:
        s, origin = self.settings, checkpoint or self.settings.weights
        pretrained = load(origin) if origin else None
        self.open_data(pretrained)
        self.config = recipe.model_config(s, pretrained.config if pretrained else None, self.vocab_size)
        if self.sequence_length > self.config.max_positions:
            raise Error(
                f"sequence_length is {self.sequence_length}, but the model has {self.config.max_positions} positions."
            )
        self.devices = recipe.layout(s, self.config.layers)
        model = self.graph(pretrained.weights if pretrained else {}, self.devices)
        names = [tensor.name for tensor in model.graph.initializer]
        if pretrained and not checkpoint:
            self.list_differences(pretrained, names)
        del pretrained

        options: dict[str, Any] = {"backend": s.backend, "schedule": s.schedule}
        if self.validates:
            self.validator = self.stack.enter_context(Session(model, outputs=self.validation_outputs, **options))
        if s.no_training:
            if not self.validates:
                raise Error("With no_training and no validation data, there is nothing to do.")
            self.session, self.steps, self.run_id = self.validator, 0, uuid.uuid4().hex[:12]
            return
        self.steps_per_epoch = self.rows_per_epoch / self.rows_per_update
        self.steps = recipe.total_steps(s, self.steps_per_epoch)
        self.session = Session(
            model,
            loss="loss",
            outputs=self.outputs,
            optimizer=recipe.optimizer(s, self.config, self.steps, self.steps_per_epoch),
            trainable=[name for name in recipe.trainable(s, self.config) if name in set(names)],
            reduction="sum" if s.gradient_reduction_type == "sum" else "weighted",
            accumulation=self.accumulation,
            recompute=s.recompute,
            seed=s.seed,
            **options,
        )
        self.stack.enter_context(self.session)
        self.resume_from(checkpoint)
        self.session.compile({name: array.shape for name, array in self.rows(0, s.micro_batch_size).items()})
        self.listener.note(self.describe())

    def list_differences(self, pretrained: Pretrained, names: list[str]) -> None:
        unused = [*pretrained.unused, *(name for name in pretrained.weights if name not in set(names))]
        fresh = [name for name in names if name not in pretrained.weights]
        for label, found in (("Not used", unused), ("Freshly initialised", fresh)):
            if found:
                self.listener.note(f"{label}: {listed(found, most=40)}.")

    def resume_from(self, checkpoint: Path | None) -> None:
        extra = self.session.restore(checkpoint) if checkpoint else {}
        if extra.get("data", self.fingerprint) != self.fingerprint:
            advice = "To go on from its weights with other data, give it as --weights to a new run."
            raise Error(f"{checkpoint} was trained on other data, or with another seed or packing. {advice}")
        self.run_id = extra.get("run", uuid.uuid4().hex[:12])
        # The batch size may have changed, so the position is counted in rows.
        self.row_offset = extra.get("rows", 0) - self.session.step * self.rows_per_update
        if checkpoint:
            self.listener.note(f"Resuming from {checkpoint}.")

    def describe(self) -> str:
        c, s = self.config, self.settings
        model = f"BERT with {c.layers} layers, width {c.hidden_size}, {c.heads} heads and {c.vocab_size:,} tokens"
        batch = f"{self.accumulation} x {s.micro_batch_size} rows of {self.sequence_length}"
        epochs, rate = self.steps / self.steps_per_epoch, recipe.peak_rate(s, c)
        updates = f"{self.steps:,} updates of {batch} ({epochs:.3g} epochs), {s.optimizer} at {rate:.3g}"
        return f"{model}\n{updates}\n\n{self.session.report()}\n"

    def write_beside(self) -> None:
        """What it takes to resume the run, and to use its model."""
        resolving.store(self.settings, self.task, self.folder)
        if self.vocabulary:
            self.vocabulary.save(self.folder / "vocab.txt")
            with atomic(self.folder / "tokenizer_config.json") as scratch:
                scratch.write_text(json.dumps({"do_lower_case": self.vocabulary.lower_case}) + "\n")

    def open_logs(self) -> None:
        s = self.settings
        if s.tensorboard:
            self.logs.append(
                self.stack.enter_context(loggers.tensorboard(self.folder / "tensorboard", self.session.step))
            )
        if s.wandb:
            self.logs.append(
                self.stack.enter_context(loggers.weights_and_biases(self.folder, s.wandb_project, self.run_id, vars(s)))
            )

    def batch(self, step: int) -> Arrays:
        rows = self.rows(self.row_offset + step * self.rows_per_update, self.rows_per_update)
        return {name: array.reshape(self.accumulation, -1, *array.shape[1:]) for name, array in rows.items()}

    def train(self) -> None:
        self.listener.started(self.session.step, self.steps)
        self.skipped_in_a_row = 0
        with one_interrupt():
            try:
                for update in train(self.session, self.batch, self.steps):
                    self.after(update)
                self.save()
            except Interrupted:
                if path := self.save():
                    self.listener.note(
                        f"Stopped after {self.session.step} updates, and saved {path}. Continue with --resume."
                    )
                raise

    def after(self, update: Update) -> None:
        s, session, step = self.settings, self.session, self.session.step
        numbers = self.measure(update) | {
            "learning_rate": session.optimizer.settings(step - 1).lr,
            "gradient_norm": session.gradient_norm,
            "seconds": update.seconds,
        }
        self.result.updates[step] = numbers
        self.listener.updated(step, numbers)
        if step % s.steps_per_log == 0 or step == self.steps:
            self.log(step, "train", numbers)
        self.skipped_in_a_row = 0 if np.isfinite(session.gradient_norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == _MOST_SKIPPED:
            raise Error(
                f"The gradients of the last {_MOST_SKIPPED} updates were not finite. Lower the rate or the loss scale."
            )
        periods = [s.steps_per_save, s.epochs_per_save * self.steps_per_epoch]
        if any(period > 0 and step // period > (step - 1) // period for period in periods):
            self.save()
        if s.steps_per_validation and step % s.steps_per_validation == 0:
            self.evaluate()

    def log(self, step: int, prefix: str, numbers: Numbers) -> None:
        for log in self.logs:
            log(step, {f"{prefix}/{name}": number for name, number in numbers.items()})

    def evaluate(self) -> None:
        step = 0 if self.settings.no_training else self.session.step
        if self.validates and step not in self.result.validations:
            if self.session is not self.validator:
                self.validator.set_weights(self.session.weights())
            numbers = self.result.validations[step] = self.validate(self.validator)
            self.listener.validated(step, numbers)
            self.log(step, "validation", numbers)

    def save(self) -> Path | None:
        if self.settings.no_model_save:
            return None
        rows = self.row_offset + self.session.step * self.rows_per_update
        extra = {"bert_config": self.config.to_json(), "data": self.fingerprint, "rows": rows, "run": self.run_id}
        return self.run_folder.save(self.session, extra, self.settings.keep_checkpoints)

    def export(self) -> None:
        if not self.settings.no_model_save:
            weights = self.session.weights()
            self.session.close()
            self.result.model = self.folder / "model.onnx"
            model = inference_model(self.config, weights, heads=self.heads, devices=self.devices)
            write_onnx(model, self.result.model, self.settings.save_initializers_externally)
            self.listener.note(f"Wrote {self.result.model}.")


def _remove_if_unused(folder: Path, existed: bool) -> None:
    """A run that failed to start leaves no empty folder behind."""
    if not existed and folder.is_dir() and [path.name for path in folder.iterdir()] == [".lock"]:
        (folder / ".lock").unlink()
        folder.rmdir()
