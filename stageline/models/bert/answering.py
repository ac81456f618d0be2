"""Question answering on SQuAD: fine-tuning, predicting and scoring."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stageline.data.datasets import ArrayRows, Arrays
from stageline.data.text import Inputs, find_files
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert import squad_data
from stageline.models.bert.data.sequences import row_length
from stageline.models.bert.graphs import squad_model
from stageline.models.bert.job import BertJob
from stageline.models.bert.squad_data.decoding import PREDICTIONS
from stageline.models.bert.squad_data.examples import Example
from stageline.models.bert.vocabularies import learnt_vocabulary
from stageline.models.bert.weights import Pretrained
from stageline.models.training import runs
from stageline.models.training.job import Numbers, Result
from stageline.runtime.distributed.world import world
from stageline.train.callbacks import Callback

_GENERATED_ROWS = 1024


def squad(
    inputs: Inputs | None = None, *, config: PathLike | None = None, listener: Callback | None = None, **settings: Any
) -> Result:
    """Does what `stageline bert squad` does. The keywords are its flags."""
    return Answering.start(inputs, config, listener, settings)


class Answering(BertJob):
    task = "squad"
    monitor = "f1"
    heads = ("squad",)
    outputs = ("loss",)

    @property
    def results_folder(self) -> Path:
        return Path(os.path.expanduser(self.settings.squad_results_dir or self.folder))

    def check_folder(self) -> None:
        super().check_folder()
        s, folder = self.settings, self.results_folder
        restarted = s.resume or (not s.no_training and runs.has_settings(self.folder))
        if (folder / PREDICTIONS).exists() and not restarted:
            raise Error(f"{folder} holds a {PREDICTIONS}, which the run would replace. Choose another folder.")

    def open_data(self, pretrained: Pretrained | None) -> None:
        s = self.settings
        self.sequence_length = s.sequence_length or min(384, pretrained.config.max_positions if pretrained else 384)
        if s.generated_data:
            self.without_vocabulary(pretrained)
            self.data = ArrayRows(_generated(self.vocab_size, self.sequence_length, s.seed), s.seed, s.shuffle)
        else:
            self.open_files(pretrained)

    def open_files(self, pretrained: Pretrained | None) -> None:
        s = self.settings
        if not s.input_files and not (s.no_training and s.validation_files):
            raise Error("Name a file in SQuAD's format to train or predict on, or pass --generated-data.")
        if s.no_training and not (pretrained and "squad" in pretrained.heads):
            raise Error("Predicting needs --weights that have a SQuAD head. Fine-tune first.")
        held = [] if s.no_validation else _read(s.validation_files)
        examples = [] if s.no_training and held else _read(s.input_files)
        if not held and not s.no_validation and s.held_out:
            examples, held = _split(examples, s.held_out)
        if not s.no_training and (unlabelled := [x.id for x in examples if not x.answers and not x.unanswerable]):
            raise Error(f"The question {unlabelled[0]!r} has no answer to train on. To predict, pass --no-training.")

        texts = dict.fromkeys(text for example in examples for text in (example.context, example.question))
        vocabulary = self.stored_vocabulary(pretrained, needed=True)
        self.vocabulary = vocabulary or learnt_vocabulary(texts, s.vocab_length, s.do_lower_case)
        self.vocab_size = max(s.vocab_length or 0, len(self.vocabulary))
        if twice := [name for name, count in Counter(example.id for example in held).items() if count > 1]:
            raise Error(f"Two of the files to predict on have a question with the id {twice[0]!r}.")
        if held:
            self.windows = squad_data.features(held, self.vocabulary, self.sequence_length)
            self.held = ArrayRows(self.windows.inputs, shuffle=False)
        if not s.no_training:
            arrays = squad_data.features(examples, self.vocabulary, self.sequence_length).arrays
            self.data = ArrayRows(arrays, s.seed, s.shuffle)
        self.note(f"{0 if s.no_training else len(examples):,} questions to train on, and {len(held):,} to predict")

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        return squad_model(self.config, weights, devices=devices, seed=self.settings.seed)

    def measure(self, outputs: Arrays) -> Numbers:
        return {"loss": float(outputs["loss"].mean())}

    def validate(self, batches: Iterator[Arrays]) -> Numbers:
        logits = self.session.predict(batches, outputs=["start_logits", "end_logits"])
        candidates = squad_data.decode(self.windows, logits["start_logits"], logits["end_logits"])
        world().alone(lambda: squad_data.write_predictions(candidates, self.results_folder))
        if not any(example.answers or example.unanswerable for example in self.windows.examples):
            return {}
        return squad_data.score(self.windows.examples, squad_data.best_answers(candidates))


def _generated(vocab_size: int, length: int, seed: int) -> Arrays:
    """Full rows of random tokens, each with a random span for its answer."""
    random, shape = np.random.default_rng(seed), (_GENERATED_ROWS, row_length(length))
    starts, ends = np.sort(random.integers(length, size=(2, _GENERATED_ROWS)), axis=0)
    return {
        "input_ids": random.integers(vocab_size, size=shape),
        "token_type_ids": np.broadcast_to(np.arange(length) >= length // 4, shape).astype(np.int64),
        "attention_mask": np.ones(shape, np.int64),
        "start_labels": starts,
        "end_labels": ends,
    }


def _read(files: Sequence[str]) -> list[Example]:
    return [example for path in (find_files(files) if files else []) for example in squad_data.read_examples(path)]


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Holds out the last paragraphs, so that no context is on both sides."""
    contexts = list(dict.fromkeys(example.context for example in examples))
    if not share < 1 or len(contexts) < 2:
        raise Error(
            f"Cannot hold out {share:.0%} of {len(contexts)} paragraphs. Give --validation-files or --no-validation."
        )
    held = set(contexts[-min(max(1, round(share * len(contexts))), len(contexts) - 1) :])
    return [x for x in examples if x.context not in held], [x for x in examples if x.context in held]
