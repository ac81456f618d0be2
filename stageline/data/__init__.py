"""Data files, and the packing of sequences into rows."""

from stageline.data.formats.megatron import TokenFile, write_tokens
from stageline.data.packing import pack
from stageline.data.token_rows import TokenRows

__all__ = ["TokenFile", "TokenRows", "pack", "write_tokens"]
