"""The name under which some programs catch PopTorch's errors. The rest of that module is PopTorch's compiler."""

from stageline.compat.poptorch.errors import RecoverableError, UnrecoverableError
from stageline.ir.errors import Error

__all__ = ["Error", "RecoverableError", "UnrecoverableError"]
