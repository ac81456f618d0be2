"""Optimizers, and schedules for their hyperparameters."""

from stageline.compiler.training.optimizers import SGD, Adafactor, Adagrad, Adam, AdamW, Lamb, RMSprop
from stageline.compiler.training.rates import cosine_decay, linear_decay, piecewise

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "RMSprop",
    "cosine_decay",
    "linear_decay",
    "piecewise",
]
