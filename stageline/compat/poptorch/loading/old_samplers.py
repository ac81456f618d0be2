"""In the PyTorch of PopTorch's time, a sampler passed its data set to `Sampler.__init__`. The launcher allows that."""

import os
from typing import Any

from torch.utils.data import Sampler

from stageline.compat.launching.child import LAUNCHED
from stageline.compat.launching.notes import note_once

_ABSENT = object()


def restore_data_source() -> None:
    if os.environ.get(LAUNCHED) and "__init__" not in vars(Sampler):
        Sampler.__init__ = _initialise  # type: ignore[method-assign, assignment]


def _initialise(self: Sampler[Any], data_source: Any = _ABSENT) -> None:
    if data_source is not _ABSENT:
        note_once("The data_source of torch.utils.data.Sampler no longer exists, and is restored for this program.")
    super(Sampler, self).__init__()
