"""What a BERT run can be told, beyond the shared settings."""

from dataclasses import dataclass
from typing import Annotated

from stageline.models.bert.config import PRESETS
from stageline.models.training.settings import FamilySettings, presets
from stageline.train.options.schema import in_data, in_model, in_run
from stageline.train.options.types import Count, Flag, Number, Path, PathOrName, Text, one_of

ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "sgelu": "quick_gelu", "lrelu": "leaky_relu", "relu": "relu"}


@dataclass(frozen=True)
class Settings(FamilySettings):
    preset: Annotated[str, one_of(*PRESETS)] | None = presets(PRESETS)
    weights: PathOrName | None = FamilySettings.revised("weights", aliases=("tf_checkpoint", "onnx_checkpoint"))
    ff_size: Count | None = FamilySettings.revised("ff_size", aliases=("ff_size__",))
    sequence_length: Count | None = FamilySettings.revised(
        "sequence_length", about="tokens in a row (default: 128; 384 for squad)"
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
    mask_tokens: Count | None = in_data(None, "most predictions in a sequence", only="pretrain")
    use_packed_sequence_format: Flag = in_data(True, "pack several sequences into a row", "packed", only="pretrain")
    max_sequences_per_pack: Count | None = in_data(
        None, "depth of packing (default: the least that packs well)", only="pretrain"
    )
    mlm_loss: Annotated[str, one_of("token", "sequence")] = in_data(
        "token", "mean over each token, or over each sequence", only="pretrain"
    )
    duplication_factor: Count = in_data(1, "how many epochs the stored examples hold", only="pretrain")
    text_field: Text = in_data("text", "field of JSON Lines that holds the text", only="pretrain")
    generated_data: Flag = in_data(False, "train on random tokens, for benchmarks", "synthetic_data")
    length_histogram: Path | None = in_data(
        None, "lengths of generated sequences: line n counts length n", only="pretrain"
    )

    squad_results_dir: Path | None = in_run(None, "where predictions go (default: the run's folder)", only="squad")

    sources = ("input_files", "generated_data")
    fixed = (*FamilySettings.fixed, "vocab_file")
