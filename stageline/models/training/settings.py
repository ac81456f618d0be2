"""What a run of any family can be told, beyond the options of all training. A family adds its own in a subclass."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from stageline.train.options.schema import in_batch, in_data, in_layout, in_model, in_run
from stageline.train.options.training import TrainingSettings
from stageline.train.options.types import (
    Accepts,
    Count,
    Counts,
    Flag,
    Index,
    Number,
    PathOrName,
    Paths,
    Positive,
    Text,
    as_tuple,
    one_of,
)

_SIZES = ("num_layers", "hidden_size", "attention_heads", "ff_size")
_shared = TrainingSettings.revised

Shares = Annotated[tuple[Positive, ...], Accepts("a positive number for each input", parse=as_tuple)]
Reduction = Annotated[str, one_of("mean", "runningmean", "sum")]


@dataclass(frozen=True)
class FamilySettings(TrainingSettings):
    preset: Text | None = in_model(None, "sizes", "size")
    weights: PathOrName | None = in_model(None, "weights to start from: a path or hub name")
    num_layers: Count | None = in_model(None, "layers", "layers")
    hidden_size: Count | None = in_model(None, "width of the hidden state")
    attention_heads: Count | None = in_model(None, "attention heads", "heads")
    ff_size: Count | None = in_model(None, "width of the feed-forward layers (default: 4 x hidden)")
    vocab_length: Count | None = in_model(
        None, "rows of the embedding, or tokens to learn (default: 8192)", "vocab_size"
    )
    layer_norm_eps: Number | None = in_model(None, "epsilon of the layer norms")
    dropout_prob: Number | None = in_model(None, "dropout (default: the model's, or 0.1)", "dropout")
    attn_dropout_prob: Number | None = in_model(None, "dropout of attention (default: as --dropout-prob)")
    no_dropout: Flag = in_model(False, "switch all dropout off")
    no_attn_dropout: Flag = in_model(False, "switch attention's dropout off")
    update_embedding_dict: Flag = in_model(True, "train the word embeddings")

    input_files: Paths = in_data((), "files, folders or globs to train on", words="many")
    input_weights: Shares | None = in_data(None, "each input's share of the rows, such as 3 1", words="many")
    validation_files: Paths = in_data((), "what to validate on, instead of a held-out part", words="many")
    held_out: Number = in_data(0.05, "share of the input to validate on")
    no_validation: Flag = in_data(False, "train on everything, and validate on nothing")
    sequence_length: Count | None = in_data(None, "tokens in a row")

    layers_per_ipu: Counts = in_layout((), "layers on each device, or one count for all", words="many")
    encoder_start_ipu: Index = in_layout(0, "above 0, the first device holds no layers", "layer_offset")
    shards: Count = _shared("shards", default=1, about="divide each device's heads, features and vocabulary")
    recompute: Flag = _shared("recompute", default=False, about="in every stage, not only where memory is short")

    micro_batch_size: Count = in_batch(8, "rows in a micro-batch", "batch_size")
    gradient_accumulation_factor: Count | None = _shared(
        "gradient_accumulation_factor", about="micro-batches in an update (default: 4)"
    )
    replication_factor: Count = in_batch(1, "Graphcore's replicas, which run as that much more accumulation")
    global_batch_size: Count | None = in_batch(None, "rows in an update")
    gradient_reduction_type: Reduction = in_batch("mean", "mean (as one batch) or sum")

    checkpoint_dir: Text | None = _shared(
        "checkpoint_dir", about="the run's folder (default: a new one in runs/)", aliases=("output", "o")
    )
    no_model_save: Flag = in_run(False, "write no checkpoint and no model")
    save_initializers_externally: Flag = in_run(False, "store model.onnx's weights beside it", "external_data")
    no_training: Flag = in_run(False, "only validate, or predict", "inference")
    compile_only: Flag = in_run(False, "print the plan, and stop")

    sources: ClassVar[tuple[str, ...]] = ("input_files",)  # of the data
    fixed: ClassVar[tuple[str, ...]] = (
        "weights",
        "architecture",
        "preset",
        "num_layers",
        "vocab_length",
        "optimizer",
    )  # in a resumed run
    rivals = (("gradient_accumulation_factor", "global_batch_size"),)
    exclusive = (*TrainingSettings.exclusive, ("devices", "layers_per_ipu"))

    @classmethod
    def displaced_by(cls, layer: Mapping[str, Any]) -> set[str]:
        sources = cls.sources if any(map(layer.get, cls.sources)) else ()
        sizes = _SIZES if "preset" in layer else ()
        return {*super().displaced_by(layer), *sources, *sizes}

    def implied(self) -> dict[str, Any]:
        """Settings that follow from these, unless they are given too."""
        return {}

    def session_arguments(self) -> dict[str, Any]:
        """The family's graph says where its layers go. Its defaults leave the rest to the mesh and the planner."""
        arguments = super().session_arguments()
        arguments["shards"] = None if self.mesh and self.shards == 1 else self.shards
        return arguments | {"devices": None, "recompute": arguments["recompute"] or None}


def presets(names: Iterable[str]) -> Any:
    return FamilySettings.revised("preset", about=f"sizes: {', '.join(names)} (default: tiny)")
