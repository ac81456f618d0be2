"""Optimizers, and schedules for their hyperparameters."""

from stageline.compiler.training.muon import Muon
from stageline.compiler.training.optimizers import SGD, Adafactor, Adagrad, Adam, AdamW, Lamb, RMSprop
from stageline.compiler.training.rates import cosine_decay, linear_decay, piecewise, stable_decay

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Muon",
    "RMSprop",
    "cosine_decay",
    "linear_decay",
    "piecewise",
    "stable_decay",
]
