"""The check for the packages that only the PyTorch adapters need."""

from importlib.util import find_spec

from stageline.ir.errors import Error


class MissingExtra(Error, ImportError):
    """Programs that can do without a module catch ImportError."""


def require_torch(purpose: str) -> None:
    if missing := [name for name in ("torch", "onnxscript") if not find_spec(name)]:
        raise MissingExtra(f"{purpose} needs {' and '.join(missing)}: pip install 'stageline[torch]'.")
