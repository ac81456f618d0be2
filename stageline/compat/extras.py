"""The check for the packages that only the PyTorch adapters need."""

from stageline.ir.errors import require


def require_torch(purpose: str) -> None:
    require(purpose, "torch", "torch", "onnxscript")
