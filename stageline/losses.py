"""Losses and metrics on the builder. docs/layers.md describes them."""

from stageline.builder.losses import accuracy, binary_accuracy, binary_cross_entropy, cross_entropy, mae, mse, rmse

__all__ = ["accuracy", "binary_accuracy", "binary_cross_entropy", "cross_entropy", "mae", "mse", "rmse"]
