"""A private name of PopTorch's that programs use to ask whether they are being compiled."""

from stageline.compat.poptorch.ops import isRunningOnIpu as isDispatchTracing

__all__ = ["isDispatchTracing"]
