"""Optimizers, and schedules for their hyperparameters."""

from stageline.compiler.optimizers import SGD, Adam, AdamW, Lamb
from stageline.compiler.rates import cosine_decay, linear_decay, piecewise

__all__ = ["SGD", "Adam", "AdamW", "Lamb", "cosine_decay", "linear_decay", "piecewise"]
