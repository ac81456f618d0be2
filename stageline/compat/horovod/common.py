"""What `horovod.torch` and `horovod.popart` both have."""

from stageline.compat.popdist import getInstanceIndex as rank
from stageline.compat.popdist import getNumInstances as size
from stageline.compat.popdist import init
from stageline.compat.popdist import isBackendInitialized as is_initialized
from stageline.compat.popdist import synchronize as barrier

__all__ = ["barrier", "init", "is_initialized", "rank", "shutdown", "size"]


def shutdown() -> None:
    """MPI ends with the process."""
