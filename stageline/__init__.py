"""Stageline compiles an ONNX model into a pipeline over devices, then trains or serves it."""

from stageline.ir.errors import Error

__all__ = ["Error"]
