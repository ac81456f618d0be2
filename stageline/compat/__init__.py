"""Adapters from other interfaces to ours."""

from stageline.compat.launching.aliases import install

__all__ = ["install"]
