"""What a BERT run can be told, beyond the shared settings."""

from dataclasses import dataclass

from stageline.models.bert.config import PRESETS
from stageline.models.common import settings as shared
from stageline.models.common.readers import count, flag, number, one_of, path, text
from stageline.models.common.settings import in_data, in_model, in_run, presets, revised

ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "sgelu": "quick_gelu", "lrelu": "leaky_relu", "relu": "relu"}


@dataclass(frozen=True)
class Settings(shared.Settings):
    preset: str | None = presets(PRESETS)
    weights: str | None = revised("weights", aliases=("tf_checkpoint", "onnx_checkpoint"))
    ff_size: int | None = revised("ff_size", aliases=("ff_size__",))
    sequence_length: int | None = revised("sequence_length", about="tokens in a row (default: 128; 384 for squad)")

    max_positional_length: int | None = in_model(None, count, "rows of the position table (default: 512)")
    activation_type: str | None = in_model(None, one_of(*ACTIVATIONS), ", ".join(ACTIVATIONS))
    relu_leak: float | None = in_model(None, number, "slope of lrelu")
    attention_bias: bool = in_model(True, flag, "train attention's biases")
    projection_bias: bool = in_model(True, flag, "train the bias of the vocabulary head", only="pretrain")

    vocab_file: str | None = in_data(
        None, path, "vocab.txt or tokenizer.json (default: the weights' own, or learnt from the text)", "vocab"
    )
    do_lower_case: bool | None = in_data(None, flag, "lower-case the text (default: as the vocabulary suggests)")
    mask_tokens: int | None = in_data(None, count, "most predictions in a sequence", only="pretrain")
    use_packed_sequence_format: bool = in_data(
        True, flag, "pack several sequences into a row", "packed", only="pretrain"
    )
    max_sequences_per_pack: int | None = in_data(
        None, count, "depth of packing (default: the least that packs well)", only="pretrain"
    )
    mlm_loss: str = in_data(
        "token", one_of("token", "sequence"), "mean over each token, or over each sequence", only="pretrain"
    )
    duplication_factor: int = in_data(1, count, "how many epochs the stored examples hold", only="pretrain")
    text_field: str = in_data("text", text, "field of JSON Lines that holds the text", only="pretrain")
    generated_data: bool = in_data(False, flag, "train on random tokens, for benchmarks", "synthetic_data")
    length_histogram: str | None = in_data(
        None, path, "lengths of generated sequences: line n counts length n", only="pretrain"
    )

    squad_results_dir: str | None = in_run(None, path, "where predictions go (default: the run's folder)", only="squad")

    sources = ("input_files", "generated_data")
    fixed = (*shared.Settings.fixed, "vocab_file")
