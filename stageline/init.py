"""Initialisers, for `Builder.parameter` and the layers."""

from stageline.builder.initializers import constant, glorot, normal, ones, truncated_normal, uniform, zeros

__all__ = ["constant", "glorot", "normal", "ones", "truncated_normal", "uniform", "zeros"]
