"""Pretraining: the next token."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx

from stageline.data.formats.megatron import TokenFile
from stageline.data.text import Inputs
from stageline.data.token_rows import SPLIT, TokenRows, read_split
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.gpt import corpus, llama
from stageline.models.gpt.config import PRESETS, Config
from stageline.models.gpt.network import training_model
from stageline.models.gpt.weights import CONVERTER
from stageline.models.training import recipe
from stageline.models.training.job import Result
from stageline.models.training.language_job import LanguageJob, LanguageSettings
from stageline.models.training.settings import FamilySettings, presets
from stageline.models.weights.converter import Pretrained
from stageline.train.callbacks import Callback
from stageline.train.options.schema import in_data, in_model
from stageline.train.options.types import Accepts, Count, Flag, Text, one_of

_USUAL_LENGTH, _VALIDATION_ROWS = 256, 512

Split = Annotated[tuple[float, ...], Accepts(SPLIT, "A,B,C", read_split)]


def pretrain(
    inputs: Inputs | None = None, *, config: PathLike | None = None, listener: Callback | None = None, **settings: Any
) -> Result:
    """Does what `stageline gpt pretrain` does. The keywords are its flags."""
    return Pretraining.start(inputs, config, listener, settings)


@dataclass(frozen=True)
class Settings(LanguageSettings):
    preset: Annotated[str, one_of(*PRESETS)] | None = presets(PRESETS)
    architecture: Annotated[str, one_of("gpt2", "llama")] | None = in_model(
        None, "of a preset: gpt2 or llama (default: gpt2)"
    )
    max_positional_length: Count | None = in_model(None, "rows of the position table (default: 1024)")
    sequence_length: Count | None = FamilySettings.revised(
        "sequence_length", about=f"tokens in a row (default: {_USUAL_LENGTH})"
    )
    split: Split | None = in_data(None, "shares to train, validate and test on, as 969,30,1")
    validation_rows: Count | None = in_data(
        None, f"most rows to score (default: {_VALIDATION_ROWS}; all with --no-training)"
    )
    separate_documents: Flag = in_data(True, "keep the documents in a row from seeing each other")
    text_field: Text = in_data("text", "the column of a table that holds the text", "text_column")

    exclusive = (*LanguageSettings.exclusive, ("held_out", "split"))


class Pretraining(LanguageJob):
    task, kind, converter = "gpt-pretrain", Settings, CONVERTER
    special_tokens = {"end": "<|endoftext|>"}  # noqa: RUF012

    settings: Settings
    config: Config

    def model_config(self, stored: Config | None) -> Config:
        s = self.settings
        own: dict[str, Any] = {"embedding_dropout": 0.0 if s.no_dropout else s.dropout_prob}
        own["max_positions"] = s.max_positional_length or (None if stored else max(1024, s.sequence_length or 0))
        if self.tokenizer and not stored:
            own |= {"start_token": self.tokenizer.end, "end_token": self.tokenizer.end}
        is_llama = s.architecture == "llama"
        if stored and s.architecture and isinstance(stored, llama.Config) != is_llama:
            raise Error(f"The architecture is {s.architecture}, but the weights are those of a {stored.model_type}.")
        presets = {name: llama.sized_as(preset) for name, preset in PRESETS.items()} if is_llama else PRESETS
        return recipe.model_config(s, presets, stored, self.vocab_size, **own)

    def open_data(self, pretrained: Pretrained[Config] | None) -> None:
        s = self.settings
        if not (inputs := (s.no_training and s.validation_files) or s.input_files):
            raise Error("Name the token files or the text to train on.")
        paths = corpus.find_corpus(inputs)
        self.open_tokenizer(pretrained, None if corpus.is_tokenised(paths) else corpus.read_texts(paths, s.text_field))
        positions = self.model_config(pretrained.config if pretrained else None).max_positions
        self.sequence_length = s.sequence_length or min(_USUAL_LENGTH, positions)
        rows = partial(TokenRows, length=self.sequence_length, separate_documents=s.separate_documents)

        sources, shares = [self.token_files(corpus.find_corpus(each)) for each in self.sources(inputs)], self.shares()
        parts = [rows(files, split=shares, seed=s.seed, shuffle=s.shuffle) for files in sources]
        for files, part in zip(sources, parts, strict=True):
            if not part.rows_per_epoch and not s.no_training:
                origin = paths[0] if len(parts) == 1 else files[0].path
                raise Error(f"There are {part.tokens} tokens to train on, in {origin}, which is too few.")
        self.data, files = self.blended(parts), list(itertools.chain(*sources))

        held = None
        if s.no_training and s.validation_files:  # of inputs that are split, the last share is the one to test on
            last = len(shares) - 1
            held = rows(files, split=shares, part=last) if s.split and inputs == s.input_files else rows(files)
        elif s.validation_files and not s.no_validation:
            held = rows(self.token_files(corpus.find_corpus(s.validation_files)))
        elif any(shares[1:2]) and not s.no_validation:
            held = rows(files, split=shares, part=1)
        self.held, self.most_held_rows = held, 0
        if held:
            if not held.rows_per_epoch:
                other = "other --validation-files" + ("" if s.no_training else ", or --no-validation")
                raise Error(f"There are {held.tokens} tokens to validate on. Hold out a larger share, or pass {other}.")
            most = s.validation_rows or (held.rows_per_epoch if s.no_training else _VALIDATION_ROWS)
            self.most_held_rows = min(held.rows_per_epoch, most)
        tokens = sum(part.tokens for part in parts)
        trained = "" if s.no_training else f"{tokens:,} tokens in {self.data.rows_per_epoch:,} rows to train on, and "
        self.note(f"{trained}{self.most_held_rows:,} rows to score")

    def shares(self) -> tuple[float, ...]:
        s = self.settings
        if s.held_out >= 1:
            raise Error(f"held_out must be below 1, not {s.held_out}.")
        return s.split or ((1,) if s.no_validation or s.validation_files else (1 - s.held_out, s.held_out))

    def token_files(self, paths: Sequence[Path]) -> list[TokenFile]:
        if corpus.is_tokenised(paths):
            files = [TokenFile(path, self.vocab_size) for path in paths]
            for file in files:
                file.survey()  # which shows at once if they are for another vocabulary
            return files
        if not self.tokenizer:
            raise Error(f"{paths[0]} is text. Give the tokenizer that made the token files as --tokenizer.")
        return [corpus.tokenised(paths, self.tokenizer, self.settings.text_field, self.folder)]

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        return training_model(self.config, weights, devices=devices, seed=self.settings.seed)
