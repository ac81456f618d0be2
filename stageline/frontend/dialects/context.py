"""What a dialect's operator may need to know beyond its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stageline.ops.tensor import Tensor


@dataclass(frozen=True)
class Context:
    builder: Any
    replicas: int
    dropout: Callable[[Tensor, float], Tensor]  # at this rate and with this node's own mask, if the session trains
    outputs: int = 1  # of the node
    # Takes a running statistic, the batch's own and the momentum. In training, the statistic's weight then follows.
    follow: Callable[[Tensor, Tensor, float], None] = lambda running, moment, momentum: None
