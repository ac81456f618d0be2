"""What a BERT run can be told. Each field is a keyword in Python, a key in a config file and a flag.

Where Graphcore's application has the same setting, the name is theirs. None leaves the choice to the run.
"""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from stageline.ir.errors import Error, unknown
from stageline.models.bert.config import PRESETS

Reader = Callable[[Any], Any]


def flag(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError("true or false")
    return spelling in ("true", "yes", "1")


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number, at least 0")


def whole(least: int) -> Reader:
    def read(value: Any) -> int:
        try:
            if not isinstance(value, bool) and float(value).is_integer() and float(value) >= least:
                return int(value) if isinstance(value, int) or str(value).isdigit() else int(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"a whole number, at least {least}")

    return read


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a name or path")
    return os.fspath(value)


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return read


def several(each: Reader) -> Reader:
    return lambda value: tuple(map(each, value if isinstance(value, list | tuple) else [value]))


def by_step(value: Any) -> dict[float, float]:
    """A piecewise schedule, from a dict, or from pairs written as `start:value`."""
    try:
        items = value.items() if isinstance(value, Mapping) else value.split() if isinstance(value, str) else value
        pairs = [item.split(":") if isinstance(item, str) else item for item in items]
        return {number(start): number(held) for start, held in pairs}
    except (TypeError, ValueError):
        raise ValueError("pairs such as 0:1e-3 500:1e-4") from None


def _setting(default: Any, read: Reader, about: str, *aliases: str, many: bool = False, only: str = "") -> Any:
    return field(
        default=default, metadata={"read": read, "about": about, "aliases": aliases, "many": many, "only": only}
    )


def _pretraining(default: Any, read: Reader, about: str, *aliases: str) -> Any:
    return _setting(default, read, about, *aliases, only="pretrain")


count, index, paths = whole(1), whole(0), several(text)
OPTIMIZERS = ("adamw", "adam", "adam_no_bias", "lamb", "lamb_no_bias", "sgd")
ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "sgelu": "quick_gelu", "lrelu": "leaky_relu", "relu": "relu"}


@dataclass(frozen=True)
class Settings:
    # The model
    preset: str | None = _setting(None, one_of(*PRESETS), f"sizes: {', '.join(PRESETS)} (default: tiny)", "size")
    weights: str | None = _setting(
        None, text, "weights to start from: a path or hub name", "tf_checkpoint", "onnx_checkpoint"
    )
    num_layers: int | None = _setting(None, count, "encoder layers", "layers")
    hidden_size: int | None = _setting(None, count, "width of the hidden state")
    attention_heads: int | None = _setting(None, count, "attention heads", "heads")
    ff_size: int | None = _setting(None, count, "width of the feed-forward layers (default: 4 x hidden)", "ff_size__")
    vocab_length: int | None = _setting(
        None, count, "rows of the embedding, or tokens to learn (default: 8192)", "vocab_size"
    )
    max_positional_length: int | None = _setting(None, count, "rows of the position table (default: 512)")
    activation_type: str | None = _setting(None, one_of(*ACTIVATIONS), ", ".join(ACTIVATIONS))
    relu_leak: float | None = _setting(None, number, "slope of lrelu")
    layer_norm_eps: float | None = _setting(None, number, "epsilon of the layer norms")
    dropout_prob: float | None = _setting(None, number, "dropout (default: the model's, or 0.1)", "dropout")
    attn_dropout_prob: float | None = _setting(None, number, "dropout of attention (default: as --dropout-prob)")
    no_dropout: bool = _setting(False, flag, "switch all dropout off")
    no_attn_dropout: bool = _setting(False, flag, "switch attention's dropout off")
    update_embedding_dict: bool = _setting(True, flag, "train the word embeddings")
    attention_bias: bool = _setting(True, flag, "train attention's biases")
    projection_bias: bool = _pretraining(True, flag, "train the bias of the vocabulary head")

    # The data
    input_files: tuple[str, ...] = _setting((), paths, "files, folders or globs to train on", many=True)
    validation_files: tuple[str, ...] = _setting(
        (), paths, "what to validate on, instead of a held-out part", many=True
    )
    held_out: float = _setting(0.05, number, "share of the input to validate on")
    no_validation: bool = _setting(False, flag, "train on everything, and validate on nothing")
    vocab_file: str | None = _setting(
        None, text, "vocab.txt (default: the weights' own, or learnt from the text)", "vocab"
    )
    do_lower_case: bool | None = _setting(None, flag, "lower-case the text (default: as the vocabulary suggests)")
    sequence_length: int | None = _setting(None, count, "tokens in a row (default: 128; 384 for squad)")
    mask_tokens: int | None = _pretraining(None, count, "most predictions in a sequence")
    use_packed_sequence_format: bool = _pretraining(True, flag, "pack several sequences into a row", "packed")
    max_sequences_per_pack: int | None = _pretraining(
        None, count, "depth of packing (default: the least that packs well)"
    )
    mlm_loss: str = _pretraining("token", one_of("token", "sequence"), "mean over each token, or over each sequence")
    duplication_factor: int = _pretraining(1, count, "how many epochs the stored examples hold")
    text_field: str = _pretraining("text", text, "field of JSON Lines that holds the text")
    generated_data: bool = _pretraining(False, flag, "train on random tokens, for benchmarks", "synthetic_data")
    length_histogram: str | None = _pretraining(None, text, "lengths of generated sequences: line n counts length n")
    shuffle: bool = _setting(True, flag, "shuffle each epoch")
    seed: int = _setting(0, index, "seed of the weights, the data and dropout")

    # The layout
    devices: int | None = _setting(None, count, "devices in the pipeline (default: 1)")
    layers_per_ipu: tuple[int, ...] = _setting(
        (), several(count), "layers on each device, or one count for all", many=True
    )
    encoder_start_ipu: int = _setting(0, index, "above 0, the first device holds no layers", "layer_offset")
    schedule: str = _setting("1f1b", one_of("1f1b", "gpipe"), "1f1b or gpipe")
    recompute: bool = _setting(False, flag, "recompute each stage in the backward pass, to save memory")
    backend: str = _setting("native", one_of("native", "onnxruntime"), "native or onnxruntime")

    # The batch
    micro_batch_size: int = _setting(8, count, "rows in a micro-batch", "batch_size")
    gradient_accumulation_factor: int | None = _setting(
        None, count, "micro-batches in an update (default: 4)", "accumulation"
    )
    replication_factor: int = _setting(1, count, "replicas, which run as that much more accumulation")
    global_batch_size: int | None = _setting(None, count, "rows in an update")
    gradient_reduction_type: str = _setting("mean", one_of("mean", "runningmean", "sum"), "mean (as one batch) or sum")
    training_steps: int | None = _setting(None, count, "updates to make", "steps")
    epochs: float | None = _setting(None, number, "passes over the data (default: 3)")

    # The optimizer
    optimizer: str = _setting("adamw", one_of(*OPTIMIZERS), ", ".join(OPTIMIZERS))
    learning_rate: float | None = _setting(None, number, "peak rate (default: by the model's width and origin)", "lr")
    learning_rate_function: str = _setting(
        "linear", one_of("linear", "cosine", "scheduled"), "linear, cosine or scheduled"
    )
    lr_warmup_steps: int | None = _setting(None, index, "updates of warm-up (default: a tenth)", "warmup_steps")
    lr_warmup_start: float = _setting(1e-7, number, "rate at which warm-up starts")
    lr_steps_per_warmup_update: int = _setting(1, count, "updates between changes of the rate in warm-up")
    lr_steps_per_decay_update: int = _setting(1, count, "updates between changes of the rate after it")
    lr_schedule_by_step: dict[float, float] | None = _setting(None, by_step, "step:rate pairs, each held", many=True)
    lr_schedule_by_epoch: dict[float, float] | None = _setting(None, by_step, "epoch:rate pairs", many=True)
    loss_scaling: float = _setting(1.0, number, "factor on the loss in the backward pass")
    ls_schedule_by_step: dict[float, float] | None = _setting(None, by_step, "step:scale pairs", many=True)
    ls_schedule_by_epoch: dict[float, float] | None = _setting(None, by_step, "epoch:scale pairs", many=True)
    weight_decay: float = _setting(0.01, number, "decay of all but biases and norms")
    beta1: float = _setting(0.9, number, "of Adam and LAMB")
    beta2: float = _setting(0.999, number, "of Adam and LAMB")
    epsilon: float = _setting(1e-6, number, "of Adam and LAMB")
    max_weight_norm: float | None = _setting(None, number, "limit in LAMB's trust ratio")
    momentum: float = _setting(0.9, number, "of SGD")
    dampening: float | None = _setting(0.0, number, "of SGD")
    max_grad_norm: float = _setting(1.0, number, "clip gradients to this norm; 0 does not clip")

    # The run
    checkpoint_dir: str | None = _setting(None, text, "the run's folder (default: a new one in runs/)", "output", "o")
    resume: bool = _setting(False, flag, "continue from the folder's newest checkpoint, with the run's settings")
    steps_per_save: int = _setting(500, whole(-1), "updates between checkpoints; -1 saves only at the end")
    epochs_per_save: int = _setting(-1, whole(-1), "epochs between checkpoints")
    keep_checkpoints: int = _setting(3, count, "how many of the newest checkpoints to keep", "keep")
    no_model_save: bool = _setting(False, flag, "write no checkpoint and no model")
    save_initializers_externally: bool = _setting(False, flag, "store model.onnx's weights beside it", "external_data")
    squad_results_dir: str | None = _setting(
        None, text, "where predictions go (default: the run's folder)", only="squad"
    )
    steps_per_log: int = _setting(10, count, "updates between log entries")
    steps_per_validation: int | None = _setting(None, count, "updates between validations (default: first and last)")
    tensorboard: bool = _setting(False, flag, "log to TensorBoard, in the run's folder")
    wandb: bool = _setting(False, flag, "log to Weights & Biases")
    wandb_project: str = _setting("stageline", text, "project in Weights & Biases")
    no_training: bool = _setting(False, flag, "only validate, or predict", "inference")
    compile_only: bool = _setting(False, flag, "print the plan, and stop")


FIELDS = {each.name: each for each in fields(Settings)}
_NAMES = {name: each.name for each in FIELDS.values() for name in (each.name, *each.metadata["aliases"])}

# Ways to say one thing. Naming one of them overrides the others in a config file or an earlier run.
RIVALS = [
    ("training_steps", "epochs"),
    ("devices", "layers_per_ipu"),
    ("gradient_accumulation_factor", "global_batch_size"),
    ("input_files", "generated_data"),
    ("lr_schedule_by_step", "lr_schedule_by_epoch"),
    ("ls_schedule_by_step", "ls_schedule_by_epoch"),
]
SIZES = ("num_layers", "hidden_size", "attention_heads", "ff_size")


def read_settings(given: Mapping[str, Any], also_known: Sequence[str] = ()) -> dict[str, Any]:
    """The given values under their fields' names, each checked and in its own type."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        if key not in _NAMES:
            raise unknown("setting", key, [*_NAMES, *also_known])
        if value is not None:
            try:
                value = FIELDS[_NAMES[key]].metadata["read"](value)
            except ValueError as error:
                raise Error(f"{key} must be {error}, not {json.dumps(value, default=repr)}.") from None
            if values.setdefault(_NAMES[key], value) != value:
                raise Error(f"{_NAMES[key]} is given twice, once as {key}, with different values.")
    return values


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for rivals in RIVALS:
            if any(layer.get(name) for name in rivals):
                merged = {name: value for name, value in merged.items() if name not in rivals}
        if "preset" in layer:
            merged = {name: value for name, value in merged.items() if name not in SIZES}
        merged |= layer
    return merged
