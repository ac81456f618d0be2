"""Fine-tuning on pairs of texts."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import onnx

from stageline.data.pairs import Pair, read_pairs
from stageline.data.text import Inputs
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.t5.config import PRESETS, Config
from stageline.models.t5.network import training_model
from stageline.models.t5.rows import PairRows
from stageline.models.t5.weights import CONVERTER
from stageline.models.training import recipe
from stageline.models.training.job import Result
from stageline.models.training.language_job import LanguageJob, LanguageSettings
from stageline.models.training.settings import FamilySettings, Shares, presets
from stageline.models.weights.converter import Pretrained
from stageline.train.callbacks import Callback
from stageline.train.options.schema import in_data, in_model
from stageline.train.options.training import OptimizerName
from stageline.train.options.types import Count, Flag, Number, Text, one_of

_MOST_HELD = 2048  # pairs
_BATCH = 1024  # pairs that are tokenised together


def finetune(
    inputs: Inputs | None = None, *, config: PathLike | None = None, listener: Callback | None = None, **settings: Any
) -> Result:
    """Does what `stageline t5 finetune` does. The keywords are its flags."""
    return FineTuning.start(inputs, config, listener, settings)


@dataclass(frozen=True)
class Settings(LanguageSettings):
    preset: Annotated[str, one_of(*PRESETS)] | None = presets(PRESETS)
    num_layers: Count | None = FamilySettings.revised("num_layers", about="layers of the encoder, and of the decoder")
    decoder_layers: Count | None = in_model(None, "layers of the decoder, if it has another number")
    sequence_length: Count | None = FamilySettings.revised(
        "sequence_length", about="input tokens in a row (default: by the data)"
    )
    target_length: Count | None = in_data(None, "target tokens in a row (default: by the data)")
    input_weights: Shares | None = FamilySettings.revised("input_weights", only="gpt-pretrain")
    packed: Flag = in_data(True, "pack several pairs into a row")
    max_sequences_per_pack: Count | None = in_data(None, "most pairs in a row")
    input_field: Text | None = in_data(None, "field or column of the input (default: one with a usual name)")
    target_field: Text | None = in_data(None, "field or column of the target")
    prefix: Text | None = in_data(None, 'text to put before each input, such as "summarize: "')
    optimizer: OptimizerName = FamilySettings.revised("optimizer", default="adafactor")
    weight_decay: Number = FamilySettings.revised("weight_decay", default=0.0)

    fixed = (*LanguageSettings.fixed, "decoder_layers")


class FineTuning(LanguageJob):
    task, kind, converter = "t5-finetune", Settings, CONVERTER
    special_tokens = {"pad": "<pad>", "end": "</s>"}  # noqa: RUF012

    settings: Settings
    config: Config

    def model_config(self, stored: Config | None) -> Config:
        s = self.settings
        own: dict[str, Any] = {
            "decoder_layers": s.decoder_layers or s.num_layers or (s.preset and PRESETS[s.preset].layers)
        }
        if not stored:
            own["end_token"] = self.tokenizer and self.tokenizer.end
            own["head_size"] = s.hidden_size and s.attention_heads and max(1, s.hidden_size // s.attention_heads)
        return recipe.model_config(s, PRESETS, stored, self.vocab_size, **own)

    def open_data(self, pretrained: Pretrained[Config] | None) -> None:
        s = self.settings
        if not s.input_files and not (s.no_training and s.validation_files):
            raise Error("Name a file of pairs to train on: JSON Lines, or text with a tab between input and target.")
        held = self.read(s.validation_files) if s.validation_files and not s.no_validation else []
        pairs = [] if s.no_training and held else self.read(s.input_files)
        if not held and not s.no_validation and s.held_out:
            pairs, held = _split(pairs, s.held_out)
        self.open_tokenizer(pretrained, itertools.chain(*(pairs or held)))
        self.start_token = (pretrained.config.start_token if pretrained else None) or 0
        self.sequence_length = 0
        if not s.no_training:
            self.data = data = self.packed(pairs, "train on", seed=s.seed, shuffle=s.shuffle)
            self.sequence_length = data.length
        if held:
            self.held = self.packed(held, "score", shuffle=False)

    def read(self, files: Sequence[str]) -> list[Pair]:
        s = self.settings
        if not (pairs := read_pairs(files, s.input_field, s.target_field)):
            raise Error(f"There are no pairs in {files[0]}" + (", or in the other inputs." if files[1:] else "."))
        return [((s.prefix or "") + source, target) for source, target in pairs]

    def packed(self, pairs: Sequence[Pair], purpose: str, **order: Any) -> PairRows:
        s, tokens = self.settings, []
        assert self.tokenizer
        for start in range(0, len(pairs), _BATCH):
            texts = list(itertools.chain(*pairs[start : start + _BATCH]))
            tokens += [np.array([*ids, self.tokenizer.end]) for ids in self.tokenizer.encode(texts)]
        rows = PairRows(
            list(zip(tokens[::2], tokens[1::2], strict=True)),
            s.sequence_length,
            s.target_length,
            start_token=self.start_token,
            max_per_pack=s.max_sequences_per_pack if s.packed else 1,
            **order,
        )
        shape = f"{rows.rows_per_epoch:,} rows of {rows.length} and {rows.target_length} tokens"
        cut = f". {rows.cut:,} were cut to fit; see --sequence-length and --target-length" if rows.cut else ""
        self.note(f"{len(pairs):,} pairs to {purpose}, in {shape}: packing efficiency {rows.efficiency:.1%}{cut}")
        return rows

    def graph(self, weights: Mapping[str, np.ndarray], devices: int | list[int]) -> onnx.ModelProto:
        return training_model(self.config, weights, devices=devices, seed=self.settings.seed)


def _split(pairs: list[Pair], share: float) -> tuple[list[Pair], list[Pair]]:
    """Holds out inputs from all over the data, each with all its targets, so that no input is on both sides."""
    inputs = list(dict.fromkeys(source for source, _ in pairs))
    if not share < 1 or len(inputs) < 2:
        raise Error(f"Cannot hold out {share:.0%} of {len(inputs)} inputs. Give --validation-files or --no-validation.")
    count = min(max(1, round(share * len(inputs))), len(inputs) - 1, _MOST_HELD)
    held = {inputs[(2 * turn + 1) * len(inputs) // (2 * count)] for turn in range(count)}
    return [pair for pair in pairs if pair[0] not in held], [pair for pair in pairs if pair[0] in held]
