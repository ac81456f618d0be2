"""From settings to the things that they describe: the architecture, the layout, the batch and the rate."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from stageline.ir.errors import Error
from stageline.models.architecture import Architecture
from stageline.models.training.settings import FamilySettings
from stageline.train.options.optimizer import NEVER

A = TypeVar("A", bound=Architecture)
_SHAPING = ("hidden_size", "heads", "head_size", "intermediate_size", "max_positions")


def model_config(s: FamilySettings, presets: Mapping[str, A], stored: A | None, vocab_size: int, **own: Any) -> A:
    """A preset or the `stored` config of some weights, with what the settings and a family's `own` change."""
    base = stored or presets[s.preset or "tiny"]
    if stored and s.preset:
        sizes = presets[s.preset]
        s = replace(s, hidden_size=s.hidden_size or sizes.hidden_size, num_layers=s.num_layers or sizes.layers)
    dropout = 0.0 if s.no_dropout else s.dropout_prob
    attention_dropout = dropout if s.attn_dropout_prob is None or s.no_dropout else s.attn_dropout_prob
    widened = not stored and s.hidden_size
    changes: dict[str, Any] = {
        "vocab_size": None if stored else vocab_size,
        "layers": s.num_layers,
        "hidden_size": s.hidden_size,
        "heads": s.attention_heads or (max(1, widened // 64) if widened else None),
        "intermediate_size": s.ff_size or (base.usual_inner(widened) if widened else None),
        "norm_epsilon": s.layer_norm_eps,
        "dropout": dropout,
        "attention_dropout": 0.0 if s.no_attn_dropout else attention_dropout,
    }
    changes = {name: value for name, value in (changes | own).items() if value is not None}
    for name in _SHAPING if stored else ():
        if name in changes and changes[name] != getattr(stored, name):
            raise Error(f"The settings make {name} {changes[name]}, but the weights have {getattr(stored, name)}.")
    if stored and changes.get("layers", 0) > stored.layers:
        raise Error(f"The settings ask for {changes['layers']} layers, but the weights have {stored.layers}.")
    return replace(base, **changes)


def layout(s: FamilySettings, layers: int) -> int | list[int]:
    """The number of devices, or the layers on each."""
    if not s.layers_per_ipu and not (s.encoder_start_ipu and (s.devices or 1) > 1):
        return s.devices or 1
    if not s.layers_per_ipu and (s.devices or 1) > layers + 1:
        raise Error(f"A model of {layers} layers has work for {layers + 1} devices at most, not {s.devices}.")
    counts = [0] if s.encoder_start_ipu else []
    if not s.layers_per_ipu:
        return counts + [(layers + i) // ((s.devices or 1) - 1) for i in range((s.devices or 1) - 1)]
    for most in s.layers_per_ipu * (layers if len(s.layers_per_ipu) == 1 else 1):
        counts += [min(most, layers - sum(counts))] if sum(counts) < layers else []
    if sum(counts) < layers:
        raise Error(f"layers_per_ipu {list(s.layers_per_ipu)} has room for {sum(counts)} of the {layers} layers.")
    return counts


def accumulation(s: FamilySettings) -> int:
    """The micro-batches in an update, those of all replicas together."""
    copies = s.replication_factor * s.replicas
    if not s.global_batch_size:
        return (s.gradient_accumulation_factor or 4) * copies
    each, spare = divmod(s.global_batch_size, s.micro_batch_size * copies)
    if spare or s.gradient_accumulation_factor not in (None, each):
        factors = f"micro_batch_size ({s.micro_batch_size}) x replication_factor ({s.replication_factor})"
        factors += f" x replicas ({s.replicas})" * (s.replicas > 1)
        times = s.gradient_accumulation_factor or "a whole number"
        raise Error(
            f"global_batch_size ({s.global_batch_size}) must be {factors} x gradient_accumulation_factor ({times})."
        )
    return each * copies


def total_steps(s: FamilySettings, steps_per_epoch: float, ahead: float = 0) -> int:
    """`ahead` is how many more updates' worth of rows have been read than made, after a change of batch size."""
    if (s.epochs or 3) * steps_per_epoch > NEVER and not s.training_steps:
        raise Error(f"{s.epochs or 3:g} epochs would be more than 2^40 updates.")
    return s.training_steps or max(math.ceil(round((s.epochs or 3) * steps_per_epoch - ahead, 6)), 1)


def peak_rate(s: FamilySettings, config: Architecture) -> float:
    """By default, wider models take smaller steps, and trained ones smaller still."""
    if s.learning_rate is not None:
        return s.learning_rate
    if s.optimizer == "muon" and not s.weights:  # whose steps have the same size in every direction
        return 1.0 / max(config.hidden_size, 128)
    if s.optimizer == "adafactor":  # whose steps are shares of each weight's own size
        return 1e-3 if s.weights else 1e-2
    return (0.04 if s.weights else 0.128) / max(config.hidden_size, 64)
