"""Data files, and the packing of sequences into rows."""

from stageline.data.packing import pack

__all__ = ["pack"]
