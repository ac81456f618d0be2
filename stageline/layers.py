"""Layers on the builder. docs/layers.md describes them."""

from stageline.builder.layers import (
    activate,
    attention,
    average_pool,
    batch_norm,
    conv2d,
    dense,
    dropout,
    embedding,
    flatten,
    group_norm,
    layer_norm,
    max_pool,
    rms_norm,
)

__all__ = [
    "activate",
    "attention",
    "average_pool",
    "batch_norm",
    "conv2d",
    "dense",
    "dropout",
    "embedding",
    "flatten",
    "group_norm",
    "layer_norm",
    "max_pool",
    "rms_norm",
]
