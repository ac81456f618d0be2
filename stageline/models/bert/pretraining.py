"""Pretraining: masked words and next sentences."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from stageline.data.datasets import Arrays
from stageline.data.text import Inputs
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.config import Config
from stageline.models.bert.data import Dataset, Objective, generated, open_dataset, read_texts
from stageline.models.bert.data.opening import input_kind
from stageline.models.bert.graphs import predicts_next_sentence, pretraining_model
from stageline.models.bert.job import BertJob
from stageline.models.bert.vocabularies import check_fit, learnt_vocabulary
from stageline.models.bert.weights import Pretrained
from stageline.models.training.job import Numbers, Result
from stageline.train.callbacks import Callback


def pretrain(
    inputs: Inputs | None = None, *, config: PathLike | None = None, listener: Callback | None = None, **settings: Any
) -> Result:
    """Does what `stageline bert pretrain` does. The keywords are its flags."""
    return Pretraining.start(inputs, config, listener, settings)


class Pretraining(BertJob):
    task = "pretrain"

    def open_data(self, pretrained: Pretrained | None) -> None:
        s = self.settings
        size = pretrained.config.vocab_size if pretrained else s.vocab_length
        self.choose_tasks(pretrained.config if pretrained else self.model_config(None))
        objective = Objective(
            Objective.mask_rate if s.mask_rate is None else s.mask_rate,
            bool(s.whole_word_masking),
            self.next_sentence,
            not self.next_sentence if s.whole_documents is None else s.whole_documents,
        )
        options: dict[str, Any] = {
            "packed": s.use_packed_sequence_format,
            "max_per_pack": s.max_sequences_per_pack,
            "mask_tokens": s.mask_tokens,
            "seed": s.seed,
            "objective": objective,
        }
        if s.generated_data:
            self.without_vocabulary(pretrained)
            options |= {"sequence_length": s.sequence_length or 128, "histogram": s.length_histogram}
            parts = [generated(self.vocab_size, **options)]
        else:
            parts = self.open_files(size, pretrained, options)
        self.data, self.sequence_length = self.blended(parts), max(part.sequence_length for part in parts)
        for part in parts:
            depth = f"{part.sequences_per_row:.2f} to a row" if part.packed else "one to a row"
            self.note(f"{part.sequences:,} sequences, {depth}: packing efficiency {part.efficiency:.1%}")

    def choose_tasks(self, config: Config) -> None:
        self.next_sentence = predicts_next_sentence(config, self.settings.next_sentence)
        self.tasks = ("mlm", "nsp") if self.next_sentence else ("mlm",)
        self.heads = ("pooler", *self.tasks) if self.next_sentence else self.tasks
        self.outputs = tuple(f"{task}_{name}" for task in self.tasks for name in ("loss", "correct", "count"))
        if self.settings.mlm_loss == "sequence" and not self.next_sentence:
            self.outputs += ("nsp_count",)

    def open_files(self, size: int | None, pretrained: Pretrained | None, options: dict[str, Any]) -> list[Dataset]:
        """The rows to train on, of each source."""
        s = self.settings
        files = (s.no_training and s.validation_files) or s.input_files
        if not files:
            raise Error("Name the text, prepared folder or records to train on, or pass --generated-data.")
        kind = input_kind(files)
        vocabulary = self.stored_vocabulary(pretrained, needed=kind == "text")
        if kind == "text" and not vocabulary:
            self.note("Learning a WordPiece vocabulary from the text.")
            vocabulary = learnt_vocabulary(read_texts(files, s.text_field), size, s.do_lower_case)
        if kind == "prepared" and not s.vocab_file:
            vocabulary = None  # the shards have their own
        # Ids beyond the model's table become [UNK] in stored examples. For text, a new model's table is made to fit.
        limit = size if pretrained or kind in ("tfrecord", "binary") else None
        options |= {"vocab_size": limit, "field": s.text_field, "work_folder": self.folder}
        own: dict[str, Any] = {"shuffle": s.shuffle, "duplication_factor": s.duplication_factor}
        parts: list[Dataset] = []
        for source in self.sources(files):
            shared = parts[0].vocabulary if parts else vocabulary
            parts.append(open_dataset(source, vocabulary=shared, sequence_length=s.sequence_length, **own, **options))
        self.vocabulary = parts[0].vocabulary or vocabulary
        if self.vocabulary and pretrained and not vocabulary:
            check_fit(self.vocabulary, files[0], pretrained)
        largest = max(part.largest_token for part in parts)
        needed = max(len(self.vocabulary) if self.vocabulary else Config.vocab_size, largest + 1)
        self.vocab_size = limit or max(size or 0, needed)
        return self.hold_out(parts, options)

    def hold_out(self, parts: list[Dataset], options: dict[str, Any]) -> list[Dataset]:
        """Sets the held-out rows, and returns those that are left."""
        s = self.settings
        if s.no_training and s.validation_files:
            self.held = self.blended(parts, weighted=False)
        elif s.validation_files and not s.no_validation:
            options |= {"sequence_length": parts[0].sequence_length, "seed": 0}
            self.held = open_dataset(s.validation_files, vocabulary=self.vocabulary, **options)
        elif s.held_out and not s.no_validation:
            try:
                kept, held = zip(*(part.split(s.held_out) for part in parts), strict=True)
            except Error as error:
                raise Error(f"{error} Pass --validation-files or --no-validation.") from None
            parts, self.held = list(kept), self.blended(held, weighted=False)
        return parts

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        s = self.settings
        options: dict[str, Any] = {"mlm_loss": s.mlm_loss, "next_sentence": self.next_sentence, "seed": s.seed}
        return pretraining_model(self.config, weights, packed=s.use_packed_sequence_format, devices=devices, **options)

    def measure(self, outputs: Arrays) -> Numbers:
        numbers = {}
        for task in self.tasks:
            shares = outputs["nsp_count" if self.settings.mlm_loss == "sequence" else f"{task}_count"].astype(float)
            correct, count = outputs[f"{task}_correct"].sum(), outputs[f"{task}_count"].sum()
            numbers[f"{task}_loss"] = float((outputs[f"{task}_loss"] * shares).sum() / max(shares.sum(), 1))
            numbers[f"{task}_accuracy"] = float(correct / max(count, 1))
        return {"loss": sum(numbers[f"{task}_loss"] for task in self.tasks), **numbers}
