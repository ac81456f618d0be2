"""Synthetic data, which takes the place of a call's inputs."""

from collections.abc import Callable

import torch

from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.options.hints import SYNTHETIC_NORMAL, SYNTHETIC_ZEROS


def synthetic_source(options: Options, seed: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What makes up a tensor like a given one, if the options ask for that. Integers are 0, which is a valid index."""
    if not (mode := options._Popart.options.get("syntheticDataMode")):
        return None
    generator = torch.Generator().manual_seed(seed)

    def like(x: torch.Tensor) -> torch.Tensor:
        made = torch.zeros(x.shape, dtype=x.dtype)
        if int(mode) == SYNTHETIC_ZEROS or not x.is_floating_point():
            return made
        if int(mode) == SYNTHETIC_NORMAL:
            return made.normal_(generator=generator)
        return made.uniform_(-1, 1, generator=generator)

    return like
