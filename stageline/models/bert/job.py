"""What BERT's pretraining and fine-tuning share: the model and its vocabulary."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert import recipe
from stageline.models.bert.config import Config
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.data.tokenizer_options import FILES
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.resolving import resolve
from stageline.models.bert.settings import Settings
from stageline.models.bert.vocabularies import stored_vocabulary
from stageline.models.bert.weights import Pretrained, load
from stageline.models.bert.weights.huggingface import CONVERTER
from stageline.models.training.job import Job
from stageline.models.training.resolving import Note


class BertJob(Job):
    kind = Settings
    vocabulary_files = FILES
    converter = CONVERTER

    heads: tuple[str, ...]
    settings: Settings
    config: Config
    vocabulary: Vocabulary | None = None  # set by `open_data`

    @classmethod
    def resolve(cls, given: Mapping[str, Any], config: PathLike | None, note: Note) -> Settings:
        return resolve(cls.task, given, config, note)

    def load(self, origin: PathLike) -> Pretrained:
        return load(origin)

    def model_config(self, stored: Config | None) -> Config:
        return recipe.model_config(self.settings, stored, self.vocab_size, self.vocabulary)

    def trainable(self, names: Collection[str]) -> list[str]:
        return [name for name in recipe.trainable(self.settings, self.config) if name in names]

    def stored_vocabulary(self, pretrained: Pretrained | None, *, needed: bool) -> Vocabulary | None:
        """A run that is resumed has its own copy."""
        file = None if self.checkpoint else self.settings.vocab_file
        return stored_vocabulary(file, self.settings.do_lower_case, pretrained, needed=needed)

    def without_vocabulary(self, pretrained: Pretrained | None) -> None:
        """For generated data, whose tokens stand for nothing."""
        if self.settings.validation_files:
            raise Error("A run on generated data has nothing to learn, so it takes no validation files.")
        size = pretrained.config.vocab_size if pretrained else self.settings.vocab_length
        self.vocabulary, self.vocab_size = None, size or Config.vocab_size

    def write_vocabulary(self) -> None:
        if self.vocabulary:
            self.vocabulary.save_tokenizer(self.folder)

    def inference_graph(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        return inference_model(self.config, weights, heads=self.heads, devices=self.devices)
