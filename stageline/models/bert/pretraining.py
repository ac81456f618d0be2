"""Pretraining: masked words and next sentences."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from stageline.data.text import Inputs
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.data import Dataset, Vocabulary, generated, input_kind, open_dataset, read_texts
from stageline.models.bert.graphs import pretraining_model
from stageline.models.bert.job import Job, Listener, Numbers, Result
from stageline.models.bert.resolving import resolve
from stageline.models.bert.weights import Pretrained
from stageline.runtime.loop import Arrays, Update
from stageline.runtime.session import Session

LEARNT_TOKENS = 8192
_GOOGLES_TOKENS = 30522


def pretrain(
    inputs: Inputs | None = None, *, config: PathLike | None = None, listener: Listener | None = None, **settings: Any
) -> Result:
    """Does what `stageline bert pretrain` does. The keywords are its flags."""
    listener = listener or Listener()
    given = settings if inputs is None else {"input_files": inputs, **settings}
    return Pretraining(resolve("pretrain", given, config, listener.note), listener).run()


class Pretraining(Job):
    task = "pretrain"
    heads = ("pooler", "mlm", "nsp")
    outputs = validation_outputs = ("mlm_loss", "mlm_correct", "mlm_count", "nsp_loss", "nsp_correct", "nsp_count")

    def open_data(self, pretrained: Pretrained | None) -> None:
        s = self.settings
        size = pretrained.config.vocab_size if pretrained else s.vocab_length
        self.vocabulary = self.given_vocabulary(pretrained)
        options: dict[str, Any] = {
            "packed": s.use_packed_sequence_format,
            "max_per_pack": s.max_sequences_per_pack,
            "mask_tokens": s.mask_tokens,
            "seed": s.seed,
        }
        self.held: Dataset | None = None
        if s.generated_data:
            size = size or _GOOGLES_TOKENS
            self.data = generated(
                size, sequence_length=s.sequence_length or 128, histogram=s.length_histogram, **options
            )
        else:
            size = self.open_files(size, pretrained is not None, options)
        self.vocabulary = self.data.vocabulary or self.vocabulary
        self.vocab_size = size or (
            len(self.vocabulary) if self.vocabulary else max(_GOOGLES_TOKENS, self.data.largest_token + 1)
        )
        self.sequence_length, self.rows_per_epoch = self.data.sequence_length, self.data.rows_per_epoch
        self.fingerprint, self.validates = self.data.fingerprint, self.held is not None
        depth = f"{self.data.sequences_per_row:.2f} to a row" if self.data.packed else "one to a row"
        self.listener.note(f"{self.data.sequences:,} sequences, {depth}: packing efficiency {self.data.efficiency:.1%}")

    def open_files(self, size: int | None, has_weights: bool, options: dict[str, Any]) -> int | None:
        s = self.settings
        if not s.input_files:
            raise Error("Name the text, prepared folder or records to train on, or pass --generated-data.")
        kind = input_kind(s.input_files)
        if kind == "text" and not self.vocabulary:
            if has_weights:
                raise Error(
                    "The weights have no vocab.txt beside them. Give the one they were trained with as --vocab-file."
                )
            self.listener.note("Learning a WordPiece vocabulary from the text.")
            texts = read_texts(s.input_files, s.text_field)
            self.vocabulary = Vocabulary.train(texts, size or LEARNT_TOKENS, s.do_lower_case is not False)
        options |= {"vocab_size": size, "field": s.text_field, "work_folder": self.folder}
        own: dict[str, Any] = {
            "shuffle": s.shuffle,
            "duplication_factor": s.duplication_factor,
            "sequence_length": s.sequence_length,
        }
        self.data = open_dataset(s.input_files, vocabulary=self.vocabulary, **own, **options)
        if s.validation_files and not s.no_validation:
            options |= {"sequence_length": self.data.sequence_length, "seed": 0}
            self.held = open_dataset(s.validation_files, vocabulary=self.data.vocabulary or self.vocabulary, **options)
        elif s.no_training:
            self.held = self.data
        elif s.held_out and not s.no_validation:
            self.data, self.held = self.data.split(s.held_out)
        return size

    def rows(self, start: int, count: int) -> Arrays:
        return self.data.rows(start, count)

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        s = self.settings
        return pretraining_model(
            self.config, weights, packed=self.data.packed, devices=devices, mlm_loss=s.mlm_loss, seed=s.seed
        )

    def measure(self, update: Update) -> Numbers:
        tokens = np.count_nonzero(update.feeds["sequence_ids" if self.data.packed else "attention_mask"])
        return self.combine(update.outputs) | {"tokens": float(tokens)}

    def validate(self, session: Session) -> Numbers:
        assert self.held
        size, rows = self.settings.micro_batch_size, self.held.rows_per_epoch
        parts = [session.run(self.held.rows(start, min(size, rows - start))) for start in range(0, rows, size)]
        return self.combine({name: np.array([part[name] for part in parts]) for name in self.outputs})

    def combine(self, outputs: Arrays) -> Numbers:
        """The micro-batches' numbers, as those of one big batch."""
        numbers = {}
        for task in ("mlm", "nsp"):
            shares = outputs["nsp_count" if self.settings.mlm_loss == "sequence" else f"{task}_count"].astype(float)
            numbers[f"{task}_loss"] = float((outputs[f"{task}_loss"] * shares).sum() / max(shares.sum(), 1))
            numbers[f"{task}_accuracy"] = float(
                outputs[f"{task}_correct"].sum() / max(outputs[f"{task}_count"].sum(), 1)
            )
        return {"loss": numbers["mlm_loss"] + numbers["nsp_loss"], **numbers}
