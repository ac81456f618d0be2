"""What a run of any family can be told. Each field is a keyword in Python, a key in a config file and a flag.

Where Graphcore's BERT application has the same setting, the name is theirs. None leaves the choice to the run.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

from stageline.backends import BACKENDS
from stageline.compiler.hyperparameters import DYNAMIC
from stageline.compiler.plan import AUTO
from stageline.compiler.schedules import SCHEDULES
from stageline.compiler.training.precision import PRECISIONS
from stageline.ir.errors import Error, unknown
from stageline.models.common.readers import (
    Reader,
    by_step,
    count,
    flag,
    index,
    number,
    number_or,
    one_of,
    path_or_name,
    paths,
    several,
    size,
    text,
    whole,
)

GROUPS = ("model", "data", "layout", "batch", "optimizer", "run")
OPTIMIZERS = ("adamw", "adam", "adam_no_bias", "lamb", "lamb_no_bias", "sgd", "adafactor", "rmsprop", "adagrad")
_SIZES = ("num_layers", "hidden_size", "attention_heads", "ff_size")


class Option(NamedTuple):
    """How a setting is spelt, read and explained."""

    group: str
    default: Any
    read: Reader
    about: str
    aliases: tuple[str, ...]
    many: bool  # its flag takes several words
    only: str  # the one task that it is for, if not for all of the family's


def _setting(
    group: str, default: Any, read: Reader, about: str, *aliases: str, many: bool = False, only: str = ""
) -> Any:
    return field(default=default, metadata={"option": Option(group, default, read, about, aliases, many, only)})


in_model, in_data, in_layout, in_batch, in_optimizer, in_run = (partial(_setting, group) for group in GROUPS)


@dataclass(frozen=True)
class Settings:
    """A family adds its own in a subclass."""

    preset: str | None = in_model(None, text, "sizes", "size")
    weights: str | None = in_model(None, path_or_name, "weights to start from: a path or hub name")
    num_layers: int | None = in_model(None, count, "layers", "layers")
    hidden_size: int | None = in_model(None, count, "width of the hidden state")
    attention_heads: int | None = in_model(None, count, "attention heads", "heads")
    ff_size: int | None = in_model(None, count, "width of the feed-forward layers (default: 4 x hidden)")
    vocab_length: int | None = in_model(
        None, count, "rows of the embedding, or tokens to learn (default: 8192)", "vocab_size"
    )
    layer_norm_eps: float | None = in_model(None, number, "epsilon of the layer norms")
    dropout_prob: float | None = in_model(None, number, "dropout (default: the model's, or 0.1)", "dropout")
    attn_dropout_prob: float | None = in_model(None, number, "dropout of attention (default: as --dropout-prob)")
    no_dropout: bool = in_model(False, flag, "switch all dropout off")
    no_attn_dropout: bool = in_model(False, flag, "switch attention's dropout off")
    update_embedding_dict: bool = in_model(True, flag, "train the word embeddings")

    input_files: tuple[str, ...] = in_data((), paths, "files, folders or globs to train on", many=True)
    validation_files: tuple[str, ...] = in_data((), paths, "what to validate on, instead of a held-out part", many=True)
    held_out: float = in_data(0.05, number, "share of the input to validate on")
    no_validation: bool = in_data(False, flag, "train on everything, and validate on nothing")
    sequence_length: int | None = in_data(None, count, "tokens in a row")
    shuffle: bool = in_data(True, flag, "shuffle each epoch")
    seed: int = in_data(0, whole(0, bits=64), "seed of the weights, the data and dropout")

    devices: int | None = in_layout(None, count, "devices in the pipeline (default: 1)")
    layers_per_ipu: tuple[int, ...] = in_layout(
        (), several(count), "layers on each device, or one count for all", many=True
    )
    encoder_start_ipu: int = in_layout(0, index, "above 0, the first device holds no layers", "layer_offset")
    replicas: int = in_layout(1, count, "copies of the pipeline, each with micro-batches of its own")
    shard_optimizer: bool = in_layout(False, flag, "keep each weight's optimizer state on one replica only")
    shards: int = in_layout(1, count, "of each device, which divide its attention heads, feed-forward and vocabulary")
    schedule: str | None = in_layout(None, one_of(*SCHEDULES, AUTO), f"{', '.join(SCHEDULES)} or auto")
    recompute: bool = in_layout(False, flag, "recompute each stage in the backward pass, to save memory")
    memory: int | None = in_layout(None, size, "of each device, such as 900MB; the planner saves what it must")
    target: str = in_layout("cpu", one_of("cpu", "cuda"), "cpu or cuda")
    backend: str | None = in_layout(None, one_of(*BACKENDS), f"{', '.join(BACKENDS)} (default: by the target)")
    precision: str = in_layout("float32", one_of(*PRECISIONS), f"of products: {', '.join(PRECISIONS)}")

    micro_batch_size: int = in_batch(8, count, "rows in a micro-batch", "batch_size")
    gradient_accumulation_factor: int | None = in_batch(
        None, count, "micro-batches in an update (default: 4)", "accumulation"
    )
    replication_factor: int = in_batch(1, count, "Graphcore's replicas, which run as that much more accumulation")
    global_batch_size: int | None = in_batch(None, count, "rows in an update")
    gradient_reduction_type: str = in_batch("mean", one_of("mean", "runningmean", "sum"), "mean (as one batch) or sum")
    training_steps: int | None = in_batch(None, count, "updates to make", "steps")
    epochs: float | None = in_batch(None, number, "passes over the data (default: 3)")

    optimizer: str = in_optimizer("adamw", one_of(*OPTIMIZERS), ", ".join(OPTIMIZERS))
    learning_rate: float | None = in_optimizer(
        None, number, "peak rate (default: by the optimizer and the model)", "lr"
    )
    learning_rate_function: str = in_optimizer(
        "linear", one_of("linear", "cosine", "scheduled"), "linear, cosine or scheduled"
    )
    lr_warmup_steps: int | None = in_optimizer(None, index, "updates of warm-up (default: a tenth)", "warmup_steps")
    lr_warmup_start: float = in_optimizer(1e-7, number, "rate at which warm-up starts")
    lr_steps_per_warmup_update: int = in_optimizer(1, count, "updates between changes of the rate in warm-up")
    lr_steps_per_decay_update: int = in_optimizer(1, count, "updates between changes of the rate after it")
    lr_schedule_by_step: dict[float, float] | None = in_optimizer(
        None, by_step, "step:rate pairs, each held", many=True
    )
    lr_schedule_by_epoch: dict[float, float] | None = in_optimizer(None, by_step, "epoch:rate pairs", many=True)
    loss_scaling: float | str | None = in_optimizer(
        None,
        number_or(DYNAMIC),
        "factor on the loss in the backward pass, or dynamic (default: that in float16, else 1)",
    )
    ls_schedule_by_step: dict[float, float] | None = in_optimizer(None, by_step, "step:scale pairs", many=True)
    ls_schedule_by_epoch: dict[float, float] | None = in_optimizer(None, by_step, "epoch:scale pairs", many=True)
    weight_decay: float = in_optimizer(0.01, number, "decay of all but biases and norms")
    beta1: float = in_optimizer(0.9, number, "of Adam and LAMB")
    beta2: float = in_optimizer(0.999, number, "of Adam and LAMB")
    epsilon: float = in_optimizer(1e-6, number, "of Adam, LAMB, RMSprop and Adagrad")
    max_weight_norm: float | None = in_optimizer(None, number, "limit in LAMB's trust ratio")
    momentum: float = in_optimizer(0.9, number, "of SGD")
    dampening: float | None = in_optimizer(0.0, number, "of SGD")
    max_grad_norm: float = in_optimizer(1.0, number, "clip gradients to this norm; 0 does not clip")

    checkpoint_dir: str | None = in_run(None, text, "the run's folder (default: a new one in runs/)", "output", "o")
    resume: bool = in_run(False, flag, "continue from the folder's newest checkpoint, with the run's settings")
    steps_per_save: int = in_run(500, whole(-1), "updates between checkpoints; -1 saves only at the end")
    epochs_per_save: int = in_run(-1, whole(-1), "epochs between checkpoints")
    keep_checkpoints: int = in_run(3, count, "how many of the newest checkpoints to keep", "keep")
    no_model_save: bool = in_run(False, flag, "write no checkpoint and no model")
    save_initializers_externally: bool = in_run(False, flag, "store model.onnx's weights beside it", "external_data")
    steps_per_log: int = in_run(10, count, "updates between log entries")
    steps_per_validation: int | None = in_run(None, count, "updates between validations (default: first and last)")
    patience: int | None = in_run(None, count, "stop after so many validations with no better score")
    keep_best: bool | None = in_run(None, flag, "write the model with the best held-out score, not the last")
    monitor: str | None = in_run(None, text, "that score (default: the loss, or F1 for SQuAD)")
    tensorboard: bool = in_run(False, flag, "log to TensorBoard, in the run's folder")
    wandb: bool = in_run(False, flag, "log to Weights & Biases")
    wandb_project: str = in_run("stageline", text, "project in Weights & Biases")
    no_training: bool = in_run(False, flag, "only validate, or predict", "inference")
    compile_only: bool = in_run(False, flag, "print the plan, and stop")

    # Ways to say one thing. Naming one of them overrides the others in a config file or an earlier run.
    sources: ClassVar[tuple[str, ...]] = ("input_files",)
    batch_sizes: ClassVar = ("gradient_accumulation_factor", "global_batch_size")
    exclusive: ClassVar[tuple[tuple[str, str], ...]] = (  # of these, one layer may not name both
        ("training_steps", "epochs"),
        ("devices", "layers_per_ipu"),
        ("lr_schedule_by_step", "lr_schedule_by_epoch"),
        ("ls_schedule_by_step", "ls_schedule_by_epoch"),
    )
    # What cannot change as a run is resumed.
    fixed: ClassVar[tuple[str, ...]] = ("weights", "preset", "num_layers", "vocab_length", "optimizer")

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    @classmethod
    def read(cls, given: Mapping[str, Any], also_known: Sequence[str] = ()) -> dict[str, Any]:
        """The given values under their fields' names, each checked and in its own type."""
        options = cls.options()
        names = {spelling: name for name, option in options.items() for spelling in (name, *option.aliases)}
        values: dict[str, Any] = {}
        for key, value in given.items():
            if key not in names:
                raise unknown("setting", key, [*names, *also_known])
            if value is not None:
                try:
                    value = options[names[key]].read(value)
                except ValueError as error:
                    raise Error(f"{key} must be {error}, not {json.dumps(value, default=repr)}.") from None
                if values.setdefault(names[key], value) != value:
                    raise Error(f"{names[key]} is given twice, once as {key}, with different values.")
        return values

    @classmethod
    def layered(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Later layers win."""
        merged: dict[str, Any] = {}
        for layer in layers:
            for rivals in (cls.sources, cls.batch_sizes, *cls.exclusive):
                if any(layer.get(name) for name in rivals):
                    merged = {name: value for name, value in merged.items() if name not in rivals}
            if "preset" in layer:
                merged = {name: value for name, value in merged.items() if name not in _SIZES}
            merged |= layer
        return merged


def revised(name: str, **changes: Any) -> Any:
    """A shared setting, with a family's own default, wording or aliases."""
    option = Settings.options()[name]._replace(**changes)
    return field(default=option.default, metadata={"option": option})


def presets(names: Iterable[str]) -> Any:
    return revised("preset", read=one_of(*names), about=f"sizes: {', '.join(names)} (default: tiny)")
