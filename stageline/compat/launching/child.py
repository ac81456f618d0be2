"""How a child process takes up what its parent had installed."""

import importlib
import os
import sys

from stageline.compat.launching import libraries, old_names
from stageline.compat.launching.aliases import ALIASES, install

LAUNCHED = "STAGELINE_COMPAT"  # the launcher sets it for the processes that its program starts


def prepare_launch() -> None:
    install()
    old_names.restore()
    libraries.pass_over_custom_ops()
    os.environ[LAUNCHED] = "1"


def become(name: str) -> None:
    """Called by the file that stands for the package `name` on the child's path."""
    prepare_launch() if os.environ.get(LAUNCHED) else install()
    sys.modules[name] = importlib.import_module(ALIASES[name])
