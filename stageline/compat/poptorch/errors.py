"""PopTorch's errors. `poptorch.Error` is `sl.Error`, so it also catches what the compiler raises."""

from stageline.ir.errors import Error


class UsageError(Error, AssertionError, ValueError):
    """PopTorch checks its arguments with `assert` or a ValueError, and programs catch those."""


class ConfigFileError(UsageError):
    """A line in a file of options that is not a valid call of a setter."""


class HookError(Error, RuntimeError):
    """A hook that cannot be called."""


class UnsupportedError(Error, NotImplementedError):
    """Something that would change results, and that is not implemented."""


class UnknownOptionError(Error, AttributeError):
    """An option that PopTorch does not have."""


class RecoverableError(Error):
    """A hardware fault. It is never raised."""


class UnrecoverableError(Error):
    """A hardware fault. It is never raised."""
