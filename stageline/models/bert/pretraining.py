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
from stageline.models.bert.data import Dataset, generated, open_dataset, read_texts
from stageline.models.bert.data.opening import input_kind
from stageline.models.bert.graphs import pretraining_model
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
    heads = ("pooler", "mlm", "nsp")
    outputs = ("mlm_loss", "mlm_correct", "mlm_count", "nsp_loss", "nsp_correct", "nsp_count")

    data: Dataset

    def open_data(self, pretrained: Pretrained | None) -> None:
        s = self.settings
        size = pretrained.config.vocab_size if pretrained else s.vocab_length
        options: dict[str, Any] = {
            "packed": s.use_packed_sequence_format,
            "max_per_pack": s.max_sequences_per_pack,
            "mask_tokens": s.mask_tokens,
            "seed": s.seed,
        }
        if s.generated_data:
            self.without_vocabulary(pretrained)
            options |= {"sequence_length": s.sequence_length or 128, "histogram": s.length_histogram}
            self.data = generated(self.vocab_size, **options)
        else:
            self.open_files(size, pretrained, options)
        self.sequence_length = self.data.sequence_length
        depth = f"{self.data.sequences_per_row:.2f} to a row" if self.data.packed else "one to a row"
        self.note(f"{self.data.sequences:,} sequences, {depth}: packing efficiency {self.data.efficiency:.1%}")

    def open_files(self, size: int | None, pretrained: Pretrained | None, options: dict[str, Any]) -> None:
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
        self.data = open_dataset(files, vocabulary=vocabulary, sequence_length=s.sequence_length, **own, **options)
        self.vocabulary = self.data.vocabulary or vocabulary
        if self.vocabulary and pretrained and not vocabulary:
            check_fit(self.vocabulary, files[0], pretrained)
        needed = max(len(self.vocabulary) if self.vocabulary else Config.vocab_size, self.data.largest_token + 1)
        self.vocab_size = limit or max(size or 0, needed)

        if s.no_training and s.validation_files:
            self.held = self.data
        elif s.validation_files and not s.no_validation:
            options |= {"sequence_length": self.data.sequence_length, "seed": 0}
            self.held = open_dataset(s.validation_files, vocabulary=self.vocabulary, **options)
        elif s.held_out and not s.no_validation:
            try:
                self.data, self.held = self.data.split(s.held_out)
            except Error as error:
                raise Error(f"{error} Pass --validation-files or --no-validation.") from None

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        s = self.settings
        return pretraining_model(
            self.config, weights, packed=self.data.packed, devices=devices, mlm_loss=s.mlm_loss, seed=s.seed
        )

    def measure(self, outputs: Arrays) -> Numbers:
        numbers = {}
        for task in ("mlm", "nsp"):
            shares = outputs["nsp_count" if self.settings.mlm_loss == "sequence" else f"{task}_count"].astype(float)
            numbers[f"{task}_loss"] = float((outputs[f"{task}_loss"] * shares).sum() / max(shares.sum(), 1))
            numbers[f"{task}_accuracy"] = float(
                outputs[f"{task}_correct"].sum() / max(outputs[f"{task}_count"].sum(), 1)
            )
        return {"loss": numbers["mlm_loss"] + numbers["nsp_loss"], **numbers}
