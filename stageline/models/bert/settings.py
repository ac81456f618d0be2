"""What a BERT run can be told, beyond the shared settings."""

from dataclasses import dataclass
from typing import Annotated, Any

from stageline.models.bert.config import PRESETS
from stageline.models.training.settings import FamilySettings, Shares, presets
from stageline.train.options.schema import in_data, in_model, in_run
from stageline.train.options.types import Count, Flag, Number, Path, PathOrName, Text, one_of

ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "sgelu": "quick_gelu", "lrelu": "leaky_relu", "relu": "relu"}

_MODERN: dict[str, Any] = {
    "mask_rate": 0.3,
    "next_sentence": False,
    "optimizer": "muon",
    "momentum": 0.95,
    "beta2": 0.98,
    "learning_rate_function": "wsd",
}
_FROM_SCRATCH = {"architecture": "modern"}


@dataclass(frozen=True)
class Settings(FamilySettings):
    preset: Annotated[str, one_of(*PRESETS)] | None = presets(PRESETS)
    weights: PathOrName | None = FamilySettings.revised("weights", aliases=("tf_checkpoint", "onnx_checkpoint"))
    ff_size: Count | None = FamilySettings.revised("ff_size", aliases=("ff_size__",))
    sequence_length: Count | None = FamilySettings.revised(
        "sequence_length", about="tokens in a row (default: 128; 384 for squad)"
    )

    architecture: Annotated[str, one_of("bert", "modern")] | None = in_model(
        None, "of a preset: bert, or modern as ModernBERT's (default: bert)"
    )
    recipe: Annotated[str, one_of("modern")] | None = in_model(
        None, "modern: the architecture, masking, optimizer and schedule that learn fastest", only="pretrain"
    )
    max_positional_length: Count | None = in_model(None, "rows of the position table (default: 512)")
    activation_type: Annotated[str, one_of(*ACTIVATIONS)] | None = in_model(None, ", ".join(ACTIVATIONS))
    relu_leak: Number | None = in_model(None, "slope of lrelu")
    attention_bias: Flag = in_model(True, "train attention's biases")
    projection_bias: Flag = in_model(True, "train the bias of the vocabulary head", only="pretrain")

    vocab_file: Path | None = in_data(
        None, "vocab.txt or tokenizer.json (default: the weights' own, or learnt from the text)", "vocab"
    )
    do_lower_case: Flag | None = in_data(None, "lower-case the text (default: as the vocabulary suggests)")
    input_weights: Shares | None = FamilySettings.revised("input_weights", only="pretrain")
    mask_rate: Number | None = in_data(
        None, "share of the tokens to predict (default: 0.15)", "mlm_probability", only="pretrain"
    )
    whole_word_masking: Flag | None = in_data(None, "predict a word's pieces together", only="pretrain")
    next_sentence: Flag | None = in_data(
        None, "predict whether one text follows another (default: if the family has that head)", "nsp", only="pretrain"
    )
    whole_documents: Flag | None = in_data(
        None, "cut a document only where a row ends (default: without --next-sentence)", only="pretrain"
    )
    mask_tokens: Count | None = in_data(None, "most predictions in a sequence", only="pretrain")
    use_packed_sequence_format: Flag = in_data(True, "pack several sequences into a row", "packed", only="pretrain")
    max_sequences_per_pack: Count | None = in_data(
        None, "depth of packing (default: the least that packs well)", only="pretrain"
    )
    mlm_loss: Annotated[str, one_of("token", "sequence")] = in_data(
        "token", "mean over each token, or over each sequence", only="pretrain"
    )
    duplication_factor: Count = in_data(1, "how many epochs the stored examples hold", only="pretrain")
    text_field: Text = in_data("text", "the column of a table that holds the text", "text_column", only="pretrain")
    generated_data: Flag = in_data(False, "train on random tokens, for benchmarks", "synthetic_data")
    length_histogram: Path | None = in_data(
        None, "lengths of generated sequences: line n counts length n", only="pretrain"
    )

    squad_results_dir: Path | None = in_run(None, "where predictions go (default: the run's folder)", only="squad")

    sources = ("input_files", "generated_data")
    fixed = (*FamilySettings.fixed, "vocab_file", "next_sentence")

    def implied(self) -> dict[str, Any]:
        if not self.recipe:
            return {}
        return _MODERN | ({} if self.weights else _FROM_SCRATCH)
