"""Graphcore's BertConfig, in the spellings of 2019 and of SDK 2.3."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from stageline.ir.errors import Error, unknown, whole_number
from stageline.models.bert.config import Config

TASKS = ("PRETRAINING", "SQUAD", "NSP")
_TYPES = {"FLOAT": np.float32, "FLOAT16": np.float16}
_ACTIVATIONS = {"gelu": "gelu_tanh", "sgelu": "quick_gelu", "lrelu": "leaky_relu"}
_LEGACY = {"batch_size": "micro_batch_size", "layer_offset": "encoder_start_ipu", "ff_size": "ff_size__"}
_ONLY_LEGACY = {"batch_size", "custom_ops", "squeeze_model", "projection_serialization_steps"}
_USUAL_START = 2


class ExecutionMode(enum.StrEnum):
    DEFAULT = "DEFAULT"
    PIPELINE = "PIPELINE"


class _Fields(NamedTuple):
    micro_batch_size: int = 1
    sequence_length: int = 128
    max_positional_length: int = 512
    mask_tokens: int = 20
    vocab_length: int = 30400
    hidden_size: int = 768
    ff_size__: int | None = None
    attention_heads: int = 12
    num_layers: int = 2

    task: str = "PRETRAINING"
    inference: bool = False
    popart_dtype: str = "FLOAT16"
    use_packed_sequence_format: bool = False
    max_sequences_per_pack: int = 1

    activation_type: str = "Gelu"
    relu_leak: float = 0.1
    layer_norm_eps: float = 0.001
    dropout_prob: float = 0.1
    attn_dropout_prob: float = 0.1  # never read, as in the original
    update_embedding_dict: bool = True
    no_dropout: bool = False
    no_attn_dropout: bool = False
    no_mask: bool = False
    no_cls_layer: bool = False
    attention_bias: bool = False
    projection_bias: bool = False

    encoder_start_ipu: int = _USUAL_START
    layers_per_ipu: int | Sequence[int] = [2]
    recompute_checkpoint_every_layer: bool = True
    host_embedding: str = "NONE"
    squad_single_output: bool = True
    squad_wrap_final_layer: bool = True
    split_qkv: bool = False
    squeeze_model: bool = False
    execution_mode: str = ExecutionMode.DEFAULT

    # Hints for an IPU's memory, which change no result.
    available_memory_proportion: float | Sequence[float] = [0.1525878906]
    use_default_available_memory_proportion: bool = False
    embedding_serialization_vocab_steps: int = 1
    projection_serialization_steps: int = 5
    split_linear_layers: bool = False
    split_transformer: bool = False
    custom_ops: Sequence[str] = []


class BertConfig(_Fields):
    """An immutable named tuple. `batch_size`, `layer_offset` and `ff_size` are other names of three fields."""

    __slots__ = ()

    def __new__(cls, *values: Any, **named: Any) -> Self:
        given = _renamed(named)
        config = super().__new__(cls, *values, **given)
        legacy = config.squeeze_model or ("micro_batch_size" not in named and not _ONLY_LEGACY.isdisjoint(named))
        if not legacy or values:
            return config
        start = _USUAL_START - bool(config.inference) - bool(config.squeeze_model)
        of_2019 = {"encoder_start_ipu": start, "layers_per_ipu": 2}  # the first followed from the mode
        return config._replace(**{name: value for name, value in of_2019.items() if name not in given})

    def _replace(self, /, **changes: Any) -> Self:
        return super()._replace(**_renamed(changes))

    @property
    def batch_size(self) -> int:
        return self.micro_batch_size

    @property
    def layer_offset(self) -> int:
        return self.encoder_start_ipu

    @property
    def ff_size(self) -> int:
        return 4 * self.hidden_size if self.ff_size__ is None else self.ff_size__

    @property
    def dtype(self) -> type:
        if self.popart_dtype not in _TYPES:
            raise ValueError(f"popart_dtype must be FLOAT or FLOAT16, not {self.popart_dtype!r}.")
        return _TYPES[self.popart_dtype]

    @property
    def qkv_length(self) -> int:
        return self.hidden_size // self.attention_heads

    @property
    def max_lm_predictions(self) -> int:
        return self.mask_tokens + (self.max_sequences_per_pack - 1 if self.use_packed_sequence_format else 0)


def _renamed(named: dict[str, Any]) -> dict[str, Any]:
    for old, new in _LEGACY.items():
        if old in named and named.get(new, named[old]) != named[old]:
            raise TypeError(f"{old} and {new} are two names of one field, and are given different values.")
    return {_LEGACY.get(name, name): value for name, value in named.items()}


def architecture(config: BertConfig) -> Config:
    """Ours, for a config that can be built."""
    if config.task not in TASKS:
        raise unknown("task", config.task, TASKS)
    for name in ("micro_batch_size", "sequence_length", "max_sequences_per_pack"):
        whole_number(name, getattr(config, name))
    if config.host_embedding != "NONE" and not (config.task == "SQUAD" and config.inference):
        raise Error("host_embedding is supported only for SQUAD inference, where it changes no result.")
    if config.use_packed_sequence_format and config.task == "SQUAD":
        raise Error("use_packed_sequence_format is for pretraining, not for SQUAD.")
    dropout = 0 if config.no_dropout or config.inference else config.dropout_prob
    return Config(
        vocab_size=config.vocab_length,
        hidden_size=config.hidden_size,
        layers=config.num_layers,
        heads=config.attention_heads,
        intermediate_size=config.ff_size,
        max_positions=config.max_positional_length,
        activation=_ACTIVATIONS.get(str(config.activation_type).lower(), "relu"),
        relu_leak=config.relu_leak,
        norm_epsilon=config.layer_norm_eps,
        dropout=dropout,
        attention_dropout=0 if config.no_attn_dropout else dropout,
    )
