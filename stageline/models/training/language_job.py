"""What the runs of models that predict the next token share: the tokenizer, the scores and the validation."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import onnx

from stageline.data.datasets import Arrays
from stageline.data.tokenizer import FILES, Tokenizer
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.training.job import Job, Numbers
from stageline.models.training.settings import FamilySettings
from stageline.models.weights.converter import Pretrained
from stageline.train.options.schema import in_data
from stageline.train.options.types import PathOrName


@dataclass(frozen=True)
class LanguageSettings(FamilySettings):
    tokenizer: PathOrName | None = in_data(
        None,
        "tokenizer.json, a folder or a hub name (default: the weights' own, or learnt from the text)",
    )

    fixed = (*FamilySettings.fixed, "tokenizer")


class LanguageJob(Job):
    outputs = ("loss", "correct", "count")
    vocabulary_files = FILES
    special_tokens: ClassVar[dict[str, str]]  # for a tokenizer that is learnt

    settings: LanguageSettings
    tokenizer: Tokenizer | None = None

    def load(self, origin: PathLike) -> Pretrained[Any]:
        return self.converter.load(origin)

    def open_tokenizer(self, pretrained: Pretrained[Any] | None, texts: Iterable[str] | None) -> Tokenizer | None:
        """The one named, or the weights' own, or one learnt from `texts`. With no texts, there need be none."""
        s, own = self.settings, pretrained.tokenizer if pretrained else None
        named = None if self.checkpoint else s.tokenizer  # a run that is resumed has its own copy
        self.tokenizer = Tokenizer.load(source) if (source := named or own) else None
        if not self.tokenizer and texts is not None:
            if pretrained:
                raise Error(
                    "The weights have no tokenizer beside them. Give the one they were trained with as --tokenizer."
                )
            self.note("Learning a vocabulary of byte pairs from the text.")
            self.tokenizer = Tokenizer.learn(texts, s.vocab_length, **self.special_tokens)
        size = self.tokenizer.size if self.tokenizer else 0
        usual = self.converter.kind().vocab_size
        self.vocab_size = pretrained.config.vocab_size if pretrained else max(s.vocab_length or 0, size) or usual
        if size > self.vocab_size:
            raise Error(
                f"The tokenizer of {source} has {size:,} tokens, and the weights have only {self.vocab_size:,}."
            )
        if self.tokenizer and named and own and _differs(self.tokenizer, own):
            warnings.warn(f"The tokenizer of {named} is not the weights' own, in {own}.", stacklevel=2)
        return self.tokenizer

    def write_vocabulary(self) -> None:
        if self.tokenizer:
            self.tokenizer.save(self.folder)

    def trainable(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.settings.update_embedding_dict or name != "tokens/table"]

    def measure(self, outputs: Arrays) -> Numbers:
        counts = outputs["count"].astype(float)
        total = max(counts.sum(), 1)
        loss, correct = (outputs["loss"] * counts).sum(), outputs["correct"].sum()
        return {"loss": float(loss / total), "accuracy": float(correct / total)}

    def inference_graph(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        return self.converter.inference_model(self.config, weights, devices=self.devices)


def _differs(chosen: Tokenizer, own: PathLike) -> bool:
    try:
        return Tokenizer.load(own).vocabulary != chosen.vocabulary
    except Error:  # which may be why another was named
        return False
